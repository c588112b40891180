"""With the chip rules off, what HCCL refuses gives PyTorch's result."""

import functools

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from distributed.ranks import backend_of, case, launch, same


def test_without_rules():
    launch(__file__, 2, ANYNPU_RULES="off")


def check(each, op, expected):
    own = each[dist.get_rank()]
    dist.all_reduce(everywhere := own.npu(), op)
    assert everywhere.tolist() == expected
    dist.reduce_scatter_tensor(part := torch.empty_like(own[:1]).npu(), own.npu(), op)
    assert part.item() == expected[dist.get_rank()]


@case
def other_dtypes(rank, size):
    huge = torch.tensor([[2**63 + 1, 5], [3, 2**62]], dtype=torch.uint64)
    check(huge, ReduceOp.SUM, [2**63 + 4, 2**62 + 5])
    check(huge, ReduceOp.MAX, [2**63 + 1, 2**62])
    check(huge, ReduceOp.MIN, [3, 5])
    check(torch.tensor([[1, 1], [1e-12, 2]], dtype=torch.float64), ReduceOp.SUM, [1 + 1e-12, 3])
    check(torch.tensor([[1j, 2], [3, 4j]]), ReduceOp.AVG, [1.5 + 0.5j, 1 + 2j])
    check(torch.tensor([[40000, 1], [2, 3]], dtype=torch.uint16), ReduceOp.MAX, [40000, 3])


@case
def bitwise_ops(rank, size):
    if backend_of()._transport == "nccl":
        return
    each = torch.tensor([[12, 5], [10, 3]])
    for op, combine in [
        (ReduceOp.BAND, torch.bitwise_and),
        (ReduceOp.BOR, torch.bitwise_or),
        (ReduceOp.BXOR, torch.bitwise_xor),
    ]:
        check(each, op, functools.reduce(combine, each).tolist())


@case
def a_view_with_gaps(rank, size):
    x = torch.ones(6).npu()
    dist.all_reduce(x[::2])
    same(x, torch.tensor([2.0, 1] * 3))

    base, own = torch.zeros(3, 2 * size).npu(), (torch.arange(6.0).view(3, 2) + rank).npu()
    dist.all_gather_into_tensor(base[:, ::2].T, own[:, :1].T)
    same(base, torch.tensor([[0.0, 0, 1, 0], [2, 0, 3, 0], [4, 0, 5, 0]]))
    dist.recv(x[1::2], 0) if rank else dist.send(own[:, 1], 1)
    same(x[1::2], torch.tensor([1.0, 3, 5] if rank else [1.0, 1, 1]))
