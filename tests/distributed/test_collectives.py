"""Each collective against the same sums and shuffles on the CPU."""

import contextlib
import copy
import functools
import itertools
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import torch_npu
from distributed.ranks import ALL_SIZES, backend_of, case, launch, same
from support import ENGINE, held_back

REDUCIBLE = [torch.int8, torch.int16, torch.int32, torch.int64]
REDUCIBLE += [torch.float16, torch.bfloat16, torch.float32]
OPS = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}


@pytest.mark.parametrize("size", ALL_SIZES)
def test_collectives(size):
    launch(__file__, size)


def values(rank, *shape, dtype=torch.float32):
    """Small enough for sums and products to be exact."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def total(size, *shape, dtype=torch.float32, combine=torch.add):
    return functools.reduce(combine, (values(r, *shape, dtype=dtype) for r in range(size)))


def room(*shape, dtype=torch.float32):
    return torch.full(shape, 9.0).to(dtype).npu()


@case
def the_library_suits_the_hardware(rank, size):
    gpus = {torch_npu._C._physical_device(device) for device in range(size)}
    own_gpus = ENGINE == "cuda" and len(gpus) == size
    assert backend_of()._transport == ("nccl" if own_gpus else "gloo")
    assert dist.get_backend() == dist.get_default_backend_for_device("npu") == "hccl"
    assert dist.is_hccl_available() and torch_npu.distributed.is_available()


@case
def reductions(rank, size):
    for dtype, (op, combine) in itertools.product(REDUCIBLE, OPS.items()):
        own = values(rank, size, 5, dtype=dtype)
        expected = total(size, size, 5, dtype=dtype, combine=combine)
        dist.all_reduce(everywhere := own.npu(), op)
        same(everywhere, expected)
        dist.reduce(at_root := own.npu(), size - 1, op)
        same(at_root, expected if rank == size - 1 else own)
        dist.reduce_scatter_tensor(part := room(1, 5, dtype=dtype), kept := own.npu(), op)
        same(part[0], expected[rank])
        same(kept, own)


@case
def averages_and_scaled_sums(rank, size):
    summed = total(size, size, 6)
    scale = torch_npu.distributed._make_hccl_premul_sum
    for op, dtype, expected in [
        (ReduceOp.AVG, torch.float32, summed / size),
        (ReduceOp.AVG, torch.int16, (summed / size).trunc().short()),
        (scale(0.5), torch.float16, summed.half() / 2),
        (scale(torch.tensor([3.0]).npu()), torch.float32, summed * 3),
    ]:
        own = values(rank, size, 6, dtype=dtype)
        dist.all_reduce(everywhere := own.npu(), op)
        same(everywhere, expected)
        dist.reduce(at_root := own.npu(), 0, op)
        same(at_root, own if rank else expected)
        dist.reduce_scatter(part := room(6, dtype=dtype), list(own.npu()), op)
        same(part, expected[rank])


@case
def an_average_overflows_as_its_sum_does(rank, size):
    dist.all_reduce(large := torch.tensor([4e4]).half().npu(), ReduceOp.AVG)
    assert large.isinf().item() == (size > 1)


@case
def flags(rank, size):
    own = torch.tensor([False, True, rank == 0])
    for op, last in [(ReduceOp.SUM, True), (ReduceOp.PRODUCT, size == 1)]:
        dist.all_reduce(result := own.npu(), op)
        assert result.cpu().view(torch.uint8).tolist() == [0, 1, last]
    dist.all_reduce(small := torch.tensor([3], dtype=torch.uint8).npu())
    assert small.item() == 3 * size


@case
def any_dtype_and_shape_travels(rank, size):
    dtypes = [torch.bool, torch.int16, torch.float64, torch.complex64]
    for dtype, shape in itertools.product(dtypes, [(), (0, 2), (3, 1)]):
        each = [values(r, *shape, dtype=dtype) for r in range(size)]
        own, root = each[rank].npu(), size - 1
        dist.broadcast(copied := own.clone(), root)
        same(copied, each[root])
        dist.all_gather(listed := [room(*shape, dtype=dtype) for _ in each], own)
        same(listed, each)
        dist.all_gather_into_tensor(flat := room(size, *shape, dtype=dtype), own[None])
        same(flat, torch.stack(each))
        dist.scatter(part := room(*shape, dtype=dtype), listed if rank == root else None, root)
        same(part, each[rank])


@case
def gather_warns(rank, size):
    listed = [room(4) for _ in range(size)] if rank == 0 else None
    with pytest.warns(UserWarning, match="HCCL has no gather"):
        dist.gather(values(rank, 4).npu(), listed, 0)
    if rank == 0:
        same(listed, [values(r, 4) for r in range(size)])


@case
def views(rank, size):
    """Only the view's own elements change."""
    whole = room(size, 4)
    whole[rank] = values(rank, 4)
    dist.all_gather_into_tensor(whole.view(-1), whole[rank])
    same(whole, torch.stack([values(r, 4) for r in range(size)]))
    whole = values(rank, size, 4).npu()
    dist.reduce_scatter_tensor(whole[rank], whole.view(-1))
    same(whole[rank], total(size, size, 4)[rank])
    whole = values(rank, size, 4).npu()
    dist.all_to_all_single(whole, whole)
    same(whole, torch.stack([values(r, size, 4)[rank] for r in range(size)]))


@case
def all_to_all_with_random_splits(rank, size):
    for seed in range(20):
        draw = random.Random(seed)
        rows = [[draw.choice([0, 0, 1, 5]) * (seed > 0) for _ in range(size)] for _ in range(size)]
        sent = [values(r, sum(rows[r]), 3).split(rows[r]) for r in range(size)]
        expected = [parts[rank] for parts in sent]
        counts = [len(part) for part in expected]
        out = room(sum(counts), 3)
        dist.all_to_all_single(out, torch.cat(sent[rank]).npu(), counts, rows[rank])
        same(out, torch.cat(expected))
        dist.all_to_all(outs := [room(n, 3) for n in counts], [part.npu() for part in sent[rank]])
        same(outs, expected)


@case
def uneven_helpers(rank, size):
    for splits in [None, [2, 0, 3, 1][:size]]:
        rows = splits or [2] * size
        out = room(sum(rows), 3)
        own = values(rank, rows[rank], 3).npu()
        torch_npu.distributed.all_gather_into_tensor_uneven(out, own, splits, async_op=True).wait()
        same(out, torch.cat([values(r, n, 3) for r, n in enumerate(rows)]))

        out, own = room(rows[rank], 3), values(rank, sum(rows), 3)
        torch_npu.distributed.reduce_scatter_tensor_uneven(
            out, kept := own.npu(), splits, ReduceOp.MAX
        )
        same(out, total(size, sum(rows), 3, combine=torch.maximum).split(rows)[rank])
        same(kept, own)
    with pytest.raises(RuntimeError, match="input_split_sizes must split"):
        torch_npu.distributed.reduce_scatter_tensor_uneven(out, kept, [100] * size)


@case
def coalesced_and_functional_forms(rank, size):
    shapes = [(size, 2), (size, 3, 2)]
    own = [values(rank, *shape).npu() for shape in shapes]
    parts = [room(1, *shape[1:]) for shape in shapes]
    wholes = [room(*shape) for shape in shapes]
    for run, pairs in [
        (dist.reduce_scatter_tensor, zip(parts, own, strict=True)),
        (dist.all_gather_into_tensor, zip(wholes, parts, strict=True)),
        (dist.all_reduce, zip(own)),
    ]:
        with dist._coalescing_manager(device=torch.device("npu"), async_ops=True) as batch:
            for tensors in pairs:
                run(*tensors)
        batch.wait()
    same(wholes, [total(size, *shape) for shape in shapes])
    same(own, wholes)

    lists = [[room(2), room(3)] for _ in range(size)]
    with pytest.warns(FutureWarning):
        dist.all_gather_coalesced(lists, [values(rank, 2).npu(), values(rank, 3).npu()])
    same(lists, [[values(r, 2), values(r, 3)] for r in range(size)])
    same(functional.all_reduce(values(rank, 4).npu(), "sum", dist.group.WORLD) + 0, total(size, 4))


@case
def objects(rank, size):
    dist.all_gather_object(gathered := [None] * size, {"rank": "x" * rank})
    assert gathered == [{"rank": "x" * r} for r in range(size)]


@case
def messages(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    first, second = room(3), room(2, 2)
    batch = [
        dist.P2POp(dist.irecv, first, before),
        dist.P2POp(dist.irecv, second, before),
        dist.P2POp(dist.isend, values(rank, 3).npu(), after),
        dist.P2POp(dist.isend, values(rank, 2, 2).npu(), after),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same([first, second], [values(before, 3), values(before, 2, 2)])


@case
def tagged_messages_arrive_in_their_order(rank, size):
    if size == 1 or rank > 1:
        return
    for tag, count in [(1, 5), (2, 0), (1, 2)]:
        if rank == 0:
            dist.send(values(tag, count).npu(), 1, tag=tag)
        else:
            dist.recv(got := room(count), 0, tag=tag)
            same(got, values(tag, count))


@case
def subgroups(rank, size):
    members = list(range(0, size, 2))
    for name in ["hccl", "lccl"]:
        group = dist.new_group(members, backend=name)
        if rank in members:
            dist.all_reduce(summed := values(rank, 3).npu(), group=group)
            same(summed, sum(values(r, 3) for r in members))
            dist.broadcast(copied := values(rank, 3).npu(), members[-1], group)
            same(copied, values(members[-1], 3))
            dist.destroy_process_group(group)


@case
def work_is_ordered_with_the_current_stream(rank, size):
    x, one = room(1000), torch.ones(1000).npu()
    x.copy_(one).mul_(2)  # A GPU waits when it first loads a kernel.
    # Where Gloo serves a GPU, waiting for work holds up the host.
    asynchronous = ENGINE == "host" or backend_of()._transport == "nccl"
    for wait in [lambda work: work.wait(), lambda work: work.get_future().wait()]:
        x.zero_()
        with held_back() if asynchronous else contextlib.nullcontext():
            torch.npu._sleep(50_000_000)
            x.copy_(one)
            wait(dist.all_reduce(x, async_op=True))
            x.mul_(2)
        same(x, 2 * size * one)


@case
def work_outlives_its_input_and_a_device_synchronises_it(rank, size):
    out = room(size, 1000)
    torch.npu._sleep(50_000_000)
    work = dist.all_gather_into_tensor(out, out.new_full((1, 1000), rank), async_op=True)
    scribbles = [out.new_full((1, 1000), -1) for _ in range(4)]
    torch.npu.synchronize()
    assert work.is_completed() and scribbles
    same(out, torch.arange(size).float()[:, None].expand(size, 1000))
    same(work.get_future().then(lambda done: done.value()[0] + 1).wait(), out + 1)


@case
def a_graph_replays_its_collectives(rank, size):
    x, graph = torch.ones(4).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        dist.all_reduce(doubled := x * 2)
        work = dist.all_reduce(more := doubled + 1, async_op=True)
        work.wait()
        out = more * 3
    for value in (1, 5):
        x.fill_(value)
        graph.replay()
        same(out, torch.full((4,), (2.0 * value * size + 1) * size * 3))


@case
def options(rank, size):
    given = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    given.hccl_config = {"hccl_sdma_qos": 3, "group_name": "custom"}
    given.is_high_priority_stream = True
    with pytest.warns(UserWarning, match="hccl_sdma_qos.* has no effect"):
        group = dist.new_group(pg_options=copy.deepcopy(given))
    backend = backend_of(group)
    assert backend.options.hccl_config == given.hccl_config
    assert backend.options.global_ranks_in_group == list(range(size))
    assert backend.get_hccl_comm_name(rank) == "custom"
    assert backend.get_hccl_comm(rank) != backend_of().get_hccl_comm(rank)
    with pytest.raises(RuntimeError, match="'custom' already"):
        backend._set_hccl_comm_name("other")
    dist.all_reduce(summed := values(rank, 3).npu(), group=group)
    same(summed, total(size, 3))

    assert backend_of(dist.new_group()).get_hccl_comm_name(rank, init_comm=False) == ""
    given.hccl_config = {"qos_service_level": "1"}
    with pytest.raises(RuntimeError, match="qos_service_level should be int"):
        dist.new_group(pg_options=given)


@case
def refusals(rank, size):
    """None of them spoils the group."""
    x, parts = room(size, 4), room(1, 4)
    tiled = torch_npu.npu_format_cast(room(32, 16), torch_npu.Format.FRACTAL_NZ)
    for message, call in {
        "Cannot use ReduceOp.BAND with HCCL": lambda: dist.all_reduce(x.int(), ReduceOp.BAND),
        "hccl-wide-dtype": lambda: dist.all_reduce(room(2, dtype=torch.float64)),
        "hccl-reduce-dtype": lambda: dist.reduce_scatter_tensor(parts.byte(), x.byte()),
        "AVG on a tensor of type Bool": lambda: dist.all_reduce(x.bool(), ReduceOp.AVG),
        "Tensors must be contiguous": lambda: dist.all_reduce(x[:, ::2]),
        "storage_offset must be 0": lambda: dist.broadcast(tiled[16:], 0),
        "any source": lambda: dist.recv(x),
        "invalid rank 7": lambda: dist.broadcast(x, group_src=7),
        "own peer": lambda: dist.isend(x, rank),
        "as many messages": lambda: dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, rank)]),
        f"is not {size} times": lambda: dist.all_gather_into_tensor(x, room(5)),
        "a tensor for each": lambda: dist.all_gather([x] * (size + 1), x),
        "one dtype": lambda: dist.all_gather_into_tensor(x, parts.half()),
        "cannot split": lambda: dist.all_to_all_single(x, x, [2] * size, [1] * size),
        "on the npu device": lambda: dist.all_gather_into_tensor(x, parts.cpu()),
        "device type cpu": lambda: dist.all_reduce(x.cpu()),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()
    dist.all_reduce(x)
    same(x, room(size, 4) * size)


@case
def layouts_and_dtypes_that_hccl_refuses(rank, size):
    plain, turned, gaps = room(2 * size, 2), room(2, 2 * size).T, room(2 * size, 4)[:, ::2]
    part, other = room(2, 2), (rank + 1) % size

    def each(tensor):
        return [torch.empty_strided(tensor.shape, tensor.stride(), device="npu")] * size

    for call in [
        lambda: dist.broadcast(turned, 0),
        lambda: dist.reduce(turned, 0),
        lambda: dist.all_gather(each(plain), turned),
        lambda: dist.all_gather(each(gaps), plain),
        lambda: dist.all_gather_into_tensor(turned, part),
        lambda: dist.all_gather_into_tensor(plain, part.T),
        lambda: dist.gather(turned, each(plain) if rank == 0 else None, 0),
        lambda: dist.scatter(turned, each(plain) if rank == 0 else None, 0),
        lambda: dist.reduce_scatter(turned, each(plain)),
        lambda: dist.reduce_scatter(plain, each(gaps)),
        lambda: dist.reduce_scatter_tensor(part, turned),
        lambda: dist.reduce_scatter_tensor(part.T, plain),
        lambda: dist.all_to_all_single(plain, turned),
        lambda: dist.all_to_all_single(turned, plain),
        lambda: dist.all_to_all(each(plain), each(turned)),
        lambda: dist.all_to_all(each(turned), each(plain)),
        lambda: dist.isend(turned, other),
        lambda: dist.irecv(turned, other),
    ]:
        with pytest.raises(RuntimeError, match=r"Tensors must be .*hccl-contiguous"):
            call()
    odd = torch.empty(2, dtype=torch.float8_e4m3fnuz, device="npu")
    for call in (lambda: dist.broadcast(odd, 0), lambda: dist.isend(odd, other)):
        with pytest.raises(RuntimeError, match=r"Unsupported data type.*hccl-dtype"):
            call()
    with pytest.raises(RuntimeError, match="hccl-scatter-size"):
        dist.scatter(part, each(room(4)), rank)

    dist.all_gather(turned_parts := [room(2, 2).T for _ in range(size)], values(rank, 2, 2).npu())
    same(turned_parts, [values(r, 2, 2) for r in range(size)])


@case
def products_with_collectives(rank, size):
    name = backend_of().get_hccl_comm_name(rank)

    def operands(r):
        shapes = [(2 * size, 256), (256, 8), (8,), (2 * size, 8)]
        return [values(10 * r + i, *shape).sign() for i, shape in enumerate(shapes)]

    everyone = [operands(r) for r in range(size)]
    products = sum(a @ b + bias for a, b, bias, _ in everyone)
    for dtype in (torch.float16, torch.bfloat16):
        a, b, bias, extra = (operand.to(dtype).npu() for operand in everyone[rank])
        out, gathered = torch_npu.npu_all_gather_base_mm(a, b, name, size, bias=bias)
        same(gathered.float(), torch.cat([each[0] for each in everyone]))
        same(out.float(), gathered.float() @ b.float() + bias)
        out = torch_npu.npu_mm_reduce_scatter_base(a, b, name, size, bias=bias)
        same(out.float(), products.chunk(size)[rank])
        out = torch_npu.npu_mm_all_reduce_base(a[None], b, name, bias=bias, x3=extra[None])
        same(out[0].float(), products + sum(each[3] for each in everyone))

    for op, arguments, keywords in [
        (torch_npu.npu_all_gather_base_mm, [size], {}),
        (torch_npu.npu_all_gather_base_mm, [size], {"gather_output": False}),
        (torch_npu.npu_mm_reduce_scatter_base, [size], {}),
        (torch_npu.npu_mm_all_reduce_base, [], {}),
    ]:
        real, fake = (op(a.to(d), b.to(d), name, *arguments, **keywords) for d in ("npu", "meta"))
        same(torch.utils._pytree.tree_map(lambda t: t.to("meta"), real), fake)

    for message, call in {
        "get_hccl_comm_name": lambda: torch_npu.npu_mm_all_reduce_base(a, b, "nobody"),
        "reduce_op": lambda: torch_npu.npu_mm_all_reduce_base(a, b, name, reduce_op="max"),
        "dequant_scale": lambda: torch_npu.npu_mm_all_reduce_base(a, b, name, dequant_scale=bias),
        "x2 must have shape": lambda: torch_npu.npu_mm_all_reduce_base(a, b[1:], name),
        "world_size": lambda: torch_npu.npu_all_gather_base_mm(a, b, name, size + 1),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()


@case
def the_stress_test_finds_a_faulty_link(rank, size):
    assert torch.npu.stress_detect("hccs") == 0

    def faulty(tensor, sound=dist.all_reduce):
        sound(tensor)
        if rank == size - 1:
            tensor[7] ^= 4

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", faulty)
        assert torch.npu.stress_detect("hccs") == (2 if rank == size - 1 else 0)
