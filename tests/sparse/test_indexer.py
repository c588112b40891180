import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_npu
from attention.reference import assert_close
from sparse.reference import KEYS, LAYOUTS, Batch, attention_weights, index_scores, lengths

pytestmark = pytest.mark.filterwarnings("ignore:.*sparse-attention-form")

HALF = torch.float16


def best(batch, scores, count):
    """Their scores and positions. A tie goes to the earlier key."""
    padded = torch.nn.functional.pad(
        scores.masked_fill(~batch.visible, -math.inf), (0, count), value=-math.inf
    )
    values, indices = (x[..., :count] for x in padded.sort(descending=True, stable=True))
    indices = indices.masked_fill(values == -math.inf, -1).int()
    return batch.queries(values[:, :, None]), batch.queries(indices[:, :, None])


def whole_numbers(batch, heads, dtype):
    """Their scores are exact in float32, so the order is certain, and ties are many."""
    tensors = batch.per_query(heads, 8), batch.per_key(1, 8)
    return [*(x.round().to(dtype) for x in tensors), batch.per_query(heads).round()]


@given(
    lengths,
    st.sampled_from(LAYOUTS),
    st.sampled_from([0, 3]),
    st.sampled_from([1, 16, 20]),
    st.sampled_from([1, 7, KEYS + 3]),
)
def test_it_picks_the_best_visible_keys_in_order(pairs, layouts, mode, heads, count):
    batch = Batch(pairs, layouts, mode)
    query, key, weights = whole_numbers(batch, heads, HALF)
    inputs = batch.queries(query).npu(), batch.cache(key), batch.queries(weights).npu()
    indices, values = torch_npu.npu_lightning_indexer(
        *inputs, sparse_count=count, return_value=True, **batch.options("key")
    )
    expected = best(batch, index_scores(query, key, weights), count)
    assert torch.equal(indices.cpu(), expected[1])
    assert_close(values, expected[0], HALF)


@settings(max_examples=15)
@given(lengths, st.sampled_from(LAYOUTS), st.sampled_from([torch.int8, torch.float8_e4m3fn]))
def test_8_bit_queries_and_keys(pairs, layouts, dtype):
    batch = Batch(pairs, layouts)
    query, key, weights = whole_numbers(batch, 4, dtype)
    query_scale, key_scale = 2 ** batch.per_query(4).round(), 2 ** batch.per_key(1).round()
    exact = query.double() * query_scale[..., None], key.double() * key_scale[..., None]
    indices = torch_npu.npu_quant_lightning_indexer(
        batch.queries(query).npu(),
        batch.cache(key),
        batch.queries(weights).npu(),
        batch.queries(query_scale).npu(),
        batch.cache(key_scale),
        0,
        0,
        sparse_count=6,
        **batch.options("key"),
    )
    assert torch.equal(indices.cpu(), best(batch, index_scores(*exact, weights), 6)[1])


def assert_grads(batch, grads, expected):
    assert_close(grads[0], batch.queries(expected[0]), HALF)
    assert_close(grads[1], batch.cache(expected[1].float()).cpu(), HALF)
    assert_close(grads[2], batch.queries(expected[2]), HALF)


@pytest.mark.parametrize("layouts", LAYOUTS[:2])
def test_the_gradient_of_the_scores(layouts):
    batch = Batch([(4, 30), (2, 3), (3, 9)], layouts)
    tensors = batch.per_query(3, 16), batch.per_key(1, 16), batch.per_query(3)
    exact = [x.double().requires_grad_() for x in tensors]
    inputs = [
        batch.queries(tensors[0]).npu(),
        batch.cache(tensors[1]),
        batch.queries(tensors[2]).npu(),
    ]
    indices, values = torch_npu.npu_lightning_indexer(
        *(x.requires_grad_() for x in inputs),
        sparse_count=5,
        return_value=True,
        **batch.options("key"),
    )
    grad = torch.randn(values.shape).half()
    grads = torch.autograd.grad(values, inputs, grad.npu())
    assert_grads(
        batch, grads, torch.autograd.grad(best(batch, index_scores(*exact), 5)[0], exact, grad)
    )
    direct = torch_npu.npu_lightning_indexer_grad(
        *inputs[:2], grad.npu(), indices, inputs[2], *batch.lengths(), layouts[0]
    )
    assert_close(direct[0], grads[0].cpu(), HALF)


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_the_kl_loss_and_its_gradients(layout):
    batch = Batch([(4, 20), (3, 3)] if layout == "TND" else [(4, KEYS)] * 2, (layout, layout))
    query, key = batch.per_query(4, 24), batch.per_key(1, 24)
    index = batch.per_query(3, 16), batch.per_key(1, 16), batch.per_query(3) / 4
    indices, seen = batch.choose(12)

    exact = [x.double().requires_grad_() for x in index]
    target = attention_weights(query, key, 0.2, seen)[0].mean(2)
    logs = index_scores(*exact).masked_fill(~seen, -1e300).log_softmax(2)
    expected = (torch.xlogy(target, target) - target * logs).sum()

    q, q_rope = batch.queries(query).npu().split(16, -1)
    k, k_rope = batch.cache(key).split(16, -1)
    ropes, indices = {"query_rope": q_rope, "key_rope": k_rope}, batch.queries(indices).npu()
    _, *statistics = torch_npu.npu_sparse_flash_attention(
        q, k, k, indices, 0.2, return_softmax_lse=True, **ropes, **batch.options("kv")
    )
    if layout == "TND":
        ropes["actual_seq_qlen"], ropes["actual_seq_klen"] = batch.ends()
    inputs = batch.queries(index[0]).npu(), batch.cache(index[1]), batch.queries(index[2]).npu()
    *grads, loss = torch_npu.npu_sparse_lightning_indexer_grad_kl_loss(
        q, k, *inputs, indices, *statistics, 0.2, layout=layout, **ropes
    )
    assert_close(loss, expected[None], torch.float32)
    assert_grads(batch, grads, torch.autograd.grad(expected, exact))
