"""Quantisers after GELU, SwiGLU, a norm or a rotation."""

import pytest
import torch
from torch.nn.functional import gelu, rms_norm, silu

import torch_npu
from operators import narrow
from operators.narrow import E2M1, E4M3, HIF8
from operators.quantized import FLOATS, assert_close, integers, on_npu, randn, scales

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule")

SIZES, GROUPS = torch.tensor([2, 0, 4]), torch.tensor([0, 0, 2, 2, 2, 2])  # A row is in none.


def assert_nearly(results, expected):
    """float32 may round a value to its other neighbour."""
    for found, wanted in zip(results, expected, strict=True):
        assert found.shape == wanted.shape
        assert (narrow.raw(found) != wanted).mean() < 0.01


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_quant(form, source):
    x, scale, offset = randn(2, 3, 40, dtype=source), scales(40, size=50), randn(40)
    exact = gelu(x.double(), approximate=form) * scale
    options = {"input_scale": scale, "approximate": form}
    y, steps = on_npu(torch_npu.npu_gelu_quant, x, **options)
    assert_close(steps, exact.abs().amax(-1) / 127, torch.float32)
    assert_close(y, exact / steps[..., None], torch.int8)
    y, steps = on_npu(
        torch_npu.npu_gelu_quant, x, input_offset=offset, quant_mode="static", **options
    )
    assert_close(y, exact + offset, torch.int8)
    assert steps is None


@pytest.mark.parametrize("dtype", [torch.int8, torch.quint4x2])
@pytest.mark.parametrize(
    ("mode", "left", "list_type"), [(0, True, 0), (0, False, 1), (1, False, 0)]
)
def test_swiglu_quant(mode, left, list_type, dtype):
    x, smooth, offsets = randn(7, 24).half(), scales(3, 12, size=9), randn(3, 12)
    groups = (SIZES if list_type else SIZES.cumsum(0)).int()
    y, factors = on_npu(
        torch_npu.npu_swiglu_quant,
        x,
        smooth_scales=smooth,
        offsets=offsets,
        group_index=groups,
        dst_type=dtype,
        activate_left=left,
        quant_mode=mode,
        group_list_type=list_type,
    )
    a, b = x[:6].double().chunk(2, 1)[:: 1 if left else -1]
    exact, top = silu(a) * b * smooth[GROUPS], 127 if dtype == torch.int8 else 7
    if mode == 1:
        assert_close(factors[:6], top / exact.abs().amax(1), torch.float32)
    exact = exact * factors[:6, None] if mode == 1 else exact + offsets[GROUPS]
    codes = y if dtype == torch.int8 else torch.stack([y << 4 >> 4, y >> 4], -1).flatten(1)
    assert_close(codes[:6], exact.clamp(-top - 1, top), torch.int8)
    assert not y[6].any()


@pytest.mark.parametrize("limit", [-1.0, 0.75])
def test_swiglu_group_quant_and_its_gradient(limit):
    x, weight, grad = randn(7, 128), randn(7, 1), randn(7, 64)
    exact_x, exact_weight = x.double().requires_grad_(), weight.double().requires_grad_()
    (a, b), bound = exact_x.chunk(2, 1), limit if limit > 0 else torch.inf
    gated = silu(a.clamp_max(bound)) * b.clamp(-bound, bound)
    (gated * exact_weight)[:6].backward(grad[:6].double())
    exact = gated.detach() * weight

    options = {"weight": weight, "group_index": SIZES, "clamp_limit": limit}
    y, steps, origin = on_npu(
        torch_npu.npu_swiglu_group_quant, x, quant_mode=3, output_origin=True, **options
    )
    peaks = torch.tensor([exact[:2].abs().max(), 1e-8, exact[2:6].abs().max()], dtype=torch.double)
    assert_close(steps, peaks / 15, torch.float32)
    assert_close(origin, exact, torch.float32)
    assert_nearly([y[:6]], [narrow.encode(exact[:6] / steps[GROUPS, None], HIF8, "round")])

    backward = torch_npu.npu_swiglu_group_quant_backward
    dx, dweight = on_npu(backward, grad, x, y_origin=gated.float(), **options)
    assert_close(dx, exact_x.grad, torch.float32)
    assert_close(dweight, exact_weight.grad, torch.float32)


@pytest.mark.parametrize("dtype", [E4M3, E2M1])
def test_swiglu_to_mx_along_both_axes(dtype):
    x = randn(100, 136).bfloat16()
    a, b = x.double().chunk(2, 1)
    gated, options = (silu(a) * b).bfloat16(), {"dst_type": dtype, "scale_alg": 0}
    function, along_rows = torch_npu.npu_swiglu_mx_quant_with_dual_axis, narrow.mx(gated, dtype)
    assert_nearly(on_npu(function, x, **options), [*along_rows, *narrow.mx(gated, dtype, 0)])

    *first, codes, powers = on_npu(function, x, group_index=torch.tensor([70, 100]), **options)
    assert_nearly(first, along_rows)
    assert_nearly([codes[:70], powers[:2]], narrow.mx(gated[:70], dtype, 0))
    assert_nearly([codes[70:], powers[2:]], narrow.mx(gated[70:], dtype, 0))


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("divides", [False, True])
def test_rms_norm_quant_v2(divides, source):
    x, (gamma, beta) = randn(2, 3, 40, dtype=source), randn(2, 1, 40, dtype=source)
    scale, offset = scales(40, size=0.05 if divides else 20), torch.tensor([3.0])
    options = {"offset": offset, "beta": beta, "epsilon": 0.1, "div_mode": divides}
    y, rstd = on_npu(torch_npu.npu_rms_norm_quant_v2, x, gamma, scale, **options)
    exact = rms_norm(x.double(), [40], gamma[0].double(), 0.1) + beta
    assert_close(y, (exact / scale if divides else exact * scale) + 3, torch.int8)
    assert_close(rstd, (x.double().square().mean(-1, True) + 0.1).rsqrt(), torch.float32)


@pytest.mark.parametrize("each_block", [False, True])
def test_rotate_quant(each_block):
    # Small integers, so that the rotated values are exact.
    x, rotation = integers(5, 128, bits=4).half(), integers(4, 32, 32, bits=3).half()
    rotation = rotation if each_block else rotation[0]
    exact = x.double() @ torch.block_diag(*rotation.double().expand(4, 32, 32))
    y, steps = on_npu(torch_npu.npu_rotate_quant, x, rotation)
    assert_close(steps, exact.abs().amax(1) / 127, torch.float32)
    assert_close(y, exact / steps[:, None], torch.int8)

    blocks = exact.view(-1, 32)
    limits = blocks.abs().amax(1, True) / 2
    for alpha, values in [(0.5, blocks.clamp(-limits, limits).view_as(exact)), (2.0, exact)]:
        options = {"alpha": torch.tensor([alpha]), "dst_dtype": E2M1}
        found = on_npu(torch_npu.npu_rotate_quant, x, rotation, **options)
        narrow.assert_bits(found, narrow.mx(values, E2M1))
