"""What is only outside a manual's limits warns, and is computed."""

import warnings

import pytest
import torch

import torch_npu
from support import run_python

BF16, F16, F32, I8, I32 = torch.bfloat16, torch.float16, torch.float32, torch.int8, torch.int32


def ones(*shape, dtype=F16):
    return torch.ones(shape, dtype=dtype, device="npu")


def factors():
    return ones(4, 16, dtype=I8), ones(16, 8, dtype=I8)


def grouped(x, weight, **options):
    ends = torch.tensor([2, 4]).npu()
    return torch_npu.npu_grouped_matmul(
        [x], [weight], group_list=ends, group_type=0, split_item=2, **options
    )


def swiglu_in_groups(width):
    counts = torch.tensor([2, 2]).npu()
    return torch_npu.npu_dequant_swiglu_quant(ones(4, 2 * width), group_index=counts, quant_mode=1)


def grouped_swiglu(acl_format):
    weight = torch_npu.npu_format_cast(ones(2, 32, 32, dtype=I8), acl_format)
    scales = [ones(2, 32, dtype=F32)], ones(4, dtype=F32)
    return torch_npu.npu_grouped_matmul_swiglu_quant_v2(
        ones(4, 32, dtype=I8), [weight], *scales, torch.tensor([2, 4]).npu()
    )


# A call, a value that the A2's manual allows and one that it does not, and the warning.
CASES = {
    "dst_type is float8_e4m3fn.*quant-dtype": (
        lambda dtype: torch_npu.npu_dynamic_quant(ones(2, 8), dst_type=dtype),
        I8,
        torch.float8_e4m3fn,
    ),
    "scales should be float16 without div_mode": (
        lambda dtype: torch_npu.npu_quantize(ones(2, 8), ones(8, dtype=dtype), None, I8, -1, False),
        F16,
        F32,
    ),
    "go along the last axis.*quantize-axis": (
        lambda axis: torch_npu.npu_quantize(ones(2, 8, 8), ones(8), None, I8, axis, False),
        -1,
        1,
    ),
    "scale should be float32 or bfloat16": (
        lambda dtype: torch_npu.npu_anti_quant(ones(2, 8, dtype=I8), ones(8, dtype=dtype)),
        F32,
        F16,
    ),
    "blocks should be 1 x 128": (
        lambda rows: torch_npu.npu_dynamic_block_quant(ones(4, 8), row_block_size=rows),
        1,
        128,
    ),
    "scales1 should be float32": (
        lambda dtype: torch_npu.npu_add_rms_norm_quant(
            ones(2, 8), ones(2, 8), ones(8), ones(8, dtype=dtype), None
        ),
        F32,
        F16,
    ),
    "offset should be int8": (
        lambda dtype: torch_npu.npu_rms_norm_quant(
            ones(2, 8), ones(8), ones(8), ones(1), ones(1, dtype=dtype)
        ),
        I8,
        I32,
    ),
    "multiple of 64 up to 10496": (swiglu_in_groups, 64, 32),
    "scale should be float32 or int64": (
        lambda dtype: torch_npu.npu_quant_matmul(
            *factors(), ones(8, dtype=dtype), output_dtype=F16
        ),
        F32,
        BF16,
    ),
    "offset is for an int8 result": (
        lambda dtype: torch_npu.npu_quant_matmul(
            *factors(), ones(8, dtype=F32), offset=ones(8, dtype=F32), output_dtype=dtype
        ),
        I8,
        BF16,
    ),
    "x should not be empty": (
        lambda rows: torch_npu.npu_weight_quant_batchmatmul(
            ones(rows, 16), ones(16, 8, dtype=I8), ones(8)
        ),
        1,
        0,
    ),
    "scale should be bfloat16": (
        lambda dtype: grouped(
            ones(4, 16, dtype=I8),
            ones(2, 16, 8, dtype=I8),
            scale=[ones(2, 8, dtype=dtype)],
            output_dtype=BF16,
        ),
        BF16,
        F32,
    ),
    "should be in the format FRACTAL_NZ": (grouped_swiglu, 29, 2),
    "K and N should be multiples of 16": (
        lambda k: torch_npu.npu_transpose_batchmatmul(ones(2, 4, k), ones(2, k, 16)),
        16,
        24,
    ),
    "a gated activation": (
        lambda precise: torch_npu.npu_ffn(
            ones(2, 16), ones(16, 32), ones(16, 16), "swiglu", inner_precise=precise
        ),
        1,
        0,
    ),
}


@pytest.mark.parametrize("message", CASES)
def test_on_the_a2(message):
    call, within, outside = CASES[message]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        call(within)
    with pytest.warns(UserWarning, match=message):
        call(outside)


def test_the_a2s_limits_do_not_bind_the_950():
    done = run_python(
        """
        x = torch.ones(4, 8, dtype=torch.bfloat16).npu()
        torch_npu.npu_dynamic_block_quant(x, row_block_size=128, dst_type=torch.float8_e5m2)
        torch_npu.npu_dynamic_mx_quant(x, round_mode="floor", dst_type=torch.float8_e5m2)
        """,
        ANYNPU_CHIP="950",
    )
    assert done.stderr.count("chip rule") == 1
    assert "round_mode should be rint" in done.stderr


@pytest.mark.parametrize("shape", [(4,), (1, 4, 1)])
def test_scales_for_axis_1_are_refused_where_ascend_takes_the_last_axis(shape):
    with pytest.raises(
        RuntimeError, match=r"axis has no effect without div_mode.*ignored-argument"
    ):
        torch_npu.npu_quantize(ones(2, 4, 8), ones(*shape), None, I8, 1, False)


def test_int4_keeps_the_nz_format():
    weight = torch_npu.npu_format_cast(ones(2, 256, 8, dtype=F32), 29)
    packed = torch_npu.npu_quantize(weight, ones(1, dtype=F32), None, torch.quint4x2, -1, False)
    assert torch_npu.get_npu_format(packed) == torch_npu.Format.FRACTAL_NZ
    assert (packed == 0x11111111).all()
