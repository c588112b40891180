"""Programs that write their own backward pass call these by name."""

import torch

import torch_npu


def both_ways(forward, shape):
    """The inputs, the results, a gradient for the first, and what autograd makes of it."""
    inputs = [torch.randn(shape).half().npu().requires_grad_() for _ in "qkv"]
    results = forward(*inputs)
    grad = torch.randn(results[0].shape).half().npu()
    expected = torch.autograd.grad(results[0], inputs, grad)
    return [x.detach() for x in inputs], [x.detach() for x in results], grad, expected


def test_sparse_attention():
    indices = torch.zeros(1, 8, 1, 2, dtype=torch.int32).npu()
    indices[:, 1:, :, 1] = 1
    indices[:, 0, :, 1] = -1

    def forward(*inputs):
        return torch_npu.npu_sparse_flash_attention(*inputs, indices, 0.2, return_softmax_lse=True)

    inputs, results, grad, expected = both_ways(forward, (1, 8, 1, 16))
    grads = torch_npu.npu_sparse_flash_attention_grad(*inputs, indices, grad, *results, 0.2, 1)
    assert all(map(torch.equal, grads[:3], expected)) and expected[0].any()


def test_block_sparse_attention():
    mask = torch.ones(2, 2).tril().expand(1, 2, 2, 2).to(torch.int8).npu()
    layouts = {"q_input_layout": "BNSD", "kv_input_layout": "BNSD"}

    def forward(*inputs):
        return torch_npu.npu_block_sparse_attention(
            *inputs,
            mask,
            [4, 4],
            num_key_value_heads=2,
            scale_value=0.2,
            softmax_lse_flag=1,
            **layouts,
        )

    inputs, results, grad, expected = both_ways(forward, (1, 2, 8, 16))
    grads = torch_npu.npu_block_sparse_attention_backward(
        grad, *inputs, *results, mask, [4, 4], None, None, "BNSD", "BNSD", 2, 0.2
    )
    assert all(map(torch.equal, grads, expected)) and expected[0].any()
