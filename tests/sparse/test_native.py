"""Native sparse attention against loops in float64."""

import itertools

import pytest
import torch

import torch_npu
from operators.quantized import assert_close, check_gradients, on_npu, randn, to_npu

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule .*-(form|heads|size)")

F16, SCALE = torch.float16, 0.5


def ends(lengths):
    return list(itertools.accumulate(lengths))


def paged(sequences, page):
    """A cache with its blocks in a random order, and its table, which has -1 for no block."""
    blocks = [one for rows in sequences for one in rows.split(page)]
    cache = torch.full((len(blocks), page, *blocks[0].shape[1:]), torch.nan, dtype=F16)
    order = torch.randperm(len(blocks), generator=torch.Generator().manual_seed(0))
    for place, rows in zip(order, blocks, strict=True):
        cache[place, : len(rows)] = rows
    rows = order.int().split([-(-len(one) // page) for one in sequences])
    return cache, torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)


def test_compression_and_its_gradients():
    lengths = [9, 3, 0, 4]

    def formula(x, weight):
        windows = [one[i : i + 4] for one in x.split(lengths) for i in range(0, len(one) - 3, 2)]
        return torch.einsum("cwnd,wn->cnd", torch.stack(windows), weight)

    def function(x, weight):
        return torch_npu.npu_nsa_compress(x, weight, 4, 2, actual_seq_len=ends(lengths))

    check_gradients(function, formula, [randn(16, 3, 5, dtype=F16), randn(4, 3, dtype=F16)])


def test_decoding_compresses_the_windows_that_have_just_ended():
    sequences = [randn(length, 2, 5, dtype=F16) for length in (10, 9, 2, 4)]
    (source, table), weight = paged(sequences, 8), randn(4, 2, dtype=F16)
    cache, slots = randn(5, 2, 5, dtype=F16), torch.tensor([3, 0, 1, 4]).int()
    expected = cache.double()
    for i in (0, 3):
        expected[slots[i]] = (sequences[i][-4:].double() * weight[..., None]).sum(0)
    options = {"block_table": table, "actual_seq_len": [10, 9, 2, 4], "cache": cache}
    result = on_npu(torch_npu.npu_nsa_compress_infer, source, weight, slots, 4, 2, 8, **options)
    assert_close(result, expected, F16)


def attention(query, key, value, seen):
    """Returns the output and the scores. `seen` broadcasts to [T, N, keys]."""
    key, value = (one.double().repeat_interleave(2, 1) for one in (key, value))
    scores = (torch.einsum("tnd,knd->tnk", query.double(), key) * SCALE).masked_fill(~seen, -1e300)
    return torch.einsum("tnk,knd->tnd", scores.softmax(2), value), scores


def importance(scores, blocks):
    """Of blocks of 64, from windows of 32 at a stride of 16."""
    weights = scores.softmax(2).unflatten(1, (2, 2)).sum(2)
    sums = weights.new_zeros(len(weights), 2, blocks)
    for block, a, b in itertools.product(range(blocks), range(4), range(2)):
        if (window := 4 * (block + 1) - a - b) < weights.shape[2]:
            sums[..., block] += weights[..., window]
    return sums


def inputs(rows, keys):
    return [randn(*shape, dtype=F16) for shape in [(rows, 4, 16), (keys, 2, 16), (keys, 2, 8)]]


def test_attention_to_compressed_keys_ranks_the_blocks():
    rows, keys, blocks = [5, 3], [22, 17], [6, 5]
    hidden, forced = torch.rand(5, 22) < 0.2, torch.eye(5, 6).bool()
    masks = to_npu({"atten_mask": hidden, "topk_mask": forced})
    lengths = {"actual_seq_qlen": ends(rows), "actual_cmp_seq_kvlen": ends(keys)}
    found, expected = [], []

    def function(*qkv):
        out, indices, *_ = torch_npu.npu_nsa_compress_attention(
            *qkv, SCALE, 4, 32, 16, 64, 3, actual_sel_seq_kvlen=ends(blocks), **masks, **lengths
        )
        found.append(indices.cpu())
        return out

    def formula(query, key, value):
        outs = []
        for q, k, v, count in zip(query.split(rows), key.split(keys), value.split(keys), blocks):  # noqa: B905
            out, scores = attention(q, k, v, ~hidden[: len(q), None, : len(k)])
            ranks = importance(scores.detach(), count).masked_fill(
                forced[: len(q), None, :count], 9
            )
            expected.append(ranks.topk(3).indices.int())
            outs.append(out)
        return torch.cat(outs)

    check_gradients(function, formula, inputs(8, 39), 3)
    assert torch.equal(found[0], torch.cat(expected))


@pytest.mark.parametrize("layout", ["TND", "BSND"])
def test_decoding_always_selects_the_first_block_and_the_last_two(layout):
    lengths, (query, key, value) = [30, 24], inputs(2, 54)
    (keys, table), (values, _) = (paged(one.split(lengths), 16) for one in (key, value))
    out, indices = on_npu(
        torch_npu.npu_nsa_compress_attention_infer,
        query if layout == "TND" else query[:, None],
        *(keys.flatten(2), values.flatten(2), SCALE, 4, 2, 64, 5, 16, 32, 16),
        layout=layout,
        block_table=table,
        actual_cmp_seq_kvlen=lengths,
    )
    for i, (k, v) in enumerate(zip(key.split(lengths), value.split(lengths), strict=True)):
        expected, scores = attention(query[i, None], k, v, torch.tensor(True))
        assert_close(out[i].view(1, 4, 8), expected, F16)
        count = [8, 7][i]
        best = importance(scores, count)[0, :, 1:-2].topk(2).indices + 1
        assert indices[i].view(2, 5).tolist() == [
            [0, count - 2, count - 1, *b] for b in best.tolist()
        ]


def selection(rows, keys, size, count):
    """Indices, some lists of which end early, and what they let each head see."""
    lists, seen = [], torch.zeros(sum(rows), 2, sum(keys), dtype=torch.bool)
    for length, queries, end in zip(keys, rows, ends(keys), strict=True):
        indices = torch.rand(queries, 2, -(-length // size)).argsort(2)[..., :count]
        indices[1::2, 0, -1] = -1
        chosen = (torch.arange(length) // size == indices[..., None]).any(2)
        seen[sum(map(len, lists)) :][:queries, :, end - length : end] = chosen
        lists.append(indices.int())
    return torch.cat(lists), seen.repeat_interleave(2, 1)


@pytest.mark.parametrize(
    ("rows", "keys", "size"), [([3, 2], [19, 12], 4), ([130], [512], 128)], ids=["two", "in-chunks"]
)
def test_attention_to_selected_blocks(rows, keys, size):
    indices, seen = selection(rows, keys, size, 3)
    lengths = {"actual_seq_qlen": ends(rows), "actual_seq_kvlen": ends(keys)}

    def function(*qkv):
        return torch_npu.npu_nsa_select_attention(*qkv, indices.npu(), SCALE, 4, size, 3, **lengths)

    given = inputs(sum(rows), sum(keys))
    check_gradients(lambda *x: function(*x)[0], lambda *x: attention(*x, seen)[0], given, 3)
    _, most, total = on_npu(function, *given)
    logs = attention(*given, seen)[1].logsumexp(2, keepdim=True).expand(-1, -1, 8)
    assert_close(most + total.log(), logs, torch.float32)


@pytest.mark.parametrize("layout", ["BSND", "BSH", "TND"])
def test_decoding_from_selected_blocks(layout):
    lengths, (query, key, value) = [19, 9], inputs(2, 28)
    indices, seen = selection([1, 1], lengths, 4, 2)
    (keys, table), (values, _) = (paged(one.split(lengths), 8) for one in (key, value))
    if layout != "BSND":
        keys, values = keys.flatten(2), values.flatten(2)
    shape = {"BSND": (2, 1, 4, -1), "BSH": (2, 1, -1), "TND": (2, 4, -1)}[layout]
    out = on_npu(
        torch_npu.npu_nsa_select_attention_infer,
        *(query.view(shape), keys, values, indices, SCALE, 4, 2, 4, 2, 8),
        layout=layout,
        block_table=table,
        actual_seq_kvlen=lengths,
    )
    assert_close(out, attention(query, key, value, seen)[0].reshape(shape), F16)
