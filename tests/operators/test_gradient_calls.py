"""Gradient operators, called by hand as their manuals show, give what autograd gives."""

import pytest
import torch

import torch_npu

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule")


def leaves(*shapes, dtype=torch.float16):
    return [torch.randn(shape).to("npu", dtype).requires_grad_() for shape in shapes]


def check(outputs, inputs, by_hand):
    grads = [torch.randn_like(one) for one in outputs]
    expected = torch.autograd.grad(outputs, inputs, grads)
    with torch.no_grad():
        torch.testing.assert_close(tuple(by_hand(*grads)), expected)


def test_floyd_attention():
    inputs = leaves(*[(2, 1, 3, 3, 4)] * 5)
    *statistics, out = torch_npu.npu_fused_floyd_attention(*inputs, scale_value=0.5)
    check(
        [out],
        inputs,
        lambda grad: torch_npu.npu_fused_floyd_attention_backward(
            grad, *inputs, out, *statistics, scale_value=0.5
        ),
    )


def test_masked_causal_convolution():
    inputs, mask = leaves((5, 2, 64), (3, 64)), torch.rand(2, 5).npu() < 0.7
    out = torch_npu.npu_masked_causal_conv1d(*inputs, mask=mask)
    check(
        [out],
        inputs,
        lambda grad: torch_npu.npu_masked_causal_conv1d_backward(grad, *inputs, mask=mask),
    )


def test_hyper_connections_before_a_layer():
    (x,) = leaves((3, 2, 4))
    phi, alpha, bias, gamma = leaves((8, 8), 3, 8, (2, 4), dtype=torch.float32)
    *outputs, inv_rms, mix, pre = torch_npu.npu_mhc_pre(
        x, phi, alpha, bias, gamma=gamma, out_flag=1
    )
    saved = inv_rms, mix, pre, outputs[1], gamma
    check(
        outputs,
        [x, phi, alpha, bias, gamma],
        lambda *grads: torch_npu.npu_mhc_pre_backward(x, phi, alpha, *grads, *saved),
    )


def test_hyper_connections_after_a_layer():
    x, layer = leaves((3, 2, 4), (3, 4))
    residual, post = leaves((3, 2, 2), (3, 2), dtype=torch.float32)
    inputs = x, residual, layer, post
    out = torch_npu.npu_mhc_post(*inputs)
    check([out], inputs, lambda grad: torch_npu.npu_mhc_post_backward(grad, *inputs))


def test_sinkhorn():
    inputs = leaves((3, 4, 4), dtype=torch.float32)
    out, *steps = torch_npu.npu_mhc_sinkhorn(*inputs, num_iters=3, out_flag=1)
    check([out], inputs, lambda grad: [torch_npu.npu_mhc_sinkhorn_backward(grad, *steps)])


def test_compressed_windows():
    arguments = [*leaves((10, 2, 4), (4, 2)), 4, 2]
    out = torch_npu.npu_nsa_compress(*arguments, actual_seq_len=[10])
    check(
        [out],
        arguments[:2],
        lambda grad: torch_npu.npu_nsa_compress_grad(grad, *arguments, actual_seq_len=[10]),
    )


def test_selected_blocks():
    inputs, lengths = (
        leaves((3, 2, 8), (8, 1, 8), (8, 1, 8)),
        {"actual_seq_qlen": [3], "actual_seq_kvlen": [8]},
    )
    selection = torch.tensor([[[0, 3]], [[2, 1]], [[1, 3]]]).int().npu(), 0.5, 2, 2, 2
    results = torch_npu.npu_nsa_select_attention(*inputs, *selection, **lengths)
    check(
        results[:1],
        inputs,
        lambda grad: torch_npu.npu_nsa_select_attention_grad(
            grad, *inputs, *results, *selection, **lengths
        ),
    )
