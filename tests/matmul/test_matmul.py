import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from operators.quantized import (
    FLOATS,
    HALVES,
    assert_close,
    fast_gelu,
    integers,
    on_npu,
    pack_int4,
    randn,
    scales,
    transposed,
    truncated,
)

linear = functools.partial(on_npu, torch_npu.npu_linear)
batchmatmul = functools.partial(on_npu, torch_npu.npu_transpose_batchmatmul)
quant_matmul = functools.partial(on_npu, torch_npu.npu_quant_matmul)
weight_quant = functools.partial(on_npu, torch_npu.npu_weight_quant_batchmatmul)
ffn = functools.partial(on_npu, torch_npu.npu_ffn)

INT4_LAYOUTS = [pack_int4, lambda weight: pack_int4(weight.mT).mT]
ONE = torch.ones(1)


def bias_for(dtype, *shape):
    return randn(*shape, dtype=dtype if dtype == torch.float16 else torch.float32)


@pytest.mark.parametrize("dtype", FLOATS)
def test_linear_and_its_gradients(dtype):
    inputs = randn(5, 9, dtype=dtype), randn(7, 9, dtype=dtype), randn(7, dtype=dtype)
    grad = randn(5, 7, dtype=dtype)
    x, weight, bias, exact_grad = (one.double() for one in (*inputs, grad))
    expected = [exact_grad @ weight, exact_grad.T @ x, exact_grad.sum(0)]

    leaves = [one.npu().requires_grad_() for one in inputs]
    y = torch_npu.npu_linear(*leaves)
    y.backward(grad.npu())
    assert_close(y.detach().cpu(), x @ weight.T + bias, dtype)
    assert_close(linear(*inputs[:2]), x @ weight.T, dtype)
    by_name = on_npu(torch_npu.npu_linear_backward, grad, *inputs[:2])
    for result, wanted in zip(
        [*(leaf.grad.cpu() for leaf in leaves), *by_name], expected + expected[:2], strict=True
    ):
        assert_close(result, wanted, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("perm_x1", "perm_x2"), [([0, 1, 2], [0, 1, 2]), ([1, 0, 2], [0, 2, 1])])
def test_transpose_batchmatmul(dtype, perm_x1, perm_x2):
    a, b = randn(4, 5, 16, dtype=dtype), randn(4, 16, 3, dtype=dtype)
    expected = torch.einsum("bmk,bkn->mbn", a.double(), b.double())
    call = functools.partial(
        batchmatmul,
        a.permute(perm_x1).contiguous(),
        b.permute(perm_x2).contiguous(),
        perm_x1=perm_x1,
        perm_x2=perm_x2,
        perm_y=[1, 0, 2],
    )
    assert_close(call(), expected, dtype)
    assert_close(call(batch_split_factor=2), torch.stack(expected.flatten(1).chunk(2, 1)), dtype)


@given(*[st.sampled_from([0, 1, 7, 16, 17, 33, 64])] * 3, st.booleans())
def test_integer_sums_are_exact(m, k, n, flipped):
    x1, x2, bias = integers(m, k), integers(k, n), integers(n, bits=20, dtype=torch.int32)
    y = quant_matmul(
        x1, transposed(x2) if flipped else x2, ONE, bias=bias, output_dtype=torch.int32
    )
    assert_close(y, x1.double() @ x2.double() + bias, torch.int32)


def test_integer_sums_beyond_float32():
    x1, x2 = (
        torch.full((2, 5001), 127, dtype=torch.int8),
        torch.full((5001, 3), -127, dtype=torch.int8),
    )
    assert (quant_matmul(x1, x2, ONE, output_dtype=torch.int32) == -127 * 127 * 5001).all()


@pytest.mark.parametrize(("batch1", "batch2"), [((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,))])
@pytest.mark.parametrize("dtype", HALVES)
def test_quant_matmul_broadcasts_and_adds_a_float_bias_last(batch1, batch2, dtype):
    x1, x2 = integers(*batch1, 5, 24), integers(*batch2, 24, 9)
    scale, token_scale, bias = scales(9), scales(5), randn(9)
    y = quant_matmul(x1, x2, scale, pertoken_scale=token_scale, bias=bias, output_dtype=dtype)
    assert_close(y, x1.double() @ x2.double() * scale * token_scale[:, None] + bias, dtype)


def test_quant_matmul_with_a_bias_for_each_batch():
    x1, x2, bias = (
        integers(3, 5, 24),
        integers(3, 24, 9),
        integers(3, 1, 9, bits=16, dtype=torch.int32),
    )
    scale = scales(1, dtype=torch.bfloat16)
    y = quant_matmul(x1, x2, scale, bias=bias, output_dtype=torch.bfloat16)
    assert_close(y, (x1.double() @ x2.double() + bias) * scale, torch.bfloat16)


def test_an_int8_result_uses_the_packed_scale_and_offset():
    x1, x2, scale, offset = integers(50, 24), integers(24, 9), scales(9, size=0.004), 9 * randn(9)
    expected = x1.double() @ x2.double() * truncated(scale) + offset.round()
    assert_close(quant_matmul(x1, x2, scale, offset=offset), expected, torch.int8)
    packed = on_npu(torch_npu.npu_trans_quant_param, scale, offset)
    assert_close(quant_matmul(x1, x2, packed), expected, torch.int8)


@pytest.mark.parametrize("store", INT4_LAYOUTS)
@pytest.mark.parametrize(("k", "n"), [(24, 16), (8, 8)])
def test_int4_by_int4(store, k, n):
    x1, x2 = integers(5, k, bits=4), integers(k, n, bits=4)
    y = quant_matmul(pack_int4(x1), store(x2), ONE, output_dtype=torch.float16)
    assert_close(y, x1.double() @ x2.double(), torch.float16)


def test_int8_by_int4():
    x1, x2, scale, token_scale = (
        integers(3, 64),
        integers(64, 8, bits=4),
        truncated(scales(2, 8)),
        scales(3, 1),
    )
    weight = x2.double() * scale.repeat_interleave(32, 0)
    y = quant_matmul(
        x1,
        pack_int4(x2),
        scale.view(torch.int32).long(),
        offset=8 * weight.sum(0).float(),
        pertoken_scale=token_scale,
        output_dtype=torch.float16,
        group_sizes=[0, 0, 32],
    )
    assert_close(y, x1.double() @ weight * token_scale, torch.float16)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("store", [torch.clone, transposed, *INT4_LAYOUTS])
@pytest.mark.parametrize(("shape", "group"), [((1,), 0), ((16,), 0), ((1, 16), 0), ((3, 16), 32)])
def test_weight_quant_batchmatmul(dtype, store, shape, group):
    x, weight, bias = randn(5, 80, dtype=dtype), integers(80, 16, bits=4), bias_for(dtype, 16)
    scale, offset = scales(*shape, size=0.1, dtype=dtype), randn(*shape, dtype=dtype)
    runs = torch.arange(80) // group if group else ...
    expected = x.double() @ ((weight + offset.double()[runs]) * scale[runs]) + bias
    y = weight_quant(x, store(weight), scale, offset, bias=bias, antiquant_group_size=group)
    assert_close(y, expected, dtype, roundings=2)


def test_weight_quant_batchmatmul_with_an_int8_result():
    x, weight, scale = randn(5, 32).half(), integers(32, 16), torch.tensor([0.25]).half()
    quant_scale, quant_offset = scales(16, size=0.5), randn(16)
    y = weight_quant(x, weight, scale, None, quant_scale, quant_offset)
    assert_close(y, x.double() @ (weight * scale).double() * quant_scale + quant_offset, torch.int8)


def gated(function):
    return lambda hidden: hidden.chunk(2, -1)[0] * function(hidden.chunk(2, -1)[1])


ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "fastgelu": fast_gelu,
    "silu": F.silu,
    "geglu": gated(F.gelu),
    "swiglu": gated(F.silu),
    "reglu": gated(F.relu),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_ffn(dtype, name):
    x, up = randn(2, 5, 8, dtype=dtype), randn(8, 24 if name.endswith("glu") else 12, dtype=dtype)
    down, bias1, bias2 = randn(12, 8, dtype=dtype), bias_for(dtype, up.shape[1]), bias_for(dtype, 8)
    expected = ACTIVATIONS[name](x.double() @ up.double() + bias1) @ down.double() + bias2
    assert_close(ffn(x, up, down, name, bias1=bias1, bias2=bias2), expected, dtype, roundings=3)


@pytest.mark.parametrize(
    "split", [{"expert_tokens": [4, 0, 6]}, {"expert_tokens_index": [4, 4, 10]}]
)
def test_ffn_with_experts_whose_weights_are_quantized(split):
    x, up, down = randn(10, 8).half(), integers(3, 8, 12), integers(3, 12, 8)
    scale1, scale2, offset1, offset2 = (
        scales(3, 12).half(),
        scales(3, 8).half(),
        randn(3, 12).half(),
        randn(3, 8).half(),
    )
    experts = torch.tensor([0] * 4 + [2] * 6)
    exact_up = ((up + offset1.double()[:, None]) * scale1[:, None])[experts]
    exact_down = ((down + offset2.double()[:, None]) * scale2[:, None])[experts]
    expected = (F.silu(x.double()[:, None] @ exact_up) @ exact_down)[:, 0]
    y = ffn(
        x,
        up,
        down,
        "silu",
        antiquant_scale1=scale1,
        antiquant_scale2=scale2,
        antiquant_offset1=offset1,
        antiquant_offset2=offset2,
        **split,
    )
    assert_close(y, expected, torch.float16, roundings=3)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("experts", [(), (2,)])
def test_ffn_in_int8(dtype, experts):
    """The hidden values are exact in float16, so no rounding can fall the other way."""
    x, up, down = (
        integers(6, 8, bits=4),
        integers(*experts, 8, 12, bits=4),
        integers(*experts, 12, 8),
    )
    bias1, bias2 = (integers(*experts, n, bits=6, dtype=torch.int32) for n in (12, 8))
    deq1, deq2 = 2.0 ** integers(*experts, 12, bits=1), scales(*experts, 8)
    scale, offset = (
        torch.tensor([0.5, 2.0][: 1 + len(experts)]),
        torch.tensor([-3.0, 1.0][: 1 + len(experts)]),
    )
    hidden = (x.double().view(*experts, -1, 8) @ up.double() + bias1[..., None, :]) * deq1[
        ..., None, :
    ]
    hidden = (
        (hidden.relu() * scale.view(*experts, 1, 1) + offset.view(*experts, 1, 1))
        .round()
        .clamp(-128, 127)
    )
    expected = (hidden @ down.double() + bias2[..., None, :]) * deq2[..., None, :]
    y = ffn(
        x,
        up,
        down,
        "relu",
        expert_tokens=[3, 3] if experts else None,
        bias1=bias1,
        bias2=bias2,
        scale=scale,
        offset=offset,
        deq_scale1=deq1,
        deq_scale2=deq2,
        output_dtype=dtype,
    )
    assert_close(y, expected.view(6, 8), dtype)


X, W = torch.ones(4, 64, dtype=torch.float16), torch.ones(64, 64, dtype=torch.float16)
X8, W8, W3 = X.char(), W.char(), W.expand(2, 64, 64).clone()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch_npu.npu_linear(X, W), "input must be on the npu device"),
        (lambda: linear(W3, W), "input must be 2-D"),
        (lambda: linear(X, X.T), r"weight must have shape \[64, 64\]"),
        (lambda: linear(X, W, ONE), "bias must be float16"),
        (lambda: batchmatmul(W3, W3, perm_y=[0, 1, 2]), "perm_y should be"),
        (lambda: batchmatmul(W3, W3, perm_x1=[1, 0, 2]), "once permuted"),
        (lambda: batchmatmul(W3, W3, bias=ONE), "bias is not supported"),
        (lambda: batchmatmul(W3, W3, batch_split_factor=0), "must divide"),
        (lambda: quant_matmul(X, W8, ONE), "x1 must be int8 or int32"),
        (lambda: quant_matmul(X8, X8, ONE), "with K = 64"),
        (lambda: quant_matmul(X8, W8, torch.ones(2)), r"shape \[1\] or \[64\]"),
        (lambda: quant_matmul(X8.expand(3, 4, 64), W3.char(), ONE), "must broadcast"),
        (lambda: quant_matmul(X8, W8, ONE, output_dtype=torch.float32), "output_dtype must be"),
        (lambda: quant_matmul(X8, W8, ONE, offset=ONE, output_dtype=torch.int32), "offset is not"),
        (lambda: quant_matmul(X8, W8, ONE, x1_dtype=290), "x2 must be float8_e4m3fn"),
        (lambda: quant_matmul(X8, W8, ONE, group_sizes=[1, 1, 32]), "group_sizes is not"),
        (lambda: weight_quant(X, W8, ONE), "antiquant_scale must be float16"),
        (lambda: weight_quant(X, W8, X, antiquant_group_size=16), "multiple of 32"),
        (lambda: weight_quant(X, W8, X[:1], antiquant_group_size=64), "below K"),
        (lambda: weight_quant(X, W8, X[0], quant_offset=ONE), "without quant_scale"),
        (lambda: ffn(X, W, W, "tanh"), "activation must be"),
        (lambda: ffn(X, W, W, "swiglu"), "weight2 must be .* K = 32"),
        (lambda: ffn(X, W3, W3, "relu"), "goes with 3-D weights"),
        (lambda: ffn(X, W3, W3, "relu", expert_tokens=[1, 1]), "must cover the 4 rows"),
        (lambda: ffn(X, W3, W3, "relu", expert_tokens=[2, 2], expert_tokens_index=[2, 4]), "both"),
        (lambda: ffn(X8, W8, W8, "relu"), "need deq_scale1"),
        (lambda: ffn(X, W, W, "relu", scale=ONE), "scale is not supported"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()
