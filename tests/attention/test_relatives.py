"""Ring updates, Floyd attention, attention in HiFloat8, and ATB's int8 and latent decoding."""

import pytest
import torch

import torch_npu
from operators.quantized import assert_close, check_gradients, integers, on_npu, randn, scales

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule .*-(form|heads|size)")

F16, BF16 = torch.float16, torch.bfloat16


@pytest.mark.parametrize(("layout", "statistics"), [("SBH", ""), ("TND", ""), ("TND", "TND")])
def test_a_ring_update_gives_attention_to_the_keys_of_both(layout, statistics):
    query, (key, value) = randn(7, 2, 3, 16), randn(2, 2, 5, 2, 3, 16)
    ends = {}
    if layout == "SBH":
        weights = torch.einsum("sbnd,hkbnd->sbnhk", query.double(), key.double())
        parts = [(query.flatten(2), key[i].flatten(2), value[i].flatten(2)) for i in range(2)]
        exact = weights.flatten(3).softmax(3).view(weights.shape)
        expected = torch.einsum("sbnhk,hkbnd->sbnd", exact, value.double()).flatten(2)
    else:
        query, key, value = query[:, 0], key[:, :, 0], value[:, :, 0]
        weights = torch.einsum("snd,hknd->snhk", query.double(), key.double())
        apart = (torch.arange(7) < 3)[:, None] != (torch.arange(5) < 2)
        weights.masked_fill_(apart[:, None, None], -torch.inf)
        parts = [(query, key[i], value[i]) for i in range(2)]
        exact = weights.flatten(2).softmax(2).view(weights.shape)
        expected = torch.einsum("snhk,hknd->snd", exact, value.double())
        ends = {"actual_seq_qlen": [3, 7], "actual_seq_kvlen": [2, 5], "softmax_layout": statistics}
    first, second = (
        on_npu(torch_npu.npu_fusion_attention, *part, 3, layout, **ends)[:3] for part in parts
    )
    out, most, total = on_npu(
        torch_npu.npu_ring_attention_update,
        *first,
        *second,
        actual_seq_qlen=torch.tensor([0, 3, 7]) if ends else None,
        input_layout=layout,
        input_softmax_layout=statistics,
    )
    assert_close(out, expected, torch.float32, 20)
    logs = [part[1] + part[2].log() for part in (first, second)]
    torch.testing.assert_close(most + total.log(), torch.logaddexp(*logs))


@pytest.mark.parametrize("sizes", [(2, 3, 4, 5), (1, 9, 512, 512)], ids=["small", "in-chunks"])
def test_floyd_attention(sizes):
    items, rows, columns, pivots = sizes
    hidden = torch.rand(items, 1, rows, 1, pivots) < 0.3
    hidden[0, 0, 1] = True

    def formula(query, key_ij, value_ij, key_jk, value_jk):
        scores = torch.einsum("bhikd,bhijd->bhikj", query, key_ij)
        scores = scores + torch.einsum("bhikd,bhjkd->bhikj", query, key_jk)
        weights = (scores * 0.4).masked_fill(hidden, -1e300).softmax(-1)
        return weights @ value_ij + torch.einsum("bhikj,bhjkd->bhikd", weights, value_jk)

    def function(*inputs):
        options = {"atten_mask": hidden.npu(), "scale_value": 0.4}
        return torch_npu.npu_fused_floyd_attention(*inputs, **options)[2]

    shapes = [(rows, columns), *[(rows, pivots)] * 2, *[(pivots, columns)] * 2]
    check_gradients(function, formula, [randn(items, items, *s, 2, dtype=F16) for s in shapes], 3)


def through_hifloat8(values):
    """The nearest of the 256 values."""
    table = torch_npu.npu_dtype_cast(
        torch.arange(256).byte().npu(), torch.float32, torch_npu.hifloat8
    ).cpu()
    table, codes = table.double().nan_to_num(torch.inf, torch.inf, -torch.inf).sort()
    places = torch.bucketize(values.double().contiguous(), (table[1:] + table[:-1]) / 2)
    return codes[places].byte(), table[places]


def coded_heads(heads, tokens, block):
    codes, values = through_hifloat8(randn(1, heads, tokens, 8))
    scale = scales(1, heads, -(-tokens // block), 1, size=1)
    return codes.transpose(1, 2), scale, values * scale.repeat_interleave(block, 2)[:, :, :tokens]


def test_attention_in_hifloat8():
    sizes = [(4, 130, 128), (2, 520, 256), (2, 520, 512)]
    codes, factors, (query, key, value) = zip(*(coded_heads(*one) for one in sizes), strict=True)
    scores = query @ key.repeat_interleave(2, 1).mT * 0.2
    weights = (scores - scores.amax(3, keepdim=True)).exp()
    rounded = through_hifloat8(weights * 5)[1] / 5
    expected = rounded @ value.repeat_interleave(2, 1) / weights.sum(3, keepdim=True)
    out, most, total, *_ = on_npu(
        torch_npu.npu_quant_fusion_attention,
        *codes,
        4,
        "BSND",
        **{f"d_scale_{name}": one for name, one in zip("qkv", factors, strict=True)},
        p_scale=torch.tensor([5.0]),
        scale=0.2,
        query_dtype=torch_npu.hifloat8,
    )
    assert_close(out, expected.transpose(1, 2), BF16)
    assert_close(most + total.log(), scores.logsumexp(3, keepdim=True), torch.float32, 3)


def test_its_gradient():
    sizes = [(4, 520), (2, 9), (2, 9), (4, 520)]
    codes, factors, exact = zip(*(coded_heads(*one, 512) for one in sizes), strict=True)
    query, key, value, grad = (one.repeat_interleave(4 // one.shape[1], 1) for one in exact)
    scores = query @ key.mT * 0.2
    weights, most = scores.softmax(3), scores.amax(3, keepdim=True)
    out = (weights @ value).to(BF16)
    score_grad = weights * (grad @ value.mT - (grad * out).sum(3, keepdim=True))
    score_grad = through_hifloat8(score_grad * 3)[1] / 3 * 0.2
    expected = (
        score_grad @ key,
        score_grad.mT @ query,
        through_hifloat8(weights * 5)[1].mT @ grad / 5,
    )
    results = on_npu(
        torch_npu.npu_quant_fusion_attention_backward,
        *codes,
        4,
        "BSND",
        *factors,
        p_scale=torch.tensor([5.0]),
        ds_scale=torch.tensor([3.0]),
        softmax_max=most.float(),
        softmax_sum=(scores - most).exp().sum(3, keepdim=True).float(),
        attention_in=out.transpose(1, 2),
        scale_value=0.2,
        query_dtype=torch_npu.hifloat8,
    )
    for result, right in zip(results, expected, strict=False):
        summed = right.unflatten(1, (result.shape[2], -1)).sum(2)
        assert_close(result, summed.transpose(1, 2), BF16, 2)


TABLE, LENGTHS = torch.tensor([[2, 0], [1, 3]]).int(), [21, 5]


def sequence_of(cache, item):
    """[4, tokens, D]"""
    rows = cache[TABLE[item]].flatten(0, 1)[: LENGTHS[item]].double()
    return rows.repeat_interleave(4 // rows.shape[1], 1).transpose(0, 1)


def test_int8_decoding():
    query, (keys, values) = integers(2, 4, 16), integers(2, 4, 16, 2, 16)
    factors, out = scales(2, 4, size=1e-3), torch.zeros(2, 4, 16, dtype=BF16).npu()
    given = query.npu(), keys.npu(), values.npu(), 2, 4, 0.1, TABLE.npu()
    lengths = torch.tensor(LENGTHS).int()
    torch_npu._npu_paged_attention_quant(*given, lengths, 3, 27, *factors.npu(), out)
    for item in range(2):
        scores = query[item, :, None].double() @ sequence_of(keys, item).mT
        scores = scores * factors[0, :, None, None] * 0.1
        weights = (scores - scores.amax(2, keepdim=True)).exp()
        mixed = (weights * 127).round() / 127 @ sequence_of(values, item)
        assert_close(out[item].cpu(), mixed[:, 0] / weights.sum(2) * factors[1, :, None], BF16)


@pytest.mark.parametrize("options", [{}, {"output": torch.zeros(2, 4, 32, dtype=F16)}])
def test_latent_decoding(options):
    query, cache = randn(2, 4, 40, dtype=F16), randn(4, 16, 1, 40, dtype=F16)
    parts = *query.split(32, -1), *cache.split(32, -1)
    op = torch_npu.atb.npu_multi_head_latent_attention
    out = on_npu(op, *parts, TABLE, LENGTHS, 4, 0.2, 1, **options)
    for item in range(2):
        keys = sequence_of(cache, item)
        weights = (query[item, :, None].double() @ keys.mT * 0.2).softmax(2)
        assert_close(out[item], (weights @ keys[..., :32])[:, 0], F16, 2)
