import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from moe import reference
from moe.harness import check, check_gradients, floats, seeds

SCORES = [lambda x: x.softmax(-1), torch.sigmoid, lambda x: torch.nn.functional.softplus(x).sqrt()]


def logits(*shape):
    """Exact in each dtype, and equal or far apart, so that rounding cannot change a choice."""
    return torch.randint(-24, 24, shape) / 8


@given(
    seeds,
    st.sampled_from([(0,), (1,), (37,), (2, 3)]),
    st.sampled_from([1, 8, 33, 256, 2100]),
    st.integers(0, 40),
    floats,
    st.booleans(),
)
def test_softmax(seed, leading, experts, k, dtype, some_finished):
    torch.manual_seed(seed)
    x, k = logits(*leading, experts), min(k, experts)
    finished = torch.rand(leading) < 0.5 if some_finished else None
    chosen = reference.top_k(x, k)
    weights = x.softmax(-1).gather(-1, chosen).to(dtype)
    renormed = x.gather(-1, chosen).softmax(-1).to(dtype)
    ids = (chosen.masked_fill(finished[..., None], experts) if some_finished else chosen).int()
    numbers = torch.arange(ids.numel()).view(k, *leading).movedim(0, -1).int()

    check(
        torch_npu.npu_moe_gating_top_k_softmax,
        (x.to(dtype), finished, k),
        (weights, ids, numbers),
        inexact=[0],
    )
    for renorm, flag, expected in [
        (0, True, (weights, ids, x.softmax(-1))),
        (0, False, (weights, ids, torch.empty(0))),
        (1, True, (renormed, ids, torch.empty(0))),
    ]:
        options = {"k": k, "finished": finished, "renorm": renorm, "output_softmax": flag}
        check(
            torch_npu.npu_moe_gating_top_k_softmax_v2,
            (x.to(dtype),),
            expected,
            options,
            inexact=[0, 2],
        )


def test_infinite_and_nan_logits_still_give_distinct_experts():
    x = torch.tensor([[-torch.inf, 0.0, -0.0, -torch.inf], [1, torch.nan, torch.inf, 2]])
    _, ids, _ = torch_npu.npu_moe_gating_top_k_softmax_v2(x.npu(), k=4, renorm=1)
    assert ids.tolist() == [[1, 2, 0, 3], [1, 2, 3, 0]]


@pytest.mark.parametrize("norm_type", [0, 1, 2])
@pytest.mark.parametrize("renorm", [0, 1])
@pytest.mark.parametrize(
    ("groups", "size", "kept", "mode", "dtype"),
    [
        (1, 20, 1, 0, torch.float32),
        (8, 32, 3, 1, torch.bfloat16),
        (64, 3, 40, 0, torch.float16),
        (5, 2, 3, 1, torch.float32),
    ],
)
def test_grouped(norm_type, renorm, groups, size, kept, mode, dtype):
    x, bias = logits(19, groups * size), (torch.randn(groups * size) / 10).to(dtype)
    biased = (SCORES[norm_type](x) + bias.float()).view(19, groups, size)
    best_groups = reference.top_k(biased.topk(mode + 1).values.sum(-1), kept)
    dropped = torch.ones(19, groups, dtype=torch.bool).scatter(1, best_groups, False)
    chosen = reference.top_k(biased.masked_fill(dropped[..., None], -torch.inf).flatten(1), 6)

    def formula(x):
        picked = SCORES[norm_type](x).gather(1, chosen)
        return (2.5 * (picked / (picked.sum(1, True) + 0.25) if norm_type or renorm else picked),)

    def gate(x):
        return torch_npu.npu_moe_gating_top_k(
            x,
            6,
            bias=bias.npu(),
            k_group=kept,
            group_count=groups,
            group_select_mode=mode,
            renorm=renorm,
            norm_type=norm_type,
            out_flag=True,
            routed_scaling_factor=2.5,
            eps=0.25,
        )

    expected = formula(x)[0].to(dtype), chosen.int(), SCORES[norm_type](x)
    check(gate, (x.to(dtype),), expected, inexact=[0, 2])
    check_gradients(lambda x: gate(x)[:1], formula, x.to(dtype))
