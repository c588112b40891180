"""The three steps of a cross entropy whose vocabulary is split, against the whole in float64."""

import numpy as np
import pytest
import torch

import torch_npu
from operators.quantized import HALVES, assert_close, on_npu, randn

WORDS = 128  # Of each of two ranks.


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("keeps_logits", [False, True])
def test_two_ranks_give_the_whole_loss_and_its_gradients(keeps_logits, dtype):
    x, weights = randn(13, 24, dtype=dtype), randn(2, WORDS, 24, dtype=dtype) / 4
    target = torch.randint(2 * WORDS, (13,), dtype=torch.int32)
    target[:4] = torch.tensor([0, WORDS - 1, WORDS, 2 * WORDS - 1])
    exact_x, exact_weights = x.double().requires_grad_(), weights.double().requires_grad_()
    exact_logits, grad = exact_x @ exact_weights.flatten(0, 1).T, torch.rand(13)
    exact = torch.nn.functional.cross_entropy(exact_logits, target.long(), reduction="none")
    exact.backward(grad.double())

    first_step = torch_npu.npu_fused_linear_online_max_sum
    ranks = [
        on_npu(first_step, x, weight, target, start, start + WORDS - 1, keeps_logits)
        for start, weight in zip((0, WORDS), weights, strict=True)
    ]
    maxima, sums, predicted = (torch.stack([one[i] for one in ranks]) for i in range(3))
    most, owners = maxima.amax(0), target // WORDS
    total = (sums * (maxima - most).exp()).sum(0)
    chosen = predicted.sum(0) + maxima[owners, torch.arange(13)] - most

    dx = 0
    for rank, (*_, mask, places, logits) in enumerate(ranks):
        elsewhere = owners != rank
        assert np.unpackbits(mask.numpy()).tolist() == [*elsewhere.tolist(), 1, 1, 1]
        assert torch.equal(places, (target % WORDS).masked_fill(elsewhere, 0))
        loss, softmax = on_npu(
            torch_npu.npu_fused_cross_entropy_loss_with_max_sum,
            *(most, total, chosen),
            vocab_parallel_logits=logits,
        )
        assert_close(loss.to(dtype), exact.detach(), dtype, 2)
        assert (softmax is not None) == keeps_logits
        saved = (
            {"softmax": softmax} if keeps_logits else {"logits_max": most, "sum_exp_logits": total}
        )
        part, dweight = on_npu(
            torch_npu.npu_fused_linear_cross_entropy_loss_with_max_sum_backward,
            *(grad, x, weights[rank], mask, places),
            **saved,
        )
        assert_close(dweight, exact_weights.grad[rank], dtype, 3)
        dx += part
    assert_close(dx, exact_x.grad, dtype, 3)


def test_an_exclusive_end_warns_and_its_target_raises():
    x, weight, target = randn(1, 8).half(), randn(4, 8).half(), torch.tensor([4])
    with pytest.warns(match="inclusive"), pytest.raises(RuntimeError, match="4 rows of weight"):
        on_npu(torch_npu.npu_fused_linear_online_max_sum, x, weight, target, 0, 4)
