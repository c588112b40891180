"""Quantisers that follow another operator, and the casts of float4."""

import pytest
import torch
from torch.nn.functional import rms_norm, silu

import torch_npu
from operators import narrow
from operators.narrow import E1M2, E2M1, E4M3, E5M2, HIF8, assert_bits
from operators.quantized import HALVES, assert_close, on_npu, pack_int4, randn, scales

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule")


def assert_nearly_mx(codes, powers, exact, source, dtype, axis=-1):
    """float32 may round a value to the other neighbour in `source`."""
    expected = narrow.mx(exact.to(source), dtype, axis)
    for found, wanted in zip((codes, powers), expected, strict=True):
        assert found.shape == wanted.shape
        assert (narrow.raw(found) != wanted).mean() < 0.005


@pytest.mark.parametrize("dtype", [E4M3, E2M1])
@pytest.mark.parametrize("source", HALVES)
@pytest.mark.parametrize("weights", [None, torch.float32])
@pytest.mark.parametrize("shifted", [False, True])
def test_rms_norm_to_mx(shifted, weights, source, dtype):
    x1, x2 = randn(3, 7, 160, dtype=source), randn(3, 7, 160, dtype=source)
    gamma, beta = randn(2, 160, dtype=weights or source)
    options, x = {"beta": beta if shifted else None, "dst_type": dtype}, x1 + x2
    exact = rms_norm(x.double(), [160], gamma.double(), 1e-6) + beta * shifted
    codes, powers, rstd = on_npu(torch_npu.npu_rms_norm_dynamic_mx_quant, x, gamma, **options)
    assert_nearly_mx(codes, powers, exact, source, dtype)
    assert_close(rstd, (x.double().square().mean(-1, True) + 1e-6).rsqrt(), torch.float32)

    added = on_npu(torch_npu.npu_add_rms_norm_dynamic_mx_quant, x1, x2, gamma, **options)
    assert_bits([added[0], added[2], added[3]], [narrow.raw(codes), powers.numpy(), rstd.numpy()])
    assert torch.equal(added[1], x)


@pytest.mark.parametrize(("split", "axis"), [(-1, -1), (-1, 0), (0, 1)])
@pytest.mark.parametrize(("mode", "left"), [(0, False), (0, True), (1, False)])
def test_swiglu_to_mx(mode, left, split, axis):
    x = randn(72, 136, dtype=torch.bfloat16) * 4
    if mode == 0:
        a, b = x.double().chunk(2, split)[:: 1 if left else -1]
        exact = silu(a) * b
    else:
        a, b = x.double().unflatten(split, (-1, 2)).unbind(split % 2 + 1)
        exact = a.clamp_max(7) * (1.702 * a.clamp_max(7)).sigmoid() * (b.clamp(-7, 7) + 1)
    options = {"activate_dim": split, "activate_left": left, "swiglu_mode": mode, "axis": axis}
    results = on_npu(torch_npu.npu_swiglu_mx_quant, x, dst_type=E5M2, **options)
    assert_nearly_mx(*results, exact, x.dtype, E5M2, axis)


@pytest.mark.parametrize("source", HALVES)
def test_rms_norm_by_a_static_scale(source):
    x, (gamma, beta) = randn(5, 64, dtype=source), randn(2, 64, dtype=source)
    scale, offset = scales(1, size=0.05, dtype=source), torch.tensor([3], dtype=torch.int8)
    exact = (rms_norm(x.double(), [64], gamma.double(), 1e-6) + beta) / scale.double() + 3
    arguments = torch_npu.npu_rms_norm_quant, x, gamma[None], beta, scale, offset
    assert_close(on_npu(*arguments), exact, torch.int8)
    int4 = pack_int4(exact.round().clamp(-8, 7).char())
    assert torch.equal(on_npu(*arguments, dst_dtype=torch.quint4x2), int4)
    for dtype, mode in ((E4M3, "rint"), (HIF8, "round")):
        assert_bits([on_npu(*arguments, dst_dtype=dtype)], [narrow.encode(exact, dtype, mode)])


@pytest.mark.parametrize(
    ("smoothed", "mask", "wanted"),
    [(0, None, "y-"), (1, None, "y-"), (2, None, "yy"), (0, [False, True], "-y")],
)
def test_add_rms_norm_by_row(smoothed, mask, wanted):
    x1, x2 = randn(2, 2, 5, 64, dtype=torch.bfloat16)
    gamma, beta, *smooth = randn(4, 64, dtype=torch.bfloat16)
    options = {f"smooth_scale{i + 1}": smooth[i] for i in range(smoothed)}
    *codes, total, scale1, scale2 = on_npu(
        torch_npu.npu_add_rms_norm_dynamic_quant,
        x1,
        x2,
        gamma,
        beta=beta,
        output_mask=mask,
        **options,
    )
    assert torch.equal(total, x1 + x2)
    normal = rms_norm(x1.double() + x2, [64], gamma.double(), 1e-6) + beta
    for i, scale in enumerate([scale1, scale2]):
        if wanted[i] == "-":
            assert codes[i].shape == scale.shape == ()
            continue
        exact = normal * smooth[i] if i < smoothed else normal
        assert_close(scale, exact.abs().amax(-1) / 127, torch.float32)
        assert_close(codes[i], exact / scale[..., None], torch.int8)


def test_dequantised_swiglu_to_float8():
    x = randn(6, 128, dtype=torch.bfloat16)
    codes, scale = on_npu(torch_npu.npu_dequant_swiglu_quant, x, quant_mode=1, dst_type=E4M3)
    exact = silu(x.double()[:, 64:]) * x[:, :64]
    assert_close(scale, exact.abs().amax(1) / 448, torch.float32)
    assert (narrow.raw(codes) != narrow.encode(exact / scale[:, None], E4M3)).mean() < 0.01


def test_kronecker():
    """Small whole numbers make both products exact."""
    x, left, right = (torch.randint(-3, 4, s).half() for s in [(5, 4, 16), (4, 4), (16, 16)])
    exact = (left.double() @ x.double() @ right.double()).flatten(1)
    codes, scale = on_npu(torch_npu.npu_kronecker_quant, x, left, right, 0.9)
    assert_close(scale, exact.abs().amax(1) / (7 * 0.9), torch.float32)
    assert torch.equal(
        codes, pack_int4((exact.float() / scale[:, None]).round().view(5, 4, 16).char())
    )

    results = torch_npu.npu_kronecker_quant(x.npu(), left.npu(), right.npu(), dst_dtype=E2M1)
    assert [one.dtype for one in results] == [torch.float4_e2m1fn_x2, torch.float8_e8m0fnu]
    assert_bits(results, narrow.mx(exact, E2M1))


@pytest.mark.parametrize("count_mode", [0, 1, 2])
def test_routing_with_quantised_rows(count_mode):
    x, experts = randn(6, 16), torch.randint(4, (6, 2)).int()
    rows, places, counts, before, scale = on_npu(
        torch_npu.npu_moe_init_routing_quant,
        x,
        experts,
        expert_num=4,
        expert_tokens_num_mode=count_mode,
    )
    order, totals = experts.flatten().argsort(stable=True), experts.flatten().bincount(minlength=4)
    assert places.tolist() == order.argsort().tolist()
    assert_close(scale, x.double()[order // 2].abs().amax(1) / 127, torch.float32)
    assert_close(rows, x.double()[order // 2] / scale[:, None], torch.int8)
    expected = [None, totals.cumsum(0).int(), totals.int()][count_mode]
    torch.testing.assert_close((counts, before), (expected, None))


@pytest.mark.parametrize("dtype", [E2M1, E1M2])
def test_casts_of_float4(dtype):
    x = torch.cat([torch.arange(-64, 64) / 8, torch.tensor([torch.nan, torch.inf])]).view(5, 26)
    codes = torch_npu.npu_dtype_cast(x.npu(), dtype)
    assert_bits([codes], [narrow.encode(x, dtype)])
    back = torch_npu.npu_dtype_cast(codes, torch.bfloat16, dtype)
    assert torch.equal(back.cpu().double(), narrow.decode(codes, dtype))
