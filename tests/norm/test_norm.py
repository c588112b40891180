import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

import torch_npu
from operators.quantized import FLOATS, HALVES, assert_close, on_npu, pack_int4, randn
from operators.rowwise import WIDTHS, compare, misaligned, rms_norm

F32 = torch.float32


def compare_rms_norm(x, gamma, epsilon=1e-6):
    compare(
        lambda x, gamma: torch_npu.npu_rms_norm(x, gamma, epsilon),
        lambda x, gamma: rms_norm(x, gamma, epsilon),
        x,
        gamma,
        dtypes=[x.dtype, F32],
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", WIDTHS)
def test_rms_norm(width, dtype):
    for gamma_dtype in (dtype, F32):
        compare_rms_norm(randn(3, 3, width, dtype=dtype), randn(width, dtype=gamma_dtype), 0.1)


@pytest.mark.parametrize("shape", [(70001, 8), (9001, 128), (1501, 520), (0, 16)])
def test_rms_norm_sums_dgamma_over_any_number_of_rows(shape):
    compare_rms_norm(randn(*shape, dtype=torch.bfloat16), randn(shape[1]))


@hypothesis.given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.data())
def test_rms_norm_over_several_axes_of_a_view(shape, data):
    x = randn(*reversed(shape)).permute(*reversed(range(len(shape))))
    compare_rms_norm(x, randn(*shape[data.draw(st.integers(0, len(shape) - 1)) :]), 0.5)


@pytest.mark.parametrize("spare", [256, 3])
def test_rms_norm_reads_the_heads_of_a_projection_where_they_are(spare):
    qkv, gamma = randn(37, 640 + spare, dtype=torch.bfloat16), randn(128, dtype=torch.bfloat16)
    heads, on_device = qkv.npu()[:, 128:640].unflatten(1, (4, 128)), gamma.npu()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    y = torch_npu.npu_rms_norm(heads, on_device)[0]
    assert torch.npu.max_memory_allocated() - before < 2 * y.nbytes
    assert_close(y.cpu(), rms_norm(heads.cpu().double(), gamma.double(), 1e-6)[0], y.dtype)


def test_rms_norm_of_misaligned_tensors():
    x, gamma = randn(5, 256, dtype=torch.float16), randn(256, dtype=torch.float16)
    compare_rms_norm(misaligned(x), gamma)
    compare_rms_norm(x, misaligned(gamma))


def test_rms_norm_backward_is_repeatable_and_gives_float32_dgamma():
    x, dy = randn(2, 3000, 64, dtype=torch.float16).npu()
    gamma = randn(64, dtype=torch.float16).npu()
    rstd = torch_npu.npu_rms_norm(x, gamma)[1]
    first, second = (torch_npu.npu_rms_norm_backward(dy, x, gamma, rstd)[1] for _ in range(2))
    assert first.dtype == F32
    assert torch.equal(first, second)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [7, 128, 4096, 4099, 16392])
def test_add_and_gemma_rms_norm(width, dtype):
    x1, x2 = randn(2, 5, width, dtype=dtype)
    gamma = randn(width, dtype=dtype)
    compare(
        lambda *inputs: torch_npu.npu_add_rms_norm(*inputs, 0.1),
        lambda a, b, gamma: (*rms_norm((a + b).to(dtype).double(), gamma, 0.1), a + b),
        *(x1, x2, gamma),
        dtypes=[dtype, F32, dtype],
        differentiable=0,
    )
    compare(
        torch_npu.npu_gemma_rms_norm,
        lambda x, gamma: rms_norm(x, 1 + gamma),
        *(x1, gamma),
        dtypes=[dtype, F32],
        differentiable=0,
    )


@pytest.mark.parametrize("normalized", [(24,), (5, 24)])
@pytest.mark.parametrize("dtypes", [(F32, F32), (HALVES[0], F32), (HALVES[1], HALVES[1])])
def test_add_layer_norm(dtypes, normalized):
    def op(*inputs):
        y, mean, rstd, x = torch_npu.npu_add_layer_norm(*inputs, 0.1, True)
        return y, x, mean, rstd

    def formula(x1, x2, gamma, beta):
        x = x1 + x2
        variance, mean = torch.var_mean(x.flatten(-gamma.dim()), -1, correction=0, keepdim=True)
        return F.layer_norm(x, normalized, gamma, beta, 0.1), x, mean, (variance + 0.1).rsqrt()

    inputs = [randn(3, 5, 24, dtype=dtype) for dtype in dtypes]
    inputs += randn(2, *normalized, dtype=dtypes[1])
    compare(op, formula, *inputs, dtypes=[dtypes[1], dtypes[1], F32, F32], differentiable=2)


def test_add_layer_norm_backward_takes_none_for_zeros():
    x, dsum, gamma, statistic = randn(3, 8), randn(3, 8), randn(8), torch.ones(3, 1)
    op = torch_npu.npu_add_layer_norm_backward
    dx1, dx2, dgamma, dbeta = on_npu(op, None, x, x, statistic, statistic, gamma, dsum)
    assert torch.equal(dx1, dsum) and torch.equal(dx2, dsum)
    assert not dgamma.any() and not dbeta.any()


def check_quantized(results, exact, axis=-1, largest=127):
    scale = exact.abs().amax(axis, keepdim=True) / largest
    assert_close(results[0], exact / scale, torch.int8)
    assert_close(results[1], scale.squeeze(axis), F32)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("width", WIDTHS)
def test_dynamic_quant(width, dtype):
    op, x = torch_npu.npu_dynamic_quant, randn(2, 5, width, dtype=dtype)
    smooth = randn(3, width, dtype=dtype)
    check_quantized(on_npu(op, x), x.double())
    check_quantized(on_npu(op, x, smooth_scales=smooth[0].float()), x.double() * smooth[0])
    ends = torch.tensor([3, 3, 10], dtype=torch.int32)
    by_row = smooth[[0] * 3 + [2] * 7].view(x.shape)
    check_quantized(on_npu(op, x, smooth_scales=smooth, group_index=ends), x.double() * by_row)


def test_dynamic_quant_to_int4_rounds_ties_to_even():
    x = torch.tensor([[14, -14, 1, 3, 5, -1, -3, 0], [0] * 8], dtype=torch.float16)
    y, scale = on_npu(torch_npu.npu_dynamic_quant, x, dst_type=torch.quint4x2)
    assert torch.equal(y, pack_int4(torch.tensor([[7, -7, 0, 2, 2, 0, -2, 0], [0] * 8])))
    assert scale.tolist() == [2, 0]


def test_dynamic_quant_shows_nan_in_the_scale():
    x = torch.tensor([[1, torch.nan], [1, 127]], dtype=torch.float16)
    y, scale = on_npu(torch_npu.npu_dynamic_quant, x)
    assert y.tolist() == [[0, 0], [1, 127]]
    assert scale[0].isnan() and scale[1] == 1


def test_dynamic_quant_by_channel_and_by_tensor():
    op, x = torch_npu.npu_dynamic_quant, randn(2, 6, 6, dtype=torch.float16)
    smooth = randn(6, dtype=torch.float16)
    with pytest.warns(UserWarning, match="dynamic-quant-form"):
        by_channel = on_npu(op, x, smooth_scales=smooth, quant_mode="perchannel")
        y, scale = on_npu(op, x, smooth_scales=smooth, quant_mode="pertensor")
    check_quantized(by_channel, x.double() * smooth[:, None], axis=-2)
    check_quantized((y.view(1, -1), scale), (x.double() * smooth).view(1, -1))


def test_operators_without_a_gradient_raise_in_backward():
    x, gamma = randn(2, 8).npu().requires_grad_(), randn(8).npu()
    for y, *_ in torch_npu.npu_add_rms_norm(x, x, gamma), torch_npu.npu_gemma_rms_norm(x, gamma):
        with pytest.raises(RuntimeError, match="not implemented"):
            y.sum().backward()


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("self must be on the npu", lambda x, g: torch_npu.npu_rms_norm(x.cpu(), g.cpu())),
        ("gamma must be on the npu", lambda x, g: torch_npu.npu_rms_norm(x, g.cpu())),
        ("gamma", lambda x, g: torch_npu.npu_rms_norm(x.requires_grad_(), None)),
        ("last axes", lambda x, g: torch_npu.npu_rms_norm(x, g[:4])),
        ("gamma must be float16 or float32", lambda x, g: torch_npu.npu_rms_norm(x, g.bfloat16())),
        ("epsilon", lambda x, g: torch_npu.npu_rms_norm(x, g, -1.0)),
        ("x2 must have shape", lambda x, g: torch_npu.npu_add_rms_norm(x, x[:1], g)),
        ("rstd", lambda x, g: torch_npu.npu_rms_norm_backward(x, x, g, g.float())),
        ("beta", lambda x, g: torch_npu.npu_add_layer_norm(x, x, g, g[:4])),
        ("2-D", lambda x, g: torch_npu.npu_dynamic_quant(g)),
        ("multiple of 8", lambda x, g: torch_npu.npu_dynamic_quant(x[:, :4], dst_type=16)),
        ("dst_type", lambda x, g: torch_npu.npu_dynamic_quant(x, dst_type=torch.float16)),
        ("smooth_scales", lambda x, g: torch_npu.npu_dynamic_quant(x, group_index=g.int())),
        ("dst_type_max", lambda x, g: torch_npu.npu_dynamic_quant(x, dst_type_max=3.0)),
    ],
)
def test_refusals(message, call):
    with pytest.raises(RuntimeError, match=message):
        call(randn(2, 8).half().npu(), randn(8).half().npu())
