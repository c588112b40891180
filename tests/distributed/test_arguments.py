"""Lazy views and overlapping tensors give what plain, separate ones do, or are refused."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from distributed.ranks import ALL_SIZES, case, launch, same


@pytest.mark.parametrize("size", ALL_SIZES[:2])
def test_arguments(size):
    launch(__file__, size, ANYNPU_WAIVE="hccl-contiguous,hccl-dtype")


def values_of(rank, count=4):
    return torch.arange(count) + 10.0 * (rank + 1)


def exchange(rank, size, output, input):
    sends = dist.P2POp(dist.isend, input, (rank + 1) % size)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, output, (rank - 1) % size), sends]):
        work.wait()


def with_outputs(rank, size):
    """Each call with the length of its output, and what that must be. Inputs have 4 values."""
    every = torch.stack([values_of(other) for other in range(size)])
    return [
        (dist.all_gather_into_tensor, every.flatten()),
        (lambda out, x: dist.all_gather(list(out.chunk(size)), x), every.flatten()),
        (dist.reduce_scatter_tensor, every.sum(0).chunk(size)[rank]),
        (dist.all_to_all_single, every.view(size, size, -1)[:, rank].flatten()),
        (lambda out, x: exchange(rank, size, out, x), every[(rank - 1) % size]),
    ]


@case
def negated_views(rank, size):
    def negated(values):
        return torch._neg_view(-values.npu())

    total = sum(values_of(other) for other in range(size))
    for call, expected in [
        (dist.all_reduce, total),
        (lambda x: dist.broadcast(x, 0), values_of(0)),
        (lambda x: dist.reduce(x, 0), values_of(rank) if rank else total),
        (lambda x: functional.all_reduce_inplace(x, "sum", dist.group.WORLD), total),
    ]:
        call(x := negated(values_of(rank)))
        same(x, expected)
    for call, expected in with_outputs(rank, size):
        call(out := negated(torch.zeros_like(expected)), negated(values_of(rank)))
        same(out, expected)


@case
def conjugated_views(rank, size):
    x = torch.full((2,), complex(1, rank + 1)).npu().conj()
    dist.group.WORLD.broadcast(x, 0).wait()
    same(x, torch.full((2,), 1 - 1j))


@case
def an_input_may_lie_anywhere_in_the_output(rank, size):
    for call, expected in with_outputs(rank, size):
        for start in range(9):
            memory = torch.zeros(16).npu()
            memory[start : start + 4] = values_of(rank)
            call(out := memory[4 : 4 + len(expected)], memory[start : start + 4])
            same(out, expected)


@case
def outputs_must_not_overlap(rank, size):
    x = values_of(rank).npu()
    calls = [lambda: dist.broadcast(x[:1].expand(4), 1 - rank)] * (size > 1)
    calls += [lambda: dist.all_gather([x.clone()] * size, x)] * (size > 1)
    calls += [lambda: dist.all_gather_into_tensor(x[:1].expand(4 * size), x)]
    for call in calls:
        with pytest.raises(RuntimeError, match="needs memory of its own"):
            call()
    columns = torch.zeros(4, size).npu()
    dist.all_gather(list(columns.unbind(1)), x)
    same(columns, torch.stack([values_of(other) for other in range(size)], 1))


@case
def a_message_to_oneself_is_compared_too(rank, size):
    x, group = values_of(rank).npu(), dist.new_group()
    batch = [dist.P2POp(dist.isend, x, rank, group), dist.P2POp(dist.irecv, x.int(), rank, group)]
    with pytest.raises(RuntimeError, match=r"is Float with tag 0, but .* expects Int"):
        for work in dist.batch_isend_irecv(batch):
            work.wait()
