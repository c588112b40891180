"""Dispatch, combine and the fused collective products against float64 on the CPU."""

import contextlib
import itertools
import os
import random
import warnings
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

import torch_npu
from distributed.ranks import backend_of, case, launch, same
from operators import narrow
from support import ENGINE

CHIP, WIDTH = os.environ.get("ANYNPU_CHIP"), 1024
VERSIONS = [
    (torch_npu.npu_moe_distribute_dispatch, torch_npu.npu_moe_distribute_combine),
    (torch_npu.npu_moe_distribute_dispatch_v2, torch_npu.npu_moe_distribute_combine_v2),
]


@pytest.mark.parametrize(
    ("chip", "size", "cases"),
    [("A3", 4 if ENGINE == "host" else 2, ""), ("A2", 2, "on_a2"), ("950", 2, "on_950")],
)
def test_expert_parallel(chip, size, cases):
    launch(__file__, size, ANYNPU_CHIP=chip, CASES=cases, HCCL_BUFFSIZE=None)


def name_of(group=None):
    return backend_of(group).get_hccl_comm_name(dist.get_rank())


def close(got, expected, tolerance=2e-3):
    scale = expected.abs().max().item() if expected.numel() else 0
    same(got.cpu().double(), expected.double(), rtol=0, atol=tolerance * scale)


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    active: torch.Tensor  # [tokens, topk]


def batch(tokens, topk, experts, mask_axes=0):
    ids = torch.rand(tokens, experts).argsort(1)[:, :topk].int()
    active = torch.ones(tokens, topk, dtype=torch.bool)
    if mask_axes == 1:
        active[torch.randint(tokens + 1, ()) :] = False
    elif mask_axes == 2:
        active = torch.rand(tokens, topk) < 0.6
    return Batch(torch.randn(tokens, WIDTH).half(), ids, torch.rand(tokens, topk), active)


def arrivals(batches, rank, per_rank, shared_ranks=0, shared=0):
    """For each of the rank's experts, (source, token, weight) of its rows."""
    if rank < shared_ranks:
        copies = shared_ranks // shared
        return [
            [
                (source, token, 1.0)
                for source, one in enumerate(batches)
                for token in range(len(one.x))
                if source % copies == rank % copies and one.active[token].any()
            ]
        ]
    return [
        [
            (source, token, one.weights[token, k].item())
            for source, one in enumerate(batches)
            for token, k in ((one.ids == expert) & one.active).nonzero().tolist()
        ]
        for expert in range((rank - shared_ranks) * per_rank, (rank - shared_ranks + 1) * per_rank)
    ]


def rows_of(batches, by_expert):
    rows = [batches[source].x[token] for rows in by_expert for source, token, _ in rows]
    return torch.stack(rows) if rows else batches[0].x[:0]


@case
def there_and_back(rank, size):
    """Expert e multiplies by e + 1, and shared expert s by -(s + 1)."""
    warnings.filterwarnings("ignore", ".*moe-dispatch-form")
    for seed in range(16):
        draw = random.Random(seed)
        dispatch, combine = VERSIONS[seed % 2]
        shared_ranks, shared = draw.choice([(0, 0), (0, 0), (1, 1), (2, 1), (2, 2)][: size + 1])
        per_rank, mask_axes = draw.choice([1, 3]), draw.randrange(3)
        experts = per_rank * (size - shared_ranks)
        topk = draw.randint(1, min(experts, 4))
        tokens = [draw.choice([0, 2, 5]) for _ in range(size)] if seed % 4 > 1 else [3] * size
        batches = [batch(count, topk, experts, mask_axes) for count in tokens]
        own, sizes = batches[rank], draw.randrange(2)
        group = (name_of(), size, rank, experts)
        options = {
            "x_active_mask": [None, own.active[:, 0].npu(), own.active.npu()][mask_axes],
            "shared_expert_num": shared,
            "shared_expert_rank_num": shared_ranks,
            "global_bs": max(tokens) * size if seed % 4 > 1 else 0,
        }
        ids, weights = own.ids.masked_fill(~own.active, -7).npu(), own.weights.npu()
        rows, _, index, counts, ends, _, arrived_weights = dispatch(
            own.x.npu(), ids, *group, expert_scales=weights, expert_token_nums_type=sizes, **options
        )

        expected = arrivals(batches, rank, per_rank, shared_ranks, shared)
        lengths = torch.tensor([len(one) for one in expected])
        total = int(lengths.sum())
        same(counts, lengths if sizes else lengths.cumsum(0))
        same(rows[:total], rows_of(batches, expected))
        assert not rows[total:].any()
        assert arrived_weights[:total].tolist() == [w for one in expected for _, _, w in one]
        by_source = [sum(row[0] == r for row in one) for one in expected for r in range(size)]
        assert ends.tolist() == list(itertools.accumulate(by_source))

        if rank < shared_ranks:
            gains = torch.tensor([-1.0 - rank // (shared_ranks // shared)])
        else:
            gains = torch.arange(per_rank) + 1.0 + (rank - shared_ranks) * per_rank
        rows[:total] *= gains.repeat_interleave(lengths)[:, None].half().npu()
        rows[total:] = torch.nan
        result = combine(rows, ids, index, ends, weights, *group, **options)
        gain = (own.weights.double() * (own.ids + 1) * own.active).sum(1)
        gain -= sum(range(1, shared + 1)) * own.active.any(1)
        close(result, own.x.double() * gain[:, None], 5e-3)


@case
def special_experts(rank, size):
    dispatch, combine = VERSIONS[1]
    own = [batch(9, 3, size + 5) for _ in range(size)][rank]
    a, b, v = torch.randn(3, 2, WIDTH).half()
    extra = torch.randn(3, 3, WIDTH).half()
    x, ids, group = own.x.npu(), own.ids.npu(), (name_of(), size, rank, size)
    numbers = {"zero_expert_num": 1, "copy_expert_num": 2, "const_expert_num": 2}
    rows, _, index, _, ends, *_ = dispatch(x, ids, *group, **numbers)
    result = combine(
        *(-rows, ids, index, ends, own.weights.npu(), *group),
        ori_x=x,
        const_expert_alpha_1=a.npu(),
        const_expert_alpha_2=b.npu(),
        const_expert_v=v.npu(),
        shared_expert_x=extra.npu(),
        **numbers,
    )
    x = own.x.double()
    constants = [a[i] * x + b[i].double() * v[i] for i in range(2)]
    experts = torch.stack([-x] * size + [0 * x, x, x, *constants], 1)
    chosen = experts.take_along_dim(own.ids.long()[..., None], 1)
    close(result, (chosen * own.weights[..., None]).sum(1) + extra.view(9, WIDTH))


@case
def quantised_rows(rank, size):
    batches = [batch(4, 2, 2 * size) for _ in range(size)]
    tables, own = torch.rand(size, 2 * size, WIDTH) + 0.5, batches[rank]
    expected = arrivals(batches, rank, 2)
    smooth = [tables[row[0], 2 * rank + e] for e, rows in enumerate(expected) for row in rows]
    for (dispatch, _), scales in zip(VERSIONS, [None, tables[rank].npu()], strict=True):
        rows, row_scales, *_ = dispatch(
            own.x.npu(), own.ids.npu(), name_of(), size, rank, 2 * size, scales=scales, quant_mode=2
        )
        wanted = rows_of(batches, expected).double() * (
            1 if scales is None else torch.stack(smooth)
        )
        steps = wanted.abs().amax(1) / 127
        close(row_scales[: len(steps)], steps, 1e-6)
        assert rows.dtype == torch.int8
        assert (rows[: len(steps)].cpu() - wanted / steps[:, None]).abs().max() < 0.501


@case
def graphs_and_traces(rank, size):
    dispatch, combine = VERSIONS[1]
    group = (name_of(), size, rank, 2 * size)

    def layer(x, ids, weights):
        rows, _, index, _, ends, *_ = results = dispatch(x, ids, *group)
        return combine(rows * 2, ids, index, ends, weights, *group), *results

    inputs = [tensor.npu() for tensor in batch(3, 2, 2 * size)[:3]]
    same([real.to("meta") for real in layer(*inputs)], layer(*(x.to("meta") for x in inputs)))
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        result = layer(*inputs)[0]
    own = [batch(3, 2, 2 * size) for _ in range(size)][rank]
    for tensor, values in zip(inputs, own, strict=False):
        tensor.copy_(values)
    graph.replay()
    close(result, own.x.double() * 2 * own.weights.sum(1, keepdim=True))


@case
def mistakes_raise(rank, size):
    dispatch, combine = VERSIONS[1]
    x, ids, weights = (tensor.npu() for tensor in batch(4, 2, 2 * size)[:3])

    def send(name, x=x, ids=ids, experts=2 * size, **options):
        return dispatch(x, ids, name, size, rank, experts, **options)

    def there_and_back(name, spoil):
        rows, _, index, _, ends, *_ = send(name)
        combine(rows, ids, *spoil(index, ends), weights, name, size, rank, 2 * size)

    for message, call in {
        "moe_expert_num must divide": lambda n: send(n, experts=2 * size + 1),
        "global_bs must be": lambda n: send(n, global_bs=size),
        "ep_rank_id must be this rank's": lambda n: dispatch(x, ids, n, size, rank ^ 1, size),
        "tp_world_size is not supported": lambda n: send(n, tp_world_size=2),
        "hccl-buffer-size": lambda n: send(n, experts=512, global_bs=512 * size),
        "disagree.* experts": lambda n: send(n, experts=(2 + (rank == 1)) * size),
        "disagree.*global_bs": lambda n: send(n, x[: rank + 1], ids[: rank + 1]),
        "expert_ids must be from 0": lambda n: send(n, ids=ids + 99),
        "no True after a False": lambda n: send(n, x_active_mask=(torch.arange(4) > 1).npu()),
        "ep_send_counts must be": lambda n: there_and_back(n, lambda i, e: (i, e + 1)),
        "the index that dispatch gave": lambda n: there_and_back(n, lambda i, e: (i + 1, e)),
    }.items():
        group = dist.new_group()
        with pytest.raises(RuntimeError, match=message):
            call(name_of(group))
            torch.npu.synchronize()

    # Bad data raises on the rank that meets it, and holds up no other.
    for message, spoilt in {
        "must be from 0": ids % size + 99 * (rank == 0),
        "twice": ids * 0,
    }.items():
        with pytest.raises(RuntimeError, match=message) if rank == 0 else contextlib.nullcontext():
            send(name_of(dist.new_group()), ids=spoilt, experts=size * (1 + (message != "twice")))
            torch.npu.synchronize()

    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 2}
    with pytest.raises(RuntimeError, match="HCCL_BUFFSIZE=2MB"):
        send(name_of(dist.new_group(pg_options=options)), global_bs=512 * size)


@case
def products_around_an_all_to_all(rank, size):
    for seed, transposes in enumerate([False, True, False]):
        counts = torch.randint(3, (size, size, 3)) * (seed > 0)  # By source, target and expert.
        counts[0] *= seed != 2
        pieces = [torch.randn(int(c.sum()), 16).half().split(c.flatten().tolist()) for c in counts]
        first, second = torch.randn(2, size * 3, 16, 16).half()
        mm_x, mm_weight = torch.randn(2, 16).half(), torch.randn(16, 8).half()

        def given(weight, transposes=transposes):
            return (weight.mT.contiguous() if transposes else weight).npu()

        sent, received = counts[rank].flatten().tolist(), counts[:, rank].flatten().tolist()
        mine = range(3 * rank, 3 * rank + 3)
        options = {"mm_x": mm_x.npu(), "mm_weight": given(mm_weight)}
        options |= {"trans_gmm_weight": transposes, "trans_mm_weight": transposes}
        x, weight = torch.cat(pieces[rank]).npu(), given(first[mine])
        y, shared, rows = torch_npu.npu_alltoallv_gmm(
            x, weight, name_of(), size, sent, received, permute_out_flag=True, **options
        )
        same(rows, torch.cat([one[e] for e in mine for one in pieces]))
        close(y, torch.cat([one[e].double() @ first[e].double() for e in mine for one in pieces]))
        close(shared, mm_x.double() @ mm_weight.double())
        back, nothing = torch_npu.npu_gmm_alltoallv(
            y, given(second[mine]), name_of(), size, received, sent, trans_gmm_weight=transposes
        )
        both = first.double() @ second.double()
        close(back, torch.cat([piece.double() @ both[e] for e, piece in enumerate(pieces[rank])]))
        assert nothing is None

    with pytest.raises(RuntimeError, match="send_counts must sum"):
        torch_npu.npu_alltoallv_gmm(x, weight, name_of(), size, [n + 1 for n in sent], received)
    received = [1, 1, 1] * size
    received[3 * (rank ^ 1) : 3 * (rank ^ 1) + 3] = 2, 0, 1
    with pytest.raises(RuntimeError, match="the ranks disagree"):
        x = torch.ones(3 * size, 16).half().npu()
        torch_npu.npu_alltoallv_gmm(
            x, weight, name_of(dist.new_group()), size, [1] * 3 * size, received
        )
        torch.npu.synchronize()


def check_quantised_products(rank, size, x1, x2):
    """Both have a matrix for each rank."""
    rows, columns = torch.rand(size, x1.shape[1], 1) + 0.5, torch.rand(size, 1, 8) / 64
    left, right = x1.double() * rows, x2.double() * columns
    arguments = x1[rank].npu(), x2[rank].npu(), name_of()
    scales = {"x1_scale": rows[rank].npu(), "x2_scale": columns[rank].npu()}
    gathered_product, total = left.flatten(0, 1) @ right[rank], (left @ right).sum(0)

    y, gathered, amax = torch_npu.npu_all_gather_quant_mm(
        *arguments, size, y_dtype=torch.float16, **scales
    )
    close(y, gathered_product)
    assert gathered.cpu().double().equal(x1.double().flatten(0, 1)) and amax is None
    y, _ = torch_npu.npu_quant_mm_reduce_scatter(*arguments, size, y_dtype=torch.float16, **scales)
    close(y, total.chunk(size)[rank], 5e-3)
    y = torch_npu.npu_mm_all_reduce_base(
        *arguments,
        dequant_scale=scales["x2_scale"][0],
        pertoken_scale=scales["x1_scale"][:, 0],
        y_dtype=torch.float16,
        x1_dtype=x1.dtype,
        x2_dtype=x2.dtype,
        dequant_scale_dtype=torch.float32,
        pertoken_scale_dtype=torch.float32,
        group_sizes=[0, 0, 0],
        comm_quant_mode=0,
        comm_mode="ai_cpu",
    )
    close(y, total, 5e-3)
    with pytest.raises(RuntimeError, match="y_dtype is needed"):
        torch_npu.npu_all_gather_quant_mm(*arguments, size, **scales)
    return arguments, scales, gathered_product, total


@case
def integer_products_also_on_a2(rank, size):
    x1 = torch.randint(-8, 8, (size, 2 * size, 256), dtype=torch.int8)
    x2 = torch.randint(-8, 8, (size, 256, 8), dtype=torch.int8)
    arguments, scales, gathered_product, total = check_quantised_products(rank, size, x1, x2)
    y, _ = torch_npu.npu_all_gather_base_mm(*arguments, size, comm_mode="aiv", **scales)
    assert y.dtype == torch.bfloat16
    close(y, gathered_product, 1e-2)
    y = torch_npu.npu_mm_reduce_scatter_base(*arguments, size, output_dtype=torch.float16, **scales)
    close(y, total.chunk(size)[rank], 5e-3)

    x = torch.randn(size, 1, 3, 256).bfloat16()
    scale, offset, bias = torch.rand(4, 8).bfloat16(), torch.ones(4, 8).bfloat16(), x[0, 0, 0, :8]
    y = torch_npu.npu_mm_all_reduce_base(
        *(x[rank].npu(), *arguments[1:]),
        antiquant_scale=scale.npu(),
        antiquant_offset=offset.npu(),
        antiquant_group_size=64,
        bias=bias.npu(),
    )
    weights = (x2.double() + 1) * scale.repeat_interleave(64, 0)
    close(y, (x.double() @ weights[:, None] + bias).sum(0), 2e-2)


@case
def packed_int4_on_a2(rank, size):
    if CHIP != "A2":
        return
    batches = [
        batch(3, 1, size)._replace(x=torch.randint(2**31, (3, 32)).int()) for _ in range(size)
    ]
    own, scales = batches[rank], torch.rand(size, 3)
    rows, row_scales, *_ = torch_npu.npu_moe_distribute_dispatch_v2(
        own.x.npu(), own.ids.npu(), name_of(), size, rank, size, scales=scales[rank].npu()
    )
    (expected,) = arrivals(batches, rank, 1)
    same(rows[: len(expected)], rows_of(batches, [expected]))
    assert row_scales[: len(expected)].tolist() == [scales[row[:2]].item() for row in expected]


@case
def float8_on_950(rank, size):
    if CHIP != "950":
        return
    x1, x2 = (torch.randn(size, *shape).to(torch.float8_e4m3fn) for shape in [(4, 256), (256, 8)])
    check_quantised_products(rank, size, x1, x2)

    batches = [batch(3, 2, 2 * size) for _ in range(size)]
    own, wanted = batches[rank], rows_of(batches, arrivals(batches, rank, 2))
    for mode in (2, 4):
        rows, scales, *_ = torch_npu.npu_moe_distribute_dispatch_v2(
            *(own.x.npu(), own.ids.npu(), name_of(), size, rank, 2 * size),
            quant_mode=mode,
            y_dtype=torch.float8_e4m3fn,
        )
        scales = scales.cpu().double()
        steps = scales[:, None] if mode == 2 else (scales - 127).exp2().repeat_interleave(32, 1)
        decoded = (rows.cpu().double() * steps)[: len(wanted)]
        same(decoded, wanted.double(), rtol=2**-3, atol=1e-3)
    float4 = torch_npu.float4_e2m1fn_x2
    results = torch_npu.npu_moe_distribute_dispatch_v2(
        own.x.npu(), own.ids.npu(), name_of(), size, rank, 2 * size, quant_mode=4, y_dtype=float4
    )
    codes, powers = torch_npu.npu_dynamic_mx_quant(wanted.npu(), dst_type=float4)
    same([x[: len(wanted)] for x in results[:2]], [codes.cpu(), powers.cpu().flatten(1)])


@case
def combine_and_normalise(rank, size):
    own = [batch(3, 2, 2 * size) for _ in range(size)][rank]
    residual, gamma = torch.randn(3, 1, WIDTH).half(), torch.randn(WIDTH).half()
    ids, group = own.ids.npu(), (name_of(), size, rank, 2 * size)
    rows, _, index, _, ends, *_ = torch_npu.npu_moe_distribute_dispatch_v2(own.x.npu(), ids, *group)
    y, rstd, total = torch_npu.npu_moe_distribute_combine_add_rms_norm(
        rows, ids, index, ends, own.weights.npu(), residual.npu(), gamma.npu(), *group, norm_eps=0.1
    )
    exact = (own.x.double() * own.weights.sum(1, True))[:, None] + residual
    exact_rstd = (exact.square().mean(-1, True) + 0.1).rsqrt()
    close(total, exact)
    close(rstd, exact_rstd)
    close(y, exact * exact_rstd * gamma)


def share_of_rows(matrices, rank):
    return torch.cat([one.chunk(len(matrices))[rank] for one in matrices], 1)


def share_of_columns(matrices, rank):
    return torch.cat([one.chunk(len(matrices), 1)[rank] for one in matrices])


@case
def trading_rows_for_columns(rank, size):
    x1, x2 = torch.randn(size, 3 * size, 8).bfloat16(), torch.randn(8 * size, 8).bfloat16()
    bias, group = torch.randn(8), (name_of(), size)
    y, rows = torch_npu.npu_all_to_all_matmul(
        x1[rank].npu(), x2.npu(), *group, bias.npu(), [-2, -1]
    )
    same(rows, share_of_rows(x1, rank))
    close(y, share_of_rows(x1, rank).double() @ x2.double() + bias, 1e-2)
    y = torch_npu.npu_matmul_all_to_all(x1[rank].npu(), x2[:8].npu(), *group, bias.npu(), [-1, -2])
    close(y, share_of_columns(x1.double() @ x2[:8].double() + bias, rank), 1e-2)
    with pytest.raises(RuntimeError, match="divisible by world_size"):
        torch_npu.npu_all_to_all_matmul(x1[rank, 1:].npu(), x2.npu(), *group)


@case
def trading_codes_on_950(rank, size):
    if CHIP != "950":
        return
    x1, x2 = torch.randn(size, 3 * size, 8).half(), torch.randn(8 * size, 8).to(torch.float8_e4m3fn)
    bias, columns, group = torch.randn(8) * 99, torch.rand(8), (name_of(), size)
    options = {"bias": bias.npu(), "x2_scale": columns.npu()}
    y, _ = torch_npu.npu_all_to_all_quant_matmul(
        x1[rank].npu(), x2.npu(), *group, x1_quant_dtype=x2.dtype, **options
    )
    rows = share_of_rows(x1, rank).float()
    steps = rows.abs().amax(1, True) / 448
    close(y, ((rows / steps).to(x2.dtype).double() @ x2.double() + bias) * steps * columns, 1e-5)

    codes, steps = x1.to(x2.dtype), torch.rand(size, 3 * size)
    y = torch_npu.npu_quant_matmul_all_to_all(
        codes[rank].npu(), x2[:8].npu(), *group, x1_scale=steps[rank].npu(), **options
    )
    products = (codes.double() @ x2[:8].double() + bias) * steps[..., None] * columns
    close(y, share_of_columns(products, rank), 1e-5)


def coded(name, values, dtype, axis):
    """The arguments that give these values in this dtype, and the values that they stand for."""
    if dtype == narrow.HIF8:
        codes, scale = torch.from_numpy(narrow.encode(values, dtype, "round")), torch.tensor([0.75])
        held, options = narrow.decode(codes, dtype) * 0.75, {"quant_mode": 1}
    else:
        codes, scale = map(torch.from_numpy, narrow.mx(values, dtype, axis))
        held = narrow.from_mx(codes, scale, dtype, axis)
        options = {"quant_mode": 6, "scale_dtype": narrow.E8M0}
    options |= {"dtype": dtype, "scale": scale.contiguous().npu()}
    return {name: codes.npu()} | {f"{name}_{key}": one for key, one in options.items()}, held


@case
def coded_experts_on_950(rank, size):
    if CHIP != "950":
        return
    for dtype in (narrow.HIF8, narrow.E4M3, narrow.E2M1):
        counts = torch.randint(1, 3, (size, size, 2))  # By source, target and expert.
        sent, received = counts[rank].flatten().tolist(), counts[:, rank].flatten().tolist()
        xs = [coded("gmm_x", torch.randn(int(one.sum()), 64), dtype, -1) for one in counts]
        weights = [coded("gmm_weight", torch.randn(2, 64, 8), dtype, 1) for _ in counts]
        left, mm_x = coded("mm_x", torch.randn(3, 64), dtype, -1)
        right, mm_weight = coded("mm_weight", torch.randn(64, 8), dtype, 0)
        options = {"hcom": name_of(), "ep_world_size": size, "gmm_y_dtype": torch.float16}
        options |= weights[rank][0] | left | right | {"mm_y_dtype": torch.float16}
        y, shared, rows = torch_npu.npu_alltoallv_quant_gmm(
            **xs[rank][0], **options, send_counts=sent, recv_counts=received, permute_out_flag=True
        )
        pieces = [x.split(one.flatten().tolist()) for (_, x), one in zip(xs, counts, strict=True)]
        arrived = [torch.cat([one[2 * rank + expert] for one in pieces]) for expert in range(2)]
        close(y, torch.cat([x @ weights[rank][1][expert] for expert, x in enumerate(arrived)]))
        close(shared, mm_x @ mm_weight)
        assert rows.shape == (sum(received), xs[rank][0]["gmm_x"].shape[1])

        # Values that a format holds stay the same in it, but for the one scale.
        back, _ = coded(
            "gmm_x", torch.cat(arrived) / (0.75 if dtype == narrow.HIF8 else 1), dtype, -1
        )
        y, _ = torch_npu.npu_quant_gmm_alltoallv(
            **back, **options, send_counts=received, recv_counts=sent
        )
        close(y, torch.cat([x @ weights[i // 2][1][i % 2] for i, x in enumerate(pieces[rank])]))
