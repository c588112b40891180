import pytest
import torch

import torch_npu
from operators.plain import assert_follows, assert_near, leaves


@pytest.mark.parametrize("plane", [(), (5,), (2, 4)])
def test_the_sums_of_unequal_ranks_give_the_moments_of_the_whole_batch(plane):
    x = torch.randn(7, 3, *plane) + 1
    parts = [part.npu() for part in x.split([2, 0, 5])]
    by_rank = [torch_npu.batch_norm_reduce(part, 1e-5) for part in parts]
    sums, square_sums = map(torch.stack, zip(*by_rank, strict=True))
    counts = torch.tensor([part.numel() // 3 for part in parts]).float().npu()
    before = torch.rand(2, 3)
    running = [row.npu() for row in before]

    results = torch_npu.batch_norm_gather_stats_update(
        parts[0], sums, square_sums, *running, 0.25, 0.5, counts
    )
    variance, mean = torch.var_mean(x.double().transpose(0, 1).flatten(1), 1, correction=0)
    assert_near(results, (mean, (variance + 0.5) ** -0.5))
    assert_near(torch.stack(running), 0.75 * before + 0.25 * torch.stack([mean, variance]))


def test_16_bit_squares_do_not_overflow():
    sums, squares = torch_npu.batch_norm_reduce(torch.full((4, 1, 2, 2), 512.0).half().npu(), 0)
    assert (sums.item(), squares.item()) == (2**13, 2**22)


def test_channels_last_formats_are_refused():
    x = torch_npu.empty_with_format([2, 3, 4, 5], device="npu", acl_format=1)
    with pytest.raises(RuntimeError, match=r"input is not supported.*NHWC"):
        torch_npu.batch_norm_reduce(x, 1e-5)


def test_the_moments_have_gradients_and_the_running_statistics_stay_out_of_the_graph():
    x, running = torch.ones(1, 3).npu(), [torch.ones(3).npu() for _ in range(2)]

    def moments(sums, squares):
        counts = torch.tensor([4, 5]).npu()
        given = x, sums, squares + 50, *running, 0.1, 0.5, counts
        return torch_npu.batch_norm_gather_stats_update(*given)

    def formula(sums, squares):
        mean = sums.sum(0) / 9
        return mean, ((squares + 50).sum(0) / 9 - mean**2 + 0.5) ** -0.5

    assert_follows(moments, formula, leaves((2, 3), (2, 3)))
    assert not any(one.requires_grad for one in running)
