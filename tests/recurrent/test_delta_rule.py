import pytest
import torch
from torch.nn.functional import normalize

import torch_npu
from operators.quantized import assert_close, on_npu, randn, to_npu

BF16 = torch.bfloat16
HEADS, KEY_HEADS, KEY_WIDTH, VALUE_WIDTH = 4, 2, 24, 10


def inputs(tokens):
    query, key = normalize(randn(2, tokens, KEY_HEADS, KEY_WIDTH), dim=-1).to(BF16)
    return {
        "query": query,
        "key": key,
        "value": randn(tokens, HEADS, VALUE_WIDTH, dtype=BF16),
        "beta": torch.rand(tokens, HEADS).to(BF16),
        "g": -torch.rand(tokens, HEADS) / 4,
    }


def step(state, given, token, scale):
    """The paper's S (alpha (I - beta k k^T)) + beta v k^T, with matrices. Returns S and S q."""
    at = {name: values[token].double() for name, values in given.items()}
    q, k = (
        at[name].repeat_interleave(HEADS // KEY_HEADS, 0)[..., None] for name in ("query", "key")
    )
    beta = at.get("beta", torch.ones(HEADS))[:, None, None]
    decay = at.get("g", torch.zeros(HEADS))[:, None] + at.get("gk", torch.zeros(HEADS, KEY_WIDTH))
    kept = decay.double().exp().diag_embed() @ (torch.eye(KEY_WIDTH) - beta * k @ k.mT)
    state = state @ kept + beta * at["value"][..., None] @ k.mT
    return state, (state @ q)[..., 0] * scale


@pytest.mark.parametrize("lengths", [[1], [70, 3, 0, 129], [64, 0, 3, 450]])
@pytest.mark.parametrize("decays", [False, True])
def test_prefill(lengths, decays):
    given = inputs(sum(lengths))
    given["g"][-9:-8] = -torch.inf
    if not decays:
        del given["g"]
    initial = randn(len(lengths), HEADS, VALUE_WIDTH, KEY_WIDTH, dtype=BF16)
    states, rows = initial.double(), []
    for item, length in enumerate(lengths):
        for _ in range(length):
            states[item], row = step(states[item], given, len(rows), 0.3)
            rows.append(row)
    out, final = on_npu(
        torch_npu.npu_chunk_gated_delta_rule,
        **given,
        initial_state=initial,
        actual_seq_lengths=torch.tensor(lengths).int(),
        scale=0.3,
    )
    assert_close(out, torch.stack(rows), BF16)
    assert_close(final, states, BF16)


@pytest.mark.parametrize("accepted", [None, [1, 3, 2]])
@pytest.mark.parametrize("options", [(), ("beta", "g"), ("beta", "g", "gk")])
def test_decoding_writes_a_state_for_each_token(accepted, options):
    lengths, slots = [1, 8, 2], torch.randperm(14)[:11].int()
    given = inputs(11) | {"gk": -torch.rand(11, HEADS, KEY_WIDTH) / 4}
    given = {name: given[name] for name in ("query", "key", "value", *options)}
    pool = randn(14, 2, HEADS, VALUE_WIDTH, KEY_WIDTH, dtype=BF16)
    expected, rows = pool.double(), []
    for length, count in zip(lengths, accepted or [1] * 3, strict=True):
        state = pool[slots[len(rows) + count - 1], 1].double()
        for _ in range(length):
            state, row = step(state, given, len(rows), 0.5)
            expected[slots[len(rows)], 1] = state
            rows.append(row)
    pool = pool.npu()
    out = torch_npu.npu_recurrent_gated_delta_rule(
        **to_npu(given),
        state=pool[:, 1],
        scale=0.5,
        actual_seq_lengths=torch.tensor(lengths).int().npu(),
        ssm_state_indices=slots.npu(),
        num_accepted_tokens=accepted and torch.tensor(accepted).int().npu(),
    )
    assert_close(out.cpu(), torch.stack(rows), BF16)
    assert_close(pool.cpu(), expected, BF16)


def test_a_bad_index_changes_no_state():
    state = torch.ones(2, HEADS, VALUE_WIDTH, KEY_WIDTH, dtype=BF16).npu()
    one = torch.ones(1).int().npu()
    with pytest.raises(RuntimeError, match=r"ssm_state_indices .* got 2"):
        torch_npu.npu_recurrent_gated_delta_rule(
            **to_npu(inputs(1)),
            state=state,
            scale=1.0,
            actual_seq_lengths=one,
            ssm_state_indices=one + 1,
        )
        torch.npu.synchronize()
    assert (state.cpu() == 1).all()
