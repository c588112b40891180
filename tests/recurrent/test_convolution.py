"""Causal convolutions: a sequence that is served in pieces gets the values of the whole."""

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from torch.nn.functional import conv1d, pad

import torch_npu
from operators.quantized import assert_close, check_gradients, on_npu, randn, to_npu

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule .*-form")

F16 = torch.float16


def convolved(x, weight):
    """Of [..., S, H]."""
    padded = pad(x.double().mT, (len(weight) - 1, 0))
    return conv1d(padded, weight.double().T[:, None], groups=weight.shape[1]).mT


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(("length", "masked"), [(7, True), (1, False)])
def test_the_masked_convolution_and_its_gradients(length, masked):
    mask = torch.rand(2, length) > (0.3 if masked else -1)
    check_gradients(
        lambda x, w: torch_npu.npu_masked_causal_conv1d(x, w, mask=mask.npu() if masked else None),
        lambda x, w: (convolved(x.transpose(0, 1), w) * mask[..., None]).transpose(0, 1),
        [randn(length, 2, 5, dtype=F16), randn(3, 5, dtype=F16)],
    )


@hypothesis.settings(max_examples=15)
@hypothesis.given(
    steps=st.lists(st.tuples(st.integers(0, 4), st.integers(1, 4)), min_size=1, max_size=4),
    kept=st.integers(2, 4),
    mode=st.sampled_from(["default", "pangu"]),
    residual=st.integers(0, 1),
)
def test_sequences_in_pieces(steps, kept, mode, residual):
    whole, weight, done = randn(2, 16, 6, dtype=F16), randn(3, 6, dtype=F16), [0, 0]
    states, expected = randn(4, kept, 6, dtype=F16).npu(), convolved(whole, weight)
    untouched = states[1:3].clone()
    if mode == "pangu":
        expected[:, :2] = 0
    expected += residual * whole
    for first, second in steps:
        spans = [(i, slice(done[i], done[i] + n)) for i, n in enumerate((first, second))]
        result = on_npu(
            torch_npu.npu_fused_causal_conv1d,
            *(torch.cat([whole[spans[0]], whole[0, :2], whole[spans[1]]]), weight, states),
            query_start_loc=ints([0, first, first + 2, first + 2 + second]),
            cache_indices=ints([3, -1, 0]),
            num_computed_tokens=ints([done[0], 7, done[1]]),
            residual_connection=residual,
            conv_mode=mode,
        )
        right = torch.cat([expected[spans[0]], torch.zeros(2, 6), expected[spans[1]]])
        assert_close(result, right, F16)
        done = [done[0] + first, done[1] + second]
    assert torch.equal(states[1:3], untouched)


def test_rejected_tokens_are_forgotten():
    weight, states = randn(3, 6, dtype=F16), torch.zeros(3, 4, 6, dtype=F16).npu()
    pasts, accepted = [torch.zeros(0, 6)] * 3, [1, 1, 1]
    for later in ([1, 2, 3], [3, 1, 2], [1, 1, 1]):
        x = randn(3, 3, 6, dtype=F16)
        ours, counts = to_npu([x, ints(accepted)])
        torch_npu.npu_fused_causal_conv1d_v2(ours, weight.npu(), states, num_accepted_tokens=counts)
        for i, past in enumerate(pasts):
            assert_close(ours[i].cpu(), convolved(torch.cat([past, x[i]]), weight)[-3:], F16)
            pasts[i] = torch.cat([past, x[i, : later[i]]])
        accepted = later


@pytest.mark.parametrize("split", [0, 3, 4])
def test_each_block_of_a_prefix_keeps_its_last_tokens(split):
    whole, weight = randn(14, 6, dtype=F16), randn(3, 6, dtype=F16)
    lines, states = ints([[4, 1, 0, 3]]), torch.zeros(5, 6, 2, dtype=F16).npu().mT
    for begin, end in [(0, split), (split, 14)][not split :]:
        options = {
            "cache_indices": lines,
            "num_computed_tokens": ints([begin]),
            "block_idx_first_scheduled_token": ints([begin // 4]),
            "block_idx_last_scheduled_token": ints([(end - 1) // 4]),
            "initial_state_idx": ints([max(begin - 1, 0) // 4]),
        }
        op = torch_npu.npu_fused_causal_conv1d
        result = on_npu(op, whole[None, begin:end], weight, states, block_size=4, **options)
        assert_close(result[0], convolved(whole, weight)[begin:end], F16)
    for line, end in zip(lines[0], (4, 8, 12, 14), strict=True):
        assert torch.equal(states[line].cpu(), whole[end - 2 : end])


def test_a_replay_follows_the_lengths():
    x, weight = randn(5, 6, dtype=F16), randn(3, 6, dtype=F16)
    given, starts = to_npu([[x, weight, torch.zeros(2, 2, 6, dtype=F16)], ints([0, 2, 5])])
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = torch_npu.npu_fused_causal_conv1d(*given, query_start_loc=starts)
    starts.copy_(ints([0, 4, 5]))
    graph.replay()
    assert_close(result.cpu(), torch.cat([convolved(one, weight) for one in x.split(4)]), F16)
