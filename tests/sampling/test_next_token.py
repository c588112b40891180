"""Drawing a token, and preparing the step after it."""

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import torch_npu
from operators.quantized import on_npu, to_npu


def candidates(row, k, p, least, are_logits):
    """The words that are left, with their probabilities, in the order that the noise goes by."""
    uses_k = 1 <= k <= len(row)
    words = row.argsort(descending=True)[: k if uses_k else None]
    weights = row[words].double().softmax(0) if are_logits else row[words].double()
    left, mass = [], 0
    for word, weight in zip(words.tolist(), weights.tolist(), strict=True):
        if not left or ((p >= 1 or mass < p) and least < 1 and weight >= least * left[0][1]):
            left.append((word, weight))
        mass += weight
    return left if uses_k or p < 1 else sorted(left)


@hypothesis.settings(max_examples=30)
@hypothesis.given(
    filters=st.lists(
        st.tuples(
            st.sampled_from([-1, 0, 1, 5, 12, 13]),
            st.sampled_from([0, 0.3, 0.9, 1]),
            st.sampled_from([0, 0.2, 1]),
        ),
        min_size=1,
        max_size=4,
    ),
    are_logits=st.booleans(),
    mode=st.sampled_from(["qSample", "None"]),
)
def test_filters_and_noise(filters, are_logits, mode):
    values, noise = torch.randn(len(filters), 12), torch.rand(len(filters), 12)
    values = values if are_logits else values.softmax(1)
    k, p, least = torch.tensor(filters).float().T
    options = {"is_need_logits": True, "input_is_logits": are_logits, "post_sample": mode}
    op = torch_npu.npu_top_k_top_p_sample
    choices, kept = on_npu(op, values, k.int(), p, noise, min_ps=least, **options)
    expected = torch.full_like(values, -torch.inf if are_logits else 0)
    for i, each in enumerate(filters):
        words, weights = zip(*candidates(values[i], *each, are_logits), strict=True)
        expected[i, words] = values[i, words]
        scores = torch.tensor(weights) / (noise[i, : len(words)] if mode == "qSample" else 1)
        assert choices[i] == words[scores.argmax()]
    assert torch.equal(kept, expected)


def test_draws_follow_the_probabilities_and_the_generator():
    logits = torch.tensor([0.2, 0.1, 0.6, 0.05]).log().expand(4000, 4)
    given = logits, torch.full((4000,), 2).int(), torch.ones(4000)

    def draw():
        generator = torch.Generator("npu").manual_seed(3)
        options = {"post_sample": "multiNomial", "generator": generator}
        return on_npu(torch_npu.npu_top_k_top_p_sample, *given, **options)[0]

    assert torch.equal(draw(), draw())
    assert (draw().bincount(minlength=4) / 4000).tolist() == pytest.approx(
        [0.25, 0, 0.75, 0], abs=0.03
    )


def test_exponential_noise():
    noise, generator = torch.empty(20000).npu(), torch.Generator("npu")
    assert torch_npu.npu_sim_exponential_(noise, 4, generator=generator.manual_seed(1)) is noise
    assert [noise.mean().item(), noise.std().item()] == pytest.approx([0.25, 0.25], rel=0.05)
    assert torch.equal(noise, noise.clone().exponential_(4, generator=generator.manual_seed(1)))
    assert not torch_npu.npu_sim_exponential_(noise, torch.inf).any()
    with pytest.raises(RuntimeError, match=r"expects lambd > 0\.0"):
        torch_npu.npu_sim_exponential_(noise, 0)


def advanced(tokens, sampled, positions, lengths, slots, table, *sizes, **drafts):
    given = to_npu([torch.tensor(x) for x in (tokens, sampled, positions, lengths, slots, table)])
    drafts = {name: torch.tensor(values).npu() for name, values in drafts.items()}
    torch_npu.npu_advance_step_flashattn(*given, *sizes, **drafts)
    return [given[i].tolist() for i in (0, 2, 3, 4)]


def test_a_step():
    table = [[5, 6], [7, 8], [9, 9]]
    result = advanced([1, 2, 3], [[11], [12]], [2, 3, 9], [3, 4, 9], [7, 7, 7], table, 3, 2, 4)
    assert result == [[11, 12, 0], [3, 4, 0], [4, 5, 9], [5 * 4 + 3, (6 + 2) * 4, -1]]


def test_a_speculative_step():
    given = [0] * 4, [[11, -1], [12, 13]], [0, 1, 1, 2], [0] * 4, [0] * 4, [[5, 6], [7, 8]]
    result = advanced(*given, 2, 2, 4, spec_token=[[21], [22]], accepted_num=[0, 1])
    assert result == [[11, 21, 13, 22], [1, 2, 3, 4], [2, 3, 4, 5], [21, 22, 31, 32]]
