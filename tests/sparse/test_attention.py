import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from attention.reference import arranged, assert_close, randn, reference
from sparse.reference import LAYOUTS, Batch, attend, lengths

pytestmark = pytest.mark.filterwarnings("ignore:.*sparse-attention-form")

HALF = torch.float16
SCALE = 0.2


def sparse(batch, query, key, value, indices, **options):
    """The last 8 channels of `query` and `key` are the rope parts."""
    (q, q_rope), (k, k_rope) = query.split(16, -1), key.split(16, -1)
    options = batch.options("kv") | {"query_rope": q_rope, "key_rope": k_rope} | options
    return torch_npu.npu_sparse_flash_attention(
        q, k, k if value is None else value, batch.queries(indices).npu(), SCALE, **options
    )


@given(
    lengths,
    st.sampled_from(LAYOUTS),
    st.sampled_from([0, 3]),
    st.sampled_from([1, 4]),
    st.booleans(),
)
def test_it_attends_to_the_selected_keys(pairs, layouts, mode, run, with_sinks):
    batch = Batch(pairs, layouts, mode)
    query, key, sinks = batch.per_query(2, 24), batch.per_key(1, 24), torch.randn(2)
    indices, seen = batch.choose(6, run)
    options = {"sparse_block_size": run, "sinks": sinks.npu() if with_sinks else None}
    inputs = batch.queries(query).npu(), batch.cache(key), None, indices
    out, maxima, sums = sparse(batch, *inputs, return_softmax_lse=True, **options)
    expected, logs = attend(query, key, key[..., :16], SCALE, seen, sinks if with_sinks else None)
    assert_close(out, batch.queries(expected), HALF)
    found = (maxima + sums.log()).squeeze(-3)
    assert_close(found.clamp_min(-1e9), batch.queries(logs).clamp_min(-1e9), torch.float32)


@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16])
@pytest.mark.parametrize(("layouts", "run"), [(LAYOUTS[0], 1), (LAYOUTS[1], 2)])
def test_gradients(layouts, run, dtype):
    batch = Batch([(4, 30), (2, 3), (3, 9)], layouts)
    tensors = [
        batch.per_query(2, 24, dtype=dtype),
        *(batch.per_key(1, n, dtype=dtype) for n in (24, 16)),
    ]
    (indices, seen), grad = batch.choose(10, run), batch.per_query(2, 16, dtype=dtype)
    exact = [x.double().requires_grad_() for x in tensors]
    expected = torch.autograd.grad(attend(*exact, SCALE, seen)[0], exact, grad)

    inputs = [batch.queries(tensors[0]).npu(), *map(batch.cache, tensors[1:])]
    inputs = [x.requires_grad_() for x in inputs]
    out = sparse(batch, *inputs, indices, sparse_block_size=run, return_softmax_lse=True)[0]
    grads = torch.autograd.grad(out, inputs, batch.queries(grad).npu())
    assert_close(grads[0], batch.queries(expected[0]), dtype)
    for ours, right in zip(grads[1:], expected[1:], strict=True):
        assert_close(ours, batch.cache(right.float()).cpu(), dtype)
    with pytest.raises(RuntimeError, match=r"no gradient .* without return_softmax_lse"):
        sparse(batch, *inputs, indices.clamp_max(0))[0].sum().backward()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("indices", [3, 32], "below 32.*got 32"),
        ("indices", [-2, 0], "got -2"),
        ("indices", [-1, 5], "only -1 after.*got 5"),
        ("block_table", [[2, 0]], "cache's 2 blocks, got 2"),
        ("actual_seq_lengths_kv", [33], "below 33, got 33"),
        ("actual_seq_lengths_query", [5], "within the 4 tokens, got 5"),
    ],
)
def test_what_is_out_of_range_raises(name, value, message):
    batch = Batch([(4, 32)], LAYOUTS[3])
    inputs = batch.queries(batch.per_query(2, 24)).npu(), batch.cache(batch.per_key(1, 24)), None
    options = {name: torch.tensor(value).int().npu()}
    indices = options.pop("indices", torch.tensor([0, 1]).int()).cpu().expand(1, 4, 1, 2)
    with pytest.raises(RuntimeError, match=message):
        sparse(batch, *inputs, indices, **options)
        torch.npu.synchronize()


def deepseek_layer(query, keys, length):
    """With the real sizes, from a paged cache."""
    index_key, key, rope = (x.view(-1, 128, 1, x.shape[-1]) for x in keys)
    options = {
        "actual_seq_lengths_query": torch.full_like(length, len(query)),
        "block_table": torch.arange(len(key), dtype=torch.int32, device="npu")[None],
        "layout_query": "TND",
    }
    indices, _ = torch_npu.npu_lightning_indexer(
        query[..., :128],
        index_key,
        query[..., 0],
        actual_seq_lengths_key=length,
        layout_key="PA_BSND",
        sparse_count=16,
        **options,
    )
    options |= {"query_rope": query[..., :64], "key_rope": rope, "layout_kv": "PA_BSND"}
    return torch_npu.npu_sparse_flash_attention(
        query, key, key, indices, 0.05, actual_seq_lengths_kv=length, attention_mode=2, **options
    )[0]


def test_a_graph_follows_the_lengths_on_the_device():
    query, keys = randn(2, 2, 512).npu(), [randn(256, size).npu() for size in (128, 512, 64)]
    length, graph = torch.tensor([5]).int().npu(), torch.npu.NPUGraph()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        deepseek_layer(query, keys, length)
    with torch.npu.graph(graph):
        out = deepseek_layer(query, keys, length)
    length.fill_(200)
    graph.replay()
    assert torch.equal(out, deepseek_layer(query, keys, length))


@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize("value_is", ["the key", "packed", "codes"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_cache_of_packed_rows(dtype, value_is, layouts):
    batch = Batch([(4, 30), (2, 3), (3, 9)], layouts)
    query, (indices, seen) = batch.per_query(2, 22), batch.choose(6)

    def packed():
        codes, rope = (batch.per_key(1, 16) * 30).clamp(-127, 127).to(dtype), batch.per_key(1, 6)
        scales = batch.per_key(1, 2, dtype=torch.float32) / 30
        rows = torch.cat([x.view(torch.uint8) for x in (codes, rope, scales)], 3).view(dtype)
        return rows, codes, scales.repeat_interleave(8, 3), rope

    rows, codes, scales, rope = packed()
    key = cache = batch.cache(rows)
    keys = torch.cat([codes.double() * scales, rope], 3)
    if value_is != "the key":
        rows, codes, own, _ = packed()
        cache, scales = (
            (batch.cache(rows), own) if value_is == "packed" else (batch.cache(codes), scales)
        )
    out = torch_npu.npu_kv_quant_sparse_flash_attention(
        *(batch.queries(query).npu(), key, cache, batch.queries(indices).npu(), SCALE, 2, 2),
        **batch.options("kv") | {"tile_size": 8, "rope_head_dim": 6},
    )
    expected = attend(query, keys, codes.double() * scales, SCALE, seen)[0]
    assert_close(out, batch.queries(expected), HALF)


def test_memory_does_not_grow_with_queries_times_keys():
    tokens, keys = 16384, 1 << 20
    query, key = randn(1, tokens, 1, 8).npu(), randn(1, keys, 1, 8).npu()
    indices = torch.randint(keys, (1, tokens, 1, 4), dtype=torch.int32).npu()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    out = torch_npu.npu_sparse_flash_attention(query, key, key, indices, SCALE, sparse_mode=0)[0]
    assert torch.npu.max_memory_allocated() - before < 64 << 20
    rows = key.cpu()[0, indices.cpu()[0, -1, 0]].transpose(0, 1)
    assert_close(out[0, -1:], reference(query.cpu()[0, -1:], rows, rows, SCALE)[0], HALF)


@pytest.mark.parametrize("layout", ["BNSD", "TND"])
@pytest.mark.parametrize(("rows", "keys"), [([9, 4], [14, 5]), ([3, 0], [0, 6]), ([600], [2100])])
def test_blocks_and_their_gradients(rows, keys, layout):
    items, height, width = len(rows), 2 + rows[0] // 9, 4 + keys[0] // 20
    tensors = [randn(items, heads, max(n), 16) for heads, n in [(4, rows), (2, keys), (2, keys)]]
    mask = torch.rand(items, 4, -(-max(rows) // height), -(-max(keys) // width)) < 0.5
    live, stored = (torch.arange(max(n)) < torch.tensor(n)[:, None] for n in (rows, keys))
    seen = mask.repeat_interleave(height, 2).repeat_interleave(width, 3)[
        ..., : max(rows), : max(keys)
    ]
    exact, grad = [x.double().requires_grad_() for x in tensors], randn(*tensors[0].shape)
    expected = reference(*exact, SCALE, ~(seen & live[:, None, :, None] & stored[:, None, None]))[0]

    def laid_out(heads, used):
        return heads.transpose(1, 2)[used] if layout == "TND" else arranged(heads, layout)

    uses = live, stored, stored
    inputs = [
        laid_out(x, used).npu().requires_grad_() for x, used in zip(tensors, uses, strict=True)
    ]
    out, _ = torch_npu.npu_block_sparse_attention(
        *inputs,
        mask.char().npu(),
        [height, width],
        q_input_layout=layout,
        kv_input_layout=layout,
        num_key_value_heads=2,
        scale_value=SCALE,
        actual_seq_lengths=rows,
        actual_seq_lengths_kv=keys,
        softmax_lse_flag=1,
    )
    assert_close(out, laid_out(expected, live), HALF)
    grads = torch.autograd.grad(out, inputs, laid_out(grad, live).npu())
    for ours, right, used in zip(
        grads, torch.autograd.grad(expected, exact, grad), uses, strict=True
    ):
        assert_close(ours, laid_out(right, used), HALF)


def test_a_replay_follows_the_mask_and_reads_no_hidden_block():
    query, key = randn(1, 1, 4, 16), randn(1, 1, 8, 16)
    inputs = query.npu(), *[key.npu()] * 2, torch.ones(1, 1, 1, 2, dtype=torch.int8).npu()
    options = {"q_input_layout": "BNSD", "kv_input_layout": "BNSD", "scale_value": SCALE}
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        out, _ = torch_npu.npu_block_sparse_attention(*inputs, [4, 4], **options)
    inputs[1][:, :, :4], inputs[3][..., 0] = torch.nan, 0
    graph.replay()
    assert_close(out, reference(query, key[:, :, 4:], key[:, :, 4:], SCALE)[0], HALF)
