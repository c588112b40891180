import pytest
import torch

import torch_npu
from attention.reference import arranged, assert_close, band, compressed, randn, reference


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", ["TND", "BNSD", "SBH"])
def test_rope_parts_and_their_gradients(layout, dtype):
    shapes = [(4, 16), (2, 16), (2, 16), (4, 8), (2, 8)]
    tensors = [randn(1, heads, 9, size, dtype=dtype) for heads, size in shapes]
    q, k, v, q_rope, k_rope = exact = [x.double().requires_grad_() for x in tensors]
    joined = torch.cat([q, q_rope], 3), torch.cat([k, k_rope], 3)
    expected, grad = reference(*joined, v, 0.2, band(9, 9, 2))[0], randn(1, 4, 9, 16, dtype=dtype)

    inputs = [arranged(x, layout).npu().requires_grad_() for x in tensors]
    options = {"actual_seq_qlen": [9], "actual_seq_kvlen": [9]} if layout == "TND" else {}
    options |= {"query_rope": inputs[3], "key_rope": inputs[4], "atten_mask": compressed()}
    out = torch_npu.npu_fusion_attention_v2(
        *inputs[:3], 4, layout, scale=0.2, sparse_mode=2, **options
    )[0]
    assert_close(out, arranged(expected, layout), dtype)
    grads = torch.autograd.grad(out, inputs, arranged(grad, layout).npu())
    for ours, right in zip(grads, torch.autograd.grad(expected, exact, grad), strict=True):
        assert_close(ours, arranged(right, layout), dtype)


@pytest.mark.parametrize("pse_type", [0, 1])
def test_pse_type_says_whether_the_bias_is_scaled(pse_type):
    *tensors, bias, grad = torch.randn(5, 1, 2, 8, 8)
    inputs, options = [x.npu() for x in tensors], {"pse": bias.npu(), "pse_type": pse_type}
    out, maxima, sums, *_ = torch_npu.npu_fusion_attention_v2(
        *inputs, 2, "BNSD", scale=0.25, **options
    )
    query = tensors[0].double().requires_grad_()
    expected = reference(query, *tensors[1:], 0.25, bias=bias * 0.25**pse_type)[0]
    assert_close(out, expected, torch.float32)
    options |= {"softmax_max": maxima, "softmax_sum": sums, "attention_in": out}
    grads = torch_npu.npu_fusion_attention_grad_v2(
        *inputs, grad.npu(), 2, "BNSD", scale_value=0.25, **options
    )
    assert_close(grads[0], torch.autograd.grad(expected, query, grad)[0], torch.float32)
    with pytest.raises(RuntimeError, match="pse_type is not supported"):
        torch_npu.npu_fusion_attention_v2(*inputs, 2, "BNSD", pse_type=2)
