"""Products of narrow floats and of int4, against float64 products of the decoded values."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from operators import narrow
from operators.narrow import E1M2, E2M1, E4M3, E5M2, E8M0, HIF8, from_mx
from operators.quantized import (
    FLOATS,
    assert_close,
    integers,
    pack_int4,
    randn,
    scales,
    truncated,
)
from support import ROOT, run_process, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule")

BF16 = torch.bfloat16
MX_SCALES = {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0}
GROUPED_MX = {"scale_dtype": E8M0, "per_token_scale_dtype": E8M0}
pairs = st.sampled_from([(E4M3, E4M3), (E5M2, E4M3), (E2M1, E2M1), (E4M3, E2M1), (E1M2, E1M2)])
results = st.sampled_from(FLOATS)
group_sizes = st.lists(st.sampled_from([0, 2, 32, 45, 70]), min_size=2, max_size=4).filter(sum)


def mx(*shape, dtype, axis, turned=False):
    """The codes, their scales and their values. If `turned`, the first two are transposed views."""
    x = (randn(*shape) * 2.0 ** torch.randint(-3, 4, shape)).bfloat16()
    if turned:
        x, axis = x.mT.contiguous(), -3 - axis
    codes, powers = torch_npu.npu_dynamic_mx_quant(x.npu(), axis=axis, dst_type=dtype)
    values = from_mx(codes, powers, dtype, axis)
    return (codes.mT, powers.transpose(-2, -3), values.mT) if turned else (codes, powers, values)


def codes_of(*shape, dtype):
    codes = torch_npu.npu_quantize(randn(*shape).npu(), torch.ones(1).npu(), None, dtype, 0)
    return codes, narrow.decode(codes, dtype)


def by_groups(x, weights, sizes):
    return torch.cat([rows @ w for rows, w in zip(x.split(sizes), weights, strict=True)])


def grouped(x, weight, sizes, group_type=0, **options):
    lists = {k: [v.npu()] if torch.is_tensor(v) else v for k, v in options.items()}
    return torch_npu.npu_grouped_matmul(
        [x.npu()],
        weight if isinstance(weight, list) else [weight.npu()],
        group_list=torch.tensor(sizes).npu(),
        group_list_type=1,
        group_type=group_type,
        split_item=3,
        **lists,
    )[0].cpu()


@given(
    st.sampled_from([(2, 64, 8), (34, 96, 50), (6, 200, 16)]),
    st.sampled_from([((), ()), ((2,), ()), ((2,), (2,)), ((1,), (3,))]),
    pairs,
    st.tuples(st.booleans(), st.booleans()),
    results,
    st.booleans(),
)
def test_mx(sizes, batches, dtypes, turned, result, biased):
    m, k, n = sizes
    x, x_scale, x_values = mx(*batches[0], m, k, dtype=dtypes[0], axis=-1, turned=turned[0])
    w, w_scale, w_values = mx(*batches[1], k, n, dtype=dtypes[1], axis=-2, turned=turned[1])
    bias = randn(n)
    y = torch_npu.npu_quant_matmul(
        x,
        w,
        w_scale,
        pertoken_scale=x_scale,
        bias=bias.npu() if biased else None,
        x1_dtype=dtypes[0],
        x2_dtype=dtypes[1],
        group_sizes=[1, 1, 32],
        output_dtype=result,
        **MX_SCALES,
    )
    assert_close(y.cpu(), x_values @ w_values + bias * biased, result)


def test_pytorchs_own_dtypes_need_no_argument():
    x, x_scale, x_values = mx(4, 64, dtype=E2M1, axis=-1)
    w, w_scale, w_values = mx(64, 8, dtype=E2M1, axis=-2, turned=True)
    y = torch_npu.npu_quant_matmul(
        x.view(torch.float4_e2m1fn_x2),
        w.view(torch.float4_e2m1fn_x2),
        w_scale.view(torch.float8_e8m0fnu),
        pertoken_scale=x_scale.view(torch.float8_e8m0fnu),
        output_dtype=torch.float32,
    )
    assert_close(y.cpu(), x_values @ w_values, torch.float32)


@pytest.mark.parametrize("dtype", [E4M3, E5M2, HIF8])
@pytest.mark.parametrize(("rows", "columns"), [(5, 12), (1, 1), (1, 12), (None, 12)])
def test_scales_for_tokens_channels_or_all(rows, columns, dtype):
    (x, x_values), (w, w_values) = codes_of(5, 40, dtype=dtype), codes_of(12, 40, dtype=dtype)
    scale, token_scale = scales(columns), scales(rows or 1, size=1)
    y = torch_npu.npu_quant_matmul(
        x,
        w.t(),
        scale.npu(),
        pertoken_scale=rows and token_scale.npu(),
        x1_dtype=dtype,
        x2_dtype=dtype,
        output_dtype=torch.float32,
    )
    factors = scale * token_scale[:, None] if rows else truncated(scale)
    assert_close(y.cpu(), x_values @ w_values.T * factors, torch.float32)


def in_blocks(*shape, height):
    codes, scale = torch_npu.npu_dynamic_block_quant(
        randn(*shape, dtype=BF16).npu(), dst_type=E4M3, row_block_size=height
    )
    each = scale.cpu().repeat_interleave(height, -2).repeat_interleave(128, -1)
    return codes, scale, narrow.decode(codes, E4M3) * each[..., : shape[-2], : shape[-1]]


@pytest.mark.parametrize("sizes", [[1, 128, 128], None])
def test_scales_for_blocks(sizes):
    x, x_scale, x_values = in_blocks(10, 320, height=1)
    w, w_scale, w_values = in_blocks(200, 320, height=128)
    options = {"pertoken_scale": x_scale, "group_sizes": sizes, "output_dtype": torch.float32}
    y = torch_npu.npu_quant_matmul(x, w.t(), w_scale.t(), **options)
    assert_close(y.cpu(), x_values @ w_values.T, torch.float32)
    with pytest.raises(RuntimeError, match=r"transpose are not same.*scale-layout"):
        torch_npu.npu_quant_matmul(x, w.t(), w_scale.t().contiguous(), **options)


@given(group_sizes, pairs, st.booleans(), results, st.booleans())
def test_mx_in_groups_of_rows(sizes, dtypes, turned, result, listed):
    x, x_scale, x_values = mx(sum(sizes), 96, dtype=dtypes[0], axis=-1)
    w, w_scale, w_values = mx(len(sizes), 96, 24, dtype=dtypes[1], axis=-2, turned=turned)
    y = grouped(
        x,
        list(w) if listed else w,
        sizes,
        scale=list(w_scale) if listed else w_scale,
        per_token_scale=x_scale,
        x_dtype=dtypes[0],
        weight_dtype=dtypes[1],
        output_dtype=result,
        **GROUPED_MX,
    )
    assert_close(y, by_groups(x_values, w_values, sizes), result)


def along_k(sizes, width):
    x, ends = randn(sum(sizes), width, dtype=BF16), torch.tensor(sizes).cumsum(0).int()
    values = [
        from_mx(*map(torch.from_numpy, narrow.mx(part, E4M3, 0)), E4M3, 0) if len(part) else part
        for part in x.split(sizes)
    ]
    return *torch_npu.npu_grouped_dynamic_mx_quant(x.npu(), ends.npu(), dst_type=E4M3), values


@given(group_sizes, results)
def test_mx_in_groups_along_k(sizes, result):
    (x, x_scale, xs), (grad, scale, grads) = along_k(sizes, 16), along_k(sizes, 24)
    exact = torch.stack([a.double().T @ b.double() for a, b in zip(xs, grads, strict=True)])
    x, x_scale = x.t(), x_scale.transpose(0, 1)
    y = grouped(
        x, grad, sizes, 2, scale=scale, per_token_scale=x_scale, output_dtype=result, **GROUPED_MX
    )
    assert_close(y, exact, result)

    total = torch.ones(exact.shape).npu()
    arguments = x, grad, scale, torch.tensor(sizes).cumsum(0).npu()
    options = {"x1_scale": x_scale, "x1_scale_dtype": E8M0, "x2_scale_dtype": E8M0}
    assert_close(
        torch_npu.npu_add_quant_gmm(total, *arguments, **options).cpu(), exact + 1, total.dtype
    )
    assert torch_npu.npu_add_quant_gmm_(total, *arguments, **options) is total
    assert_close(total.cpu(), exact + 1, total.dtype)


def test_accumulating_a_product():
    x, x_scale, x_values = mx(6, 80, dtype=E5M2, axis=-1, turned=True)
    w, w_scale, w_values = mx(80, 10, dtype=E4M3, axis=-2)
    total, exact = torch.ones(6, 10).npu(), x_values @ w_values + 1
    options = {"x1_scale": x_scale, "x1_scale_dtype": E8M0, "x2_scale_dtype": E8M0}
    copy = torch_npu.npu_add_quant_matmul(total, x, w, w_scale, **options)
    assert torch_npu.npu_add_quant_matmul_(total, x, w, w_scale, **options) is total
    for y in (copy, total):
        assert_close(y.cpu(), exact, torch.float32)


@pytest.mark.parametrize("dtype", [E4M3, HIF8])
def test_groups_with_float_scales(dtype):
    sizes, options = [3, 0, 6], {"x_dtype": dtype, "weight_dtype": dtype, "output_dtype": BF16}
    (x, x_values), (w, w_values) = codes_of(9, 16, dtype=dtype), codes_of(3, 16, 8, dtype=dtype)
    of_x, of_w, tokens, channels = scales(3), scales(3), scales(9), scales(3, 8)
    y = grouped(x, w, sizes, scale=of_w, per_token_scale=of_x, **options)
    assert_close(y, by_groups(x_values, w_values * (of_x * of_w)[:, None, None], sizes), BF16)
    y = grouped(x, w, sizes, scale=channels, per_token_scale=tokens, **options)
    assert_close(
        y, by_groups(x_values * tokens[:, None], w_values * channels[:, None], sizes), BF16
    )

    grad, grad_values = codes_of(9, 8, dtype=dtype)
    y = grouped(x.t(), grad, sizes, 2, scale=channels, per_token_scale=of_x, **options)
    parts = zip(x_values.split(sizes), grad_values.split(sizes), strict=True)
    exact = torch.stack([a.T @ b for a, b in parts]) * of_x[:, None, None] * channels[:, None]
    assert_close(y, exact, BF16)


def test_groups_with_scales_for_blocks():
    x, x_scale, x_values = in_blocks(9, 256, height=1)
    w, w_scale, w_values = in_blocks(2, 256, 200, height=128)
    y = grouped(x, w, [4, 5], scale=w_scale, per_token_scale=x_scale, output_dtype=torch.float16)
    assert_close(y, by_groups(x_values, w_values, [4, 5]), torch.float16)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_float4_weights_alone(dtype):
    x, values = (
        randn(9, 64, dtype=dtype),
        narrow.decode(torch.randint(256, (2, 64, 8)).byte(), E2M1),
    )
    weight = torch_npu.npu_convert_weight_to_int4pack(values.float().npu())
    assert (weight.dtype, weight.shape) == (torch.float32, (2, 64, 2))
    powers = torch.randint(120, 128, (2, 2, 16)).byte()
    exact = values * narrow.decode(powers, E8M0).repeat_interleave(32, 1)
    y = grouped(x, weight, [4, 5], antiquant_scale=powers)
    assert_close(y, by_groups(x.double(), exact, [4, 5]), dtype)


def packed_scale(scale):
    return scale.view(torch.int32).long()


@pytest.mark.parametrize("runs", [None, 1, 4])
@pytest.mark.parametrize("bits", [8, 4])
def test_int4_weights_in_groups(bits, runs):
    x, w, sizes = integers(9, 64, bits=bits), integers(2, 64, 16, bits=4), [4, 5]
    scale, tokens = scales(2, runs or 1, 16), scales(9, size=1)
    values = w.double() * scale.repeat_interleave(64 // (runs or 1), 1)
    y = grouped(
        x if bits == 8 else pack_int4(x),
        pack_int4(w),
        sizes,
        scale=packed_scale(scale if runs else scale[:, 0]),
        bias=8 * values.sum(1).float() if bits == 8 else None,
        per_token_scale=tokens,
        output_dtype=BF16,
    )
    assert_close(y, by_groups(x.double(), values, sizes) * tokens[:, None], BF16)


def swiglu(x):
    return torch.nn.functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


@pytest.mark.parametrize("layout", ["plain", "nz", "nz view", "tiles", "int4"])
def test_grouped_swiglu_to_int8(layout):
    x, w, sizes = integers(9, 32), integers(2, 32, 64, bits=4), [4, 3]
    scale, tokens = scales(2, 64), scales(9)
    values = w.double() * scale[:, None]
    weight = {
        "plain": w.npu,
        "nz": lambda: torch_npu.npu_format_cast(w.npu(), 29),
        "nz view": lambda: torch_npu.npu_format_cast(w.npu(), 29).view(2, 2, 2, 16, 32),
        "tiles": w.view(2, 2, 16, 2, 32).permute(0, 3, 1, 2, 4).contiguous().npu,
        "int4": pack_int4(w).npu,
    }[layout]()
    y, row_scales = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
        x.npu(),
        [weight],
        [scale.npu()],
        tokens.npu(),
        torch.tensor(sizes).cumsum(0).npu(),
        weight_assist_matrix=[8 * values.sum(1).float().npu()] if layout == "int4" else None,
    )
    exact = swiglu(by_groups(x[:7].double(), values, sizes) * tokens[:7, None])
    assert_close(row_scales[:7].cpu(), exact.abs().amax(1) / 127, torch.float32, 4)
    assert_close(y[:7].cpu(), exact / row_scales[:7, None].cpu(), torch.int8)
    assert not y[7:].any()


@pytest.mark.parametrize("dtype", [E4M3, E2M1])
def test_grouped_swiglu_to_mx(dtype):
    x, x_scale, x_values = mx(9, 64, dtype=dtype, axis=-1)
    w, w_scale, w_values = mx(2, 64, 128, dtype=dtype, axis=-2, turned=True)
    y, powers = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
        x,
        [w],
        [w_scale],
        x_scale,
        torch.tensor([4, 9]).npu(),
        dequant_mode=2,
        quant_mode=2,
        quant_dtype=dtype,
        x_dtype=dtype,
        weight_dtype=dtype,
        x_scale_dtype=E8M0,
        weight_scale_dtype=E8M0,
    )
    assert powers.dtype == torch.float8_e8m0fnu
    codes, expected = narrow.mx(swiglu(by_groups(x_values, w_values, [4, 5])), dtype)
    narrow.assert_bits([powers], [expected])
    assert (narrow.raw(y) != codes).mean() < 0.01  # Ties may go either way.


def test_two_levels():
    def side(rows):
        x = randn(rows, 640, dtype=BF16).npu()
        codes, outer, inner = torch_npu.npu_dynamic_dual_level_mx_quant(x)
        values = from_mx(codes, inner, E2M1) * outer.cpu().repeat_interleave(512, 1)[:, :640]
        return codes, outer, inner, values

    (x, x_outer, x_inner, x_values), (w, w_outer, w_inner, w_values) = side(5), side(16)
    w, bias = torch_npu.npu_format_cast(w, 29), randn(16)
    y = torch_npu.npu_dual_level_quant_matmul(
        x, w, x_outer, w_outer.t(), x_inner, w_inner, bias=bias.npu()
    )
    assert_close(y.cpu(), x_values @ w_values.T + bias, BF16)


@pytest.mark.parametrize("turned", [False, True])
def test_batches_in_the_middle(turned):
    x, x_scale, x_values = mx(5, 3, 128, dtype=E4M3, axis=-1)
    w, w_scale, w_values = mx(3, 128, 8, dtype=E4M3, axis=-2, turned=turned)
    y = torch_npu.npu_transpose_quant_batchmatmul(
        x,
        w.mT if turned else w,
        BF16,
        x1_scale=x_scale.view(torch.float8_e8m0fnu),
        x2_scale=(w_scale.transpose(1, 2) if turned else w_scale).view(torch.float8_e8m0fnu),
        perm_x2=[0, 2, 1] if turned else None,
    )
    assert_close(y.cpu(), torch.einsum("mbk,bkn->mbn", x_values, w_values), BF16)

    tokens, channels = scales(5), scales(8)
    y = torch_npu.npu_transpose_quant_batchmatmul(
        x, w, BF16, x1_scale=tokens.npu(), x2_scale=channels.npu()
    )
    sums = torch.einsum("mbk,bkn->mbn", narrow.decode(x, E4M3), narrow.decode(w, E4M3))
    assert_close(y.cpu(), sums * tokens[:, None, None] * channels, BF16)


@pytest.mark.parametrize("static", [False, True])
def test_quantising_and_multiplying_groups(static):
    x, w, smooth = randn(9, 32).half(), integers(2, 16, 32), scales(32, size=1).half()
    scale, smoothed = scales(2, 16), x.float() * smooth
    x_scale = scales(1, size=0.03) if static else smoothed.abs().amax(1) / 127
    options = {"x_scale": x_scale.npu(), "quant_mode": "pertensor"} if static else {}
    y = torch_npu.npu_quant_grouped_matmul_dequant(
        x.npu(),
        w.npu(),
        scale.npu(),
        torch.tensor([4, 9]).npu(),
        smooth_scale=smooth.npu(),
        **options,
    )
    rows = (smoothed / x_scale[:, None]).round().clamp(-128, 127).double() * x_scale[:, None]
    assert_close(y.cpu(), by_groups(rows, w.double().mT * scale[:, None], [4, 5]), torch.float16)


def test_a_graph_replays_mx_groups_with_new_sizes():
    x, x_scale, x_values = mx(9, 64, dtype=E4M3, axis=-1)
    w, w_scale, w_values = mx(2, 64, 16, dtype=E4M3, axis=-2)
    ends, graph = torch.tensor([4, 9]).npu(), torch.npu.NPUGraph()
    options = {"scale": [w_scale], "per_token_scale": [x_scale], "output_dtype": BF16, **GROUPED_MX}

    def step():
        return torch_npu.npu_grouped_matmul(
            [x], [w], group_list=ends, group_type=0, split_item=2, **options
        )[0]

    step()
    with torch.npu.graph(graph):
        y = step()
    ends[0] = 7
    graph.replay()
    assert_close(y.cpu(), by_groups(x_values, w_values, [7, 2]), BF16)


def test_weights_must_have_their_format():
    run_python(
        """
        import pytest

        def ones(*shape, dtype=torch.uint8):
            return torch.ones(shape, dtype=dtype, device="npu")

        x, outer, inner = ones(2, 32), ones(2, 1, dtype=torch.float32), ones(2, 1, 2)
        with pytest.raises(RuntimeError, match="only supports NZ.*weight-format"):
            torch_npu.npu_dual_level_quant_matmul(x, x, outer, outer.t(), inner, inner)
        with pytest.raises(RuntimeError, match="should be contiguous"):
            torch_npu.npu_convert_weight_to_int4pack(ones(8, 8, dtype=torch.int32).t())
        """,
        ANYNPU_CHIP="950",
    )


def test_the_example_trains_in_mxfp8_as_in_bfloat16():
    pytest.importorskip("tqdm")
    done = run_process(ROOT / "examples/train_mxfp8.py", "--steps", "20")
    plain, mxfp8 = map(float, re.search(r"(\S+) in bfloat16, (\S+) in MXFP8", done.stdout).groups())
    assert plain < 4.5
    assert mxfp8 == pytest.approx(plain, rel=0.03)
    assert "chip rule" not in done.stderr
