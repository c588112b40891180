import numpy as np
import pytest
import torch
from torch.nn.functional import layer_norm, linear

import torch_npu
from operators.plain import assert_follows, assert_near, leaves, on_npu, weights_like

pytestmark = pytest.mark.filterwarnings("ignore")


def split(rows, batch, heads):
    return rows.view(batch, -1, heads, rows.shape[1] // heads).transpose(1, 2)


def attention(q, k, v, mask, scale, factors):
    heads = ((scale * q @ k.mT + mask).softmax(-1) * factors) @ v
    return heads.transpose(1, 2).flatten(2).flatten(0, 1)


@pytest.mark.parametrize("p", [0, 0.25])
def test_multi_head_attention(p):
    inputs = leaves((32, 256), (64, 256), (64, 256), *[(256, 256)] * 4, *[(1, 256)] * 4)
    inputs[3:7] = [(weight.detach() / 16).requires_grad_() for weight in inputs[3:7]]
    mask, sizes = torch.randn(2, 1, 1, 32), (16, 16, 32, 16, p, True)

    def results(*tensors, bits=None):
        return torch_npu.npu_multi_head_attention(
            *tensors[:6], mask.npu(), *tensors[6:], bits, *sizes
        )

    y, bits, *saved = results(*on_npu(inputs))
    kept = torch.from_numpy(np.unpackbits(bits.cpu().numpy(), bitorder="little")).view(
        2, 16, 16, 32
    )
    assert kept.double().mean() == pytest.approx(1 - p, abs=0.02)

    def formula(*tensors):
        q, k, v = (split(linear(*tensors[i : i + 4 : 3]) + tensors[7 + i], 2, 16) for i in range(3))
        return (
            linear(attention(q, k, v, mask, 0.25, kept.double() / (1 - p)), tensors[6])
            + tensors[10]
        )

    assert_follows(lambda *tensors: results(*tensors, bits=bits)[0], formula, inputs, 1e-3)
    expected = formula(*inputs)
    assert_near(y, expected)
    (grad,) = weights_like(y)
    assert_near(
        torch_npu.npu_multi_head_attention_backward(
            *on_npu(inputs), *saved, on_npu(grad), bits, *sizes
        ),
        torch.autograd.grad(expected, inputs[3:7] + inputs[:3] + inputs[7:], grad),
        1e-3,
    )


@pytest.mark.parametrize("keep", [1, 0.5])
def test_attention_score(keep):
    inputs, mask = leaves(*[(2, 3, 5, 4)] * 3), torch.randn(2, 1, 5, 5)

    def seeded(op, *tensors):
        torch.npu.manual_seed(1)
        return op(*tensors, mask.npu(), 0.3, keep)

    y, softmax, kept = seeded(torch_npu.npu_fused_attention_score_fwd, *on_npu(inputs))
    assert kept.float().mean().item() == pytest.approx(keep, abs=0.2)

    def formula(*tensors):
        return attention(*tensors, mask, 0.3, kept.cpu().view(softmax.shape) / keep)

    assert_follows(
        lambda *tensors: seeded(torch_npu.npu_fused_attention_score, *tensors), formula, inputs
    )
    (grad,) = weights_like(y)
    expected = torch.autograd.grad(formula(*inputs), inputs, grad)
    arguments = on_npu(grad), softmax, *on_npu(inputs), kept, 0.3, keep
    assert_near(torch_npu.npu_fused_attention_score_backward(*arguments), expected)
    joined = torch_npu.npu_fused_attention_score_grad(*arguments)
    assert_near([split(one, 2, 3) for one in joined], expected)


def test_the_norm_and_the_projections_and_their_gradients():
    inputs = x, *kernels, gamma, beta = leaves((10, 6), *[(6, 6)] * 3, 6, 6)
    biases = leaves(6, 6, 6)
    norm = layer_norm(x, [6], gamma, beta)
    expected = [norm @ kernel + bias for kernel, bias in zip(kernels, biases, strict=True)]
    found = torch_npu.npu_fused_attention_layernorm_qkv_fwd(*on_npu(inputs + biases), 5, 3)
    assert_near(found, [norm, [split(one, 2, 3) for one in expected], x.mean(1), x.var(1, False)])

    grads = weights_like([*expected, norm])
    dnorm, *of_layers = torch_npu.npu_fused_attention_qkv_grad(
        *on_npu([*grads[:3], *kernels, norm, grads[3]])
    )
    of_norm = torch_npu.npu_layernorm_grad(
        dnorm, on_npu(x), [6], *found[4:], *on_npu([gamma, beta])
    )
    assert_near(
        [of_layers, of_norm],
        torch.autograd.grad([*expected, norm], [*kernels, *biases, x, gamma, beta], grads),
    )
