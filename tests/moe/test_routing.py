"""InitRouting, FinalizeRouting, counting and regrouping."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from moe import reference
from moe.harness import check, floats, seeds, widths, with_drops

EXPERTS = 12
token_counts = st.sampled_from([1, 6, 300])
topks = st.integers(1, 5)


@given(seeds, token_counts, topks, widths, floats, st.integers(0, 8))
def test_init_routing(seed, tokens, topk, width, dtype, active):
    torch.manual_seed(seed)
    x, experts = torch.randn(tokens, width).to(dtype), torch.randint(EXPERTS, (tokens, topk)).int()
    numbers = torch.randperm(tokens * topk).int()
    ids, order = experts.flatten().sort(stable=True)
    expected = x[numbers[order][: active * topk] % tokens], numbers[order].argsort().int(), ids
    check(
        torch_npu.npu_moe_init_routing, (x, numbers.view(tokens, topk), experts, active), expected
    )


def route(experts, first, end, capacity):
    """Each slot's row, by walking through the experts."""
    flat, used = experts.flatten(), 0
    dst = torch.full_like(flat, -1)
    for expert in range(first, end):
        slots = (flat == expert).nonzero().flatten()[:capacity]
        dst[slots] = torch.arange(len(slots)).int() + (expert * capacity if capacity else used)
        used += len(slots)
    return dst


def expert_counts(experts, first, end, kind):
    counts = torch.tensor([(experts == expert).sum() for expert in range(first, end)])
    if kind < 2:
        return counts if kind == 1 else counts.cumsum(0)
    pairs = torch.stack([torch.arange(first, end), counts], 1)[counts > 0]
    return torch.cat([pairs, pairs.new_zeros(EXPERTS - len(pairs), 2)])


def quantize(values):
    return values.nan_to_num(0).round().clamp(-128, 127).char()


@given(
    seeds,
    token_counts,
    topks,
    widths,
    floats,
    st.sampled_from([[], [0, 5], [3, 4], [7, EXPERTS]]),
    st.sampled_from([-1, 0, 7]),
    st.booleans(),
    st.sampled_from([None, 0, 1, 2]),
)
def test_init_routing_v2(seed, tokens, topk, width, dtype, span, active, padded, count_kind):
    torch.manual_seed(seed)
    x = torch.randn(tokens, width).to(dtype)
    experts = with_drops(torch.randint(EXPERTS, (tokens, topk)).int())
    first, end = span or (0, EXPERTS)
    capacity = min(tokens, 3) if padded else None
    dst = route(experts, first, end, capacity)
    rows = EXPERTS * capacity if padded else len(dst[: active if active > 0 else None])
    shape = (EXPERTS, capacity, width) if padded else (rows, width)
    counts = (
        torch.empty(0).long()
        if count_kind is None
        else expert_counts(experts, first, end, count_kind)
    )
    options = {
        "active_num": active,
        "expert_capacity": capacity or -1,
        "expert_num": EXPERTS,
        "drop_pad_mode": int(padded),
        "expert_tokens_num_type": count_kind or 0,
        "expert_tokens_num_flag": count_kind is not None,
        "active_expert_range": span,
    }

    def expect(slot_rows, slot_scales, **more):
        expanded = reference.spread(slot_rows, dst, 1, rows).view(shape)
        scales = (
            torch.empty(0) if slot_scales is None else reference.spread(slot_scales, dst, 1, rows)
        )
        check(
            torch_npu.npu_moe_init_routing_v2,
            (x, experts),
            (expanded, dst, counts, scales),
            options | more,
        )

    copies, scale = x.repeat_interleave(topk, 0), torch.rand(tokens)
    expect(copies, None)
    expect(copies, scale.repeat_interleave(topk), scale=scale)
    factor, offset = torch.tensor([90.0]), torch.tensor([3.5])
    expect(
        quantize(copies.float() * factor + offset), None, quant_mode=0, scale=factor, offset=offset
    )
    for smooth in (None, torch.randn(1, width), torch.randn(end - first, width)):
        values = copies.float()
        if smooth is not None:
            values = values * smooth[(experts.flatten().long() - first) % len(smooth)]
        step = values.abs().amax(1) / torch.tensor([127.0])
        expect(quantize(values / step[:, None]), step, quant_mode=1, scale=smooth)


def test_init_routing_v2_lists_the_slot_of_each_row():
    x, experts = torch.arange(3).char()[:, None], torch.tensor([[3, 0], [2, 1], [1, 4]]).int()
    expanded, slots, _, _ = torch_npu.npu_moe_init_routing_v2(
        x.npu(), experts.npu(), active_expert_range=[1, 3], row_idx_type=1
    )
    assert expanded.flatten().tolist() == [1, 2, 1, 0, 0, 0]
    assert slots.tolist() == [3, 4, 2, 0, 5, 1]


def test_a_row_of_zeros_has_the_scale_zero():
    x, experts = torch.zeros(1, 5), torch.zeros(1, 1).int()
    expected = x.char(), experts[0], torch.empty(0).long(), torch.zeros(1)
    check(torch_npu.npu_moe_init_routing_v2, (x, experts), expected, {"quant_mode": 1})


@given(
    seeds,
    token_counts,
    topks,
    widths,
    floats,
    st.integers(0, 3),
    st.integers(0, 2),
    st.booleans(),
    st.booleans(),
)
def test_finalize_routing(seed, tokens, topk, width, dtype, mode, skips, biased, scaled):
    torch.manual_seed(seed)
    slots = tokens * topk
    rows = torch.randn((EXPERTS, tokens, width) if mode % 2 else (slots, width)).to(dtype)
    dst = with_drops(torch.randperm(rows[..., 0].numel())[:slots].int())
    residuals = [torch.randn(tokens, width).to(dtype) if i < skips else None for i in range(2)]
    bias = torch.randn(EXPERTS, width).to(dtype) if biased else None
    scales = torch.randn(tokens, topk).to(dtype) if scaled else None
    experts = with_drops(torch.randint(EXPERTS, (tokens, topk)).int())

    terms = reference.gather(rows.view(-1, width).float(), dst)
    if biased:
        live = reference.gather(torch.ones(rows[..., 0].numel(), 1), dst)
        terms = terms + live * reference.gather(bias.float(), experts.flatten())
    if scaled:
        terms = terms * scales.float().view(-1, 1)
    initial = sum(residual.float() for residual in residuals[:skips])
    expected = reference.ordered_sum(terms.view(tokens, topk, width), dtype, initial)

    dst = dst.view(tokens, topk).T.flatten() if mode < 2 else dst
    args = rows, *residuals, bias, scales, dst, experts, mode, 1 if scaled else topk
    check(torch_npu.npu_moe_finalize_routing, args, expected)


@given(st.lists(st.integers(-1, 24), max_size=60), st.integers(1, 24))
def test_compute_expert_tokens(ids, experts):
    ids = [min(one, experts) for one in ids]
    expected = torch.tensor([sum(one <= expert for one in ids) for expert in range(experts)]).int()
    check(
        torch_npu.npu_moe_compute_expert_tokens,
        (torch.tensor(sorted(ids)).int(), experts),
        expected,
    )


@given(
    seeds,
    st.integers(1, 9),
    st.integers(1, 20),
    st.sampled_from([1, 3, 40]),
    widths,
    st.sampled_from([torch.float16, torch.bfloat16, torch.int8]),
    st.sampled_from([torch.int32, torch.int64]),
)
def test_re_routing(seed, ranks, experts, most, width, dtype, count_dtype):
    torch.manual_seed(seed)
    counts = torch.randint(most, (ranks, experts), dtype=count_dtype)
    total = counts.sum().item()
    blocks = torch.arange(total).int().split(counts.flatten().tolist())
    sources = torch.cat([block for expert in range(experts) for block in blocks[expert::experts]])
    x, scales = (torch.randn(total, width) * 30).to(dtype), torch.rand(total)
    expected = x[sources], scales[sources], sources, counts.sum(0).to(count_dtype)
    check(torch_npu.npu_moe_re_routing, (x, counts), expected, {"per_token_scales": scales})


@pytest.mark.parametrize("counts", [[[1, -5], [1, 1]], [[2**62, 2**62], [2**62, 1]], [[4, 3]]])
def test_re_routing_by_counts_that_do_not_add_up(counts):
    with pytest.raises(RuntimeError, match=r"npu_moe_re_routing.*expert_token_num_per_rank"):
        torch_npu.npu_moe_re_routing(torch.ones(6, 1).char().npu(), torch.tensor(counts).npu())
        torch.npu.synchronize()


def test_finished_tokens_are_routed_nowhere():
    logits, finished = torch.eye(4).npu(), torch.tensor([False, True, False, True]).npu()
    experts = torch_npu.npu_moe_gating_top_k_softmax(logits, finished, 1)[1]
    options = {"expert_num": 4, "expert_tokens_num_flag": True, "expert_tokens_num_type": 1}
    _, rows, counts, _ = torch_npu.npu_moe_init_routing_v2(logits, experts, **options)
    assert (rows.tolist(), counts.tolist()) == ([0, -1, 1, -1], [1, 0, 1, 0])
