"""ATB's chunked prefill, and its operators for MLA."""

import pytest
import torch

import torch_npu
from attention.batches import SCALE, call, expected_by_item, operands, packed, paged
from attention.reference import arranged, assert_close, band, randn
from support import run_python

HALF = torch.float16
ROWS, KEYS = [5, 1, 3], [12, 7, 3]


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def tokens(padded, lengths):
    return arranged(packed(padded, lengths), "TND")


def causal(_, rows, keys):
    return band(rows, keys, 3)


def triangle(size, dtype=HALF):
    return band(size, size, 2).to(dtype) * (-10000 if dtype == HALF else 1)


def run_chunks(op, tensors, mask):
    table, key_cache, value_cache = (x.npu() for x in paged(tensors[1:], KEYS, "atb"))
    out = torch.empty(sum(ROWS), 4, 16, dtype=mask.dtype, device="npu")
    op(
        tokens(tensors[0], ROWS).npu(),
        key_cache,
        value_cache,
        table,
        mask=mask.npu(),
        seq_len=int32(ROWS),
        context_lens=int32(KEYS),
        num_kv_heads=2,
        num_heads=4,
        scale_value=SCALE,
        out=out,
    )
    return out.cpu()


@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16])
def test_splitfuse_has_a_mask_row_for_each_query(dtype):
    tensors, hidden = operands(dtype=dtype), torch.rand(3, 5, 12) < 0.4
    hidden[..., 0] = False
    mask = torch.cat([x[:rows] for x, rows in zip(hidden, ROWS, strict=True)]).to(dtype) * -10000
    out = run_chunks(torch_npu._npu_paged_attention_splitfuse, tensors, mask)
    expected = expected_by_item(tensors, ROWS, KEYS, lambda i, r, k: hidden[i, :r, :k])[0]
    assert_close(out, tokens(expected, ROWS), dtype)
    with pytest.raises(RuntimeError, match="T at least 9"):
        run_chunks(torch_npu._npu_paged_attention_splitfuse, tensors, mask[:8])


@pytest.mark.parametrize(
    ("op", "size"),
    [
        (torch_npu._npu_flash_attention_qlens, 128),
        (torch_npu._npu_paged_attention_splitfuse_v2, 2048),
    ],
)
def test_a_compressed_mask_is_causal_from_the_last_key(op, size):
    tensors = operands()
    expected = expected_by_item(tensors, ROWS, KEYS, causal)[0]
    assert_close(run_chunks(op, tensors, triangle(size)), tokens(expected, ROWS), HALF)
    with pytest.raises(RuntimeError, match="compressed-mask"):
        run_chunks(op, tensors, triangle(size).T)


def run_packed(op, tensors, lengths, *mask, **options):
    inputs = [*(tokens(x, lengths) for x in tensors), *mask]
    out = torch.empty(sum(lengths), 4, 16, dtype=HALF, device="npu")
    op(*(x.npu() for x in inputs), int32(lengths), SCALE, 4, 2, out=out, **options)
    return out


@pytest.mark.filterwarnings("ignore:.*atb-attention-form")
@pytest.mark.parametrize(("size", "hides"), [(32, True), (16, True), (32, False)])
def test_v3_reads_its_mask_and_extends_a_triangle(size, hides):
    op, lengths = torch_npu._npu_flash_attention_v3, [20, 7, 3]
    tensors = [randn(3, heads, 20, 16) for heads in (4, 2, 2)]
    expected = expected_by_item(tensors, lengths, lengths, *[causal] * hides)[0]
    assert_close(
        run_packed(op, tensors, lengths, triangle(size) * hides), tokens(expected, lengths), HALF
    )
    with pytest.raises(RuntimeError, match="compressed-mask"):
        run_packed(op, tensors, lengths, triangle(16) * 0).cpu()
    with pytest.raises(RuntimeError, match=r"MASK_TYPE_NORM_COMPRESS\(3\), but got: 1"):
        run_packed(op, tensors, lengths, triangle(size), mask_type=1)


@pytest.mark.parametrize("kernel_type", [0, 2])
def test_unpad_v2_has_no_mask(kernel_type):
    op, tensors = torch_npu._npu_flash_attention_unpad_v2, operands(12)
    expected = tokens(expected_by_item(tensors, KEYS, KEYS)[0], KEYS)
    assert_close(run_packed(op, tensors, KEYS, kernel_type=kernel_type), expected, HALF)
    with pytest.raises(RuntimeError, match="kernel_type only supports"):
        run_packed(op, tensors, KEYS, kernel_type=1)


def test_paged_mla_reads_its_values_from_the_keys():
    query, key, _ = operands(rows=1)
    table, cache = (x.npu() for x in paged([key], KEYS, "atb"))
    out = torch.empty(3, 4, 24, dtype=HALF, device="npu")
    torch_npu._npu_paged_attention_mla(
        query[:, :, 0].npu(), cache, 2, 4, SCALE, table, int32(KEYS), 24, out
    )
    expected = expected_by_item((query, key, key[..., :24]), [1] * 3, KEYS)[0]
    assert_close(out, expected[:, :, 0], HALF)


@pytest.mark.parametrize("in_place", [False, True])
def test_ring_mla_adds_the_prefix_to_a_causal_chunk(in_place):
    query, key, value = (x / 2 for x in operands(size=192, value_size=128))
    prefixes = [7, 6, 0]

    def ring(begins, lengths, seqlen, **options):
        keys, values = (
            torch.cat([x[:, b : b + n] for x, b, n in zip(heads, begins, lengths, strict=True)], 1)
            for heads in (key, value)
        )
        inputs = [*tokens(query, ROWS).split(128, 2), *keys.transpose(0, 1).split(128, 2)]
        inputs += [values.transpose(0, 1), triangle(512)]
        inputs = [x.npu() for x in inputs]
        return torch.ops.atb.npu_ring_mla(*inputs, int32(seqlen), 4, 2, qk_scale=SCALE, **options)

    out, lse = ring(prefixes, ROWS, ROWS, mask_type="mask_type_triu")
    from_first_key = expected_by_item(
        (query, key, value), ROWS, KEYS, lambda _, r, k: band(r, k, 2)
    )
    longer = ring([0] * 3, KEYS, [ROWS, KEYS], mask_type="mask_type_triu")
    assert_close(longer[0], tokens(from_first_key[0], ROWS), HALF)
    targets = {"output": out, "softmax_lse": lse} if in_place else {}
    options = {"pre_out": out, "prev_lse": lse, "calc_type": "calc_type_default", **targets}
    results = ring([0] * 3, prefixes, [ROWS, prefixes], **options)
    assert (results[0] is out) == in_place
    expected = expected_by_item((query, key, value), ROWS, KEYS, causal)
    assert_close(results[0], tokens(expected[0], ROWS), HALF)
    assert_close(results[1], packed(expected[1], ROWS)[0, ..., 0], HALF)


def test_a_310p_takes_tiles_and_lengths_on_the_device():
    code = """
        def tiled(x):
            return x.unflatten(-1, (-1, 16)).transpose(-2, -3).contiguous().npu()

        q, k, v = torch.randn(3, 32, 2, 32).half()
        mask = torch.full((32, 32), -torch.inf).triu(1).half()
        heads = [x.double().transpose(0, 1) for x in (q, k, v)]
        expected = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        length, outs = torch.tensor([32]).int(), torch.empty(2, 32, 2, 32).half().npu()
        torch_npu._npu_flash_attention(
            q.npu(), k.npu(), v.npu(), tiled(mask[None]), length, 32**-0.5, 2, 2, outs[0])
        torch_npu._npu_paged_attention_splitfuse(
            q.npu(), tiled(k.view(2, 16, 64)), tiled(v.view(2, 16, 64)),
            torch.tensor([[0, 1]]).int().npu(), length.npu(), tiled(mask[None]), length,
            2, 2, 32**-0.5, outs[1])
        assert (outs.cpu() - expected.transpose(0, 1)).abs().max() < 6e-3
    """
    run_python(code, ANYNPU_CHIP="310P")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_update_merges_parts_of_the_keys(dtype):
    query, key, value = tensors = operands(items=2)
    options = {"input_layout": "BNSD", "scale": SCALE, "softmax_lse_flag": True}
    options |= {"num_heads": 4, "num_key_value_heads": 2}
    score = torch_npu.npu_fused_infer_attention_score
    # The second sequence has no keys in the second part, where its logsumexp is +inf.
    parts = [
        call(score, query, key[:, :, at], value[:, :, at], actual_seq_lengths_kv=lengths, **options)
        for at, lengths in [(slice(5), [5, 4]), (slice(5, 12), [7, 0])]
    ]
    logs, outs = [x[1].flatten() for x in parts], [x[0].flatten(0, 2).to(dtype) for x in parts]
    out, lse = torch_npu.npu_attention_update(logs, outs, 1)
    expected = expected_by_item(tensors, [5, 5], [12, 4])
    assert out.dtype == dtype and torch_npu.npu_attention_update(logs, outs, 0)[1] is None
    assert_close(out, expected[0].flatten(0, 2), HALF if dtype == torch.float32 else dtype)
    assert_close(lse, expected[1].flatten(), HALF)
