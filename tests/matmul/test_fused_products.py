"""Quantised products with a step before or after them, and adapters."""

import pytest
import torch
from torch.nn.functional import conv2d, gelu, pad, silu

import torch_npu
from operators import narrow
from operators.narrow import E2M1, E4M3, E8M0, HIF8
from operators.quantized import (
    HALVES,
    assert_close,
    integers,
    on_npu,
    pack_int4,
    randn,
    scales,
    truncated,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule")

GROUPS = torch.tensor([0, 0, 0, 2, 2, 2, 2])  # Of 9 rows, 2 are in none.
SIZES = torch.tensor([3, 0, 4])


def by_group(x, weights):
    return torch.einsum("mk,mkn->mn", x[: len(GROUPS)].double(), weights.double()[GROUPS])


@pytest.mark.parametrize("name", ["npu_batch_gather_matmul", "npu_batch_gather_matmul_"])
@pytest.mark.parametrize("shrinks", [False, True])
def test_adapters(shrinks, name):
    y, x, indices = randn(5, 64).half(), randn(5, 32).half(), torch.tensor([2, -1, 0, 2, 1])
    down, up = randn(3, 2, 16, 32).half(), randn(3, 2, 48, 16 if shrinks else 32).half()
    whole = up.double() @ down.double() if shrinks else up.double()
    exact = y.double()
    for token in (0, 2, 3, 4):
        exact[token, 8:56] += 0.25 * whole[indices[token], 1] @ x[token].double()
    y, tensors = y.npu(), [x.npu(), up.npu(), indices.int().npu(), down.npu() if shrinks else None]
    function = (
        torch_npu.npu_batch_gather_matmul_ if name[-1] == "_" else torch_npu.npu_batch_gather_matmul
    )
    assert function(y, *tensors, 1, 0.25, 8, 48) is y
    assert_close(y.cpu(), exact, torch.float16, 3)


@pytest.mark.parametrize("kind", ["int8", "int4", "mx"])
def test_grouped_matmul_finalize_routing(kind):
    x, rows, logit = integers(9, 64), scales(9), torch.rand(9)
    if kind == "int8":
        w, options = integers(3, 64, 16), {"scale": scales(3, 16), "pertoken_scale": rows}
        product = by_group(x * rows[:, None].double(), w * options["scale"][:, None].double())
    elif kind == "int4":
        values, scale, offset = integers(3, 64, 16, bits=4), scales(3, 1, 16), randn(3, 1, 16)
        w, bias = pack_int4(values), 8 * (values * scale).sum(1)
        packed = scale.view(torch.int32).long()
        options = {"scale": packed, "bias": bias, "offset": offset, "pertoken_scale": rows}
        product = by_group(x * rows[:, None].double(), values * scale.double() + offset)
    else:
        x, row_powers = map(torch.from_numpy, narrow.mx(randn(9, 64), E4M3))
        w, powers = map(torch.from_numpy, narrow.mx(randn(3, 64, 16), E4M3, 1))
        product = by_group(narrow.from_mx(x, row_powers, E4M3), narrow.from_mx(w, powers, E4M3, 1))
        x, w = x.view(torch.float8_e4m3fn), w.view(torch.float8_e4m3fn)
        options = {"scale": powers, "pertoken_scale": row_powers}
        options |= {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0}
    shared, places = randn(2, 16).bfloat16(), torch.tensor([3, 0, 1, 3, 3, 1, 0, -5, 99])
    logit[7:] = torch.nan
    exact = torch.zeros(5, 16).double().index_add(0, places[:7], product * logit[:7, None])
    exact[1:3] += 0.5 * shared
    options |= {"shared_input": shared, "shared_input_weight": 0.5, "shared_input_offset": 1}
    for list_type, groups in enumerate([SIZES.cumsum(0), SIZES]):
        y = on_npu(
            torch_npu.npu_grouped_matmul_finalize_routing,
            *(x, w, groups),
            **options | {"logit": logit, "row_index": places},
            output_bs=5,
            group_list_type=list_type,
        )
        assert_close(y, exact, torch.float32, 2)


def test_grouped_matmul_swiglu_quant():
    x, w, columns, rows = integers(9, 32), integers(3, 32, 64), scales(3, 64), scales(9)
    a, b = by_group(x * rows[:, None].double(), w * columns[:, None].double()).chunk(2, 1)
    exact = silu(a) * b
    steps = exact.abs().amax(1) / 127
    tiles = w.view(3, 2, 16, 2, 32).permute(0, 3, 1, 2, 4).contiguous()
    for weight in (w, tiles):
        arguments = x, weight, SIZES.cumsum(0), columns, rows
        y, scale, offset = on_npu(torch_npu.npu_grouped_matmul_swiglu_quant, *arguments)
        assert_close(y[:7], exact / steps[:, None], torch.int8)
        assert_close(scale[:7], steps, torch.float32)
        assert offset.shape == ()


@pytest.mark.parametrize("given", [False, True])
def test_quant_matmul_dequant(given):
    codes, w, columns = integers(5, 32).clamp_min(-127), integers(16, 32), scales(16)
    codes[:, 0] = 127
    smooth = torch.tensor([0.5, 2.0] * 16).half()
    options = {"x_scale": torch.tensor([1 / 64]), "quant_mode": "pertensor"} if given else {}
    x = codes.half() / 64 / smooth
    y = on_npu(torch_npu.npu_quant_matmul_dequant, x, w, columns, smooth_scale=smooth, **options)
    assert_close(y, codes.double() / 64 @ w.double().T * columns, torch.float16)


def with_scales(sums, columns, rows, bias):
    factors = rows.double()[:, None] * columns
    if bias is None:
        return sums * factors
    return sums * factors + bias if bias.is_floating_point() else (sums + bias) * factors


BIASES = [None, torch.int32, torch.float32, torch.bfloat16]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("bias_dtype", BIASES)
def test_dequant_bias(bias_dtype, dtype):
    x, columns, rows = integers(5, 7, bits=16, dtype=torch.int32), scales(7), scales(5)
    bias = bias_dtype and (randn(7) * (3 if bias_dtype.is_floating_point else 9999)).to(bias_dtype)
    y = on_npu(torch_npu.npu_dequant_bias, x, columns, rows, bias, output_dtype=dtype)
    assert_close(y, with_scales(x.double(), columns, rows, bias), dtype)


@pytest.mark.parametrize(
    ("bits", "batch", "form"), [(8, (), "erf"), (8, (2,), "tanh"), (4, (), "erf")]
)
@pytest.mark.parametrize("bias_dtype", BIASES)
def test_quant_matmul_gelu(bias_dtype, bits, batch, form):
    x1, x2 = integers(5, 32, bits=bits), integers(*batch, 32, 16, bits=bits)
    rows, columns = scales(5), scales(16, size=0.01 if bits == 8 else 1)
    bias = bias_dtype and (randn(16) * (1 if bias_dtype.is_floating_point else 99)).to(bias_dtype)
    exact = with_scales(x1.double() @ x2.double(), columns, rows, bias)
    codes = map(pack_int4, (x1, x2)) if bits == 4 else (x1, x2)
    options = {"bias": bias, "approximate": f"gelu_{form}"}
    y = on_npu(torch_npu.npu_quant_matmul_gelu, *codes, rows, columns, **options)
    dtype = torch.bfloat16 if bias_dtype == torch.bfloat16 else torch.float16
    assert_close(y, gelu(exact, approximate="none" if form == "erf" else form), dtype)


def test_quant_matmul_reduce_sum():
    x1, x2 = integers(3, 5, 32), integers(3, 32, 16)
    rows, columns = scales(3, 5), scales(16, dtype=torch.bfloat16)
    y = torch_npu.npu_quant_matmul_reduce_sum(
        x1.npu(),
        torch_npu.npu_format_cast(x2.npu(), 29),
        x1_scale=rows.npu(),
        x2_scale=columns.npu(),
    )
    exact = (x1.double() @ x2.double() * rows[..., None]).sum(0) * columns
    assert_close(y.cpu(), exact, torch.bfloat16)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("packed", [False, True])
def test_quant_conv2d(packed, groups):
    x, w, scale = integers(2, 4, 7, 9), integers(6, 4 // groups, 3, 2), scales(6)
    bias = integers(6, bits=16, dtype=torch.int32)
    given = torch_npu.npu_trans_quant_param(scale.npu()) if packed else scale
    options = [2, 1], [1, 2], [1, 3], groups, -5
    y = on_npu(torch_npu.npu_quant_conv2d, x, w, given, *options, "rint", torch.float16, bias)
    padded = pad(x.double(), [2, 2, 1, 1], value=-5)
    sums = conv2d(padded, w.double(), bias.double(), [2, 1], 0, [1, 3], groups)
    assert_close(y, sums * (truncated(scale) if packed else scale)[:, None, None], torch.float16)


def test_quant_conv2d_of_hifloat8():
    x, w = (
        torch.from_numpy(narrow.encode(randn(*shape), HIF8))
        for shape in [(1, 2, 5, 5), (3, 2, 3, 3)]
    )
    scale, dtypes = scales(3), {"input_dtype": HIF8, "weight_dtype": HIF8}
    y = on_npu(
        torch_npu.npu_quant_conv2d, x, w, scale, pads=1, output_dtype=torch.float32, **dtypes
    )
    sums = conv2d(narrow.decode(x, HIF8), narrow.decode(w, HIF8), padding=1)
    assert_close(y, sums * scale[:, None, None], torch.float32)


def test_a_preprocessed_weight_gives_the_same_product():
    x, row_powers = map(torch.from_numpy, narrow.mx(randn(5, 64), E4M3))
    w, powers = map(torch.from_numpy, narrow.mx(randn(16, 64), E2M1))
    exact = narrow.from_mx(x, row_powers, E4M3) @ narrow.from_mx(w, powers, E2M1).T
    given = w.npu().t(), powers.npu().transpose(0, 1)
    weight, scale, offset, bias = torch_npu.npu_weight_quant_preprocess(
        *given, E4M3, E2M1, E8M0, x_scale_dtype=E8M0, k_group_size=32
    )
    assert (offset, bias, torch_npu.get_npu_format(weight)) == (None, None, 50)
    assert [weight.stride(), scale.stride()] == [one.stride() for one in given]
    y = torch_npu.npu_quant_matmul(
        *(x.view(torch.float8_e4m3fn).npu(), weight, scale),
        pertoken_scale=row_powers.npu(),
        output_dtype=torch.bfloat16,
        x2_dtype=E2M1,
        scale_dtype=E8M0,
        pertoken_scale_dtype=E8M0,
    )
    assert_close(y.cpu(), exact, torch.bfloat16)
    with pytest.raises(RuntimeError, match="weight tensor should be transposed"):
        torch_npu.npu_weight_quant_preprocess(
            w.npu(), given[1], E4M3, E2M1, E8M0, x_scale_dtype=E8M0
        )
