import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from attention.batches import BLOCK, SCALE, call, expected_by_item, operands, packed, paged
from attention.reference import (
    arranged,
    assert_close,
    band,
    compressed,
    on_npu,
    randn,
    reference,
    windows,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule .*attention")

HALF = torch.float16
HEADS = {"num_heads": 4, "num_key_value_heads": 2}
score = torch_npu.npu_fused_infer_attention_score
score_v2 = torch_npu.npu_fused_infer_attention_score_v2


def check(results, expected, layout, dtype=HALF):
    assert results[0].dtype == dtype and results[1].dtype == torch.float32
    assert_close(results[0], arranged(expected[0], layout.split("_")[-1]), dtype)
    assert_close(results[1], arranged(expected[1], "TND" if "T" in layout else "BNSD"), HALF)


@pytest.mark.parametrize(
    "layout",
    [
        "BSH",
        "BSND",
        "BNSD",
        "NSD",
        "BNSD_BSND",
        "BSH_BNSD",
        "BSND_BNSD",
        "BSH_NBSD",
        "BSND_NBSD",
        "BNSD_NBSD",
    ],
)
def test_padded_layouts(layout):
    items = 1 if layout == "NSD" else 3
    tensors = operands(items=items, dtype=torch.bfloat16)
    inputs = [arranged(x, layout.split("_")[0]).npu() for x in tensors]
    options = {"input_layout": layout, "scale": SCALE, "softmax_lse_flag": True, **HEADS}
    expected = expected_by_item(tensors, [5] * items, [12] * items)
    check(score(*inputs, **options), expected, layout, torch.bfloat16)
    torch.library.opcheck(score.default, inputs, options, test_utils="test_faketensor")


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 12)), min_size=1, max_size=4),
    st.sampled_from(["BSH", "BNSD", "TND", "NTD", "TND_NTD", "NTD_TND"]),
    st.sampled_from([None, "flat", "heads", "tiled"]),
    st.sampled_from([None, 1, 2, 3, 4]),
)
def test_any_lengths_and_caches(lengths, layout, form, mode):
    rows, keys = zip(*lengths, strict=True)
    tensors = operands(items=len(lengths))
    mask = torch.rand(len(lengths), 1, 5, 12) < 0.3

    def hidden(item, r, k):
        return mask[item, :, :r, :k] if mode == 1 else mode and band(r, k, mode, 3, 1)

    expected = expected_by_item(tensors, rows, keys, hidden)
    inputs, given_rows, given_keys = tensors, rows, keys
    if "T" in layout:
        inputs = [packed(x, n) for x, n in zip(tensors, (rows, keys, keys), strict=True)]
        expected = [packed(x, rows) for x in expected]
        given_rows, given_keys = (list(itertools.accumulate(n)) for n in (rows, keys))
    inputs, table = [arranged(x, layout.split("_")[0]) for x in inputs], None
    if form is not None:
        table, *inputs[1:] = paged(tensors[1:], keys, form)
        given_keys = keys
    results = call(
        score,
        *inputs,
        atten_mask=mask if mode == 1 else mode and compressed()[None],
        actual_seq_lengths=given_rows,
        actual_seq_lengths_kv=given_keys,
        block_table=table,
        block_size=BLOCK,
        input_layout=layout,
        scale=SCALE,
        sparse_mode=mode or 0,
        **windows(mode, 3, 1, "tokens"),
        softmax_lse_flag=True,
        **HEADS,
    )
    check(results, expected, layout)


@pytest.mark.parametrize("layout", ["BSH", "BNSD"])
@pytest.mark.parametrize("keys", [[7], [12, 1, 6]])
@pytest.mark.parametrize("mask", ["none", "compressed", "by item"])
def test_decoding_ignores_the_mode_and_the_windows(mask, keys, layout):
    tensors, by_item = operands(rows=1), torch.rand(3, 12) < 0.3
    results = call(
        score,
        *(arranged(x, layout) for x in tensors),
        atten_mask={"none": None, "compressed": compressed(), "by item": by_item.char()}[mask],
        actual_seq_lengths_kv=keys,
        input_layout=layout,
        scale=SCALE,
        sparse_mode=2 if mask == "compressed" else 0,
        next_tokens=0,
        softmax_lse_flag=True,
        **HEADS,
    )
    hidden = by_item & (mask == "by item")
    expected = expected_by_item(tensors, [1] * 3, (keys * 3)[:3], lambda i, _, k: hidden[i, :k])
    check(results, expected, layout)


def test_pse_shift_is_added_after_scaling():
    tensors, bias = operands(), randn(1, 4, 5, 16)
    out, lse = call(score, *tensors, pse_shift=bias, input_layout="BNSD", scale=SCALE, **HEADS)
    assert_close(out, reference(*tensors, SCALE, bias=bias[..., :12])[0], HALF)
    assert lse.shape == (0,)


@pytest.mark.parametrize("size", [32, 512])
@pytest.mark.parametrize("form", [None, "heads"])
def test_rope_adds_to_the_scores(form, size):
    query, key, value = (x / 2 for x in operands(1, size=size + 64, value_size=size))
    keys, table = [12, 3, 8], None
    caches = [key[..., :size], value, key[..., size:]]
    if form is not None:
        table, *caches = paged(caches, keys, form)
    results = call(
        score,
        query[..., :size],
        *caches[:2],
        query_rope=query[..., size:],
        key_rope=caches[2],
        block_table=table,
        block_size=BLOCK,
        actual_seq_lengths_kv=keys,
        input_layout="BNSD_NBSD",
        scale=SCALE,
        softmax_lse_flag=True,
        **HEADS,
    )
    check(results, expected_by_item((query, key, value), [1] * 3, keys), "BNSD_NBSD")


@pytest.mark.parametrize("form", [None, "flat"])
@pytest.mark.parametrize("names", ["apart", "shared", "v2"])
@pytest.mark.parametrize(
    ("mode", "shape"), [(0, (1, 1, 1, 1)), (0, (1, 2, 1, 16)), (1, (3, 1, 12, 1))]
)
def test_int8_caches(mode, shape, names, form):
    query, keys = randn(3, 4, 1, 16), [12, 5, 9]
    stored = torch.randint(-100, 100, (2, 3, 2, 12, 16), dtype=torch.int8)
    scales, offsets = torch.rand(2, *shape) / 50, torch.randn(2, *shape) * 9
    expected = expected_by_item((query, *((stored + offsets) * scales)), [1] * 3, keys)[0]

    table, *caches = (None, *stored) if form is None else paged(stored, keys, form)
    scales, offsets = scales.flatten(2), offsets.flatten(2)
    options = {"block_table": table, "block_size": BLOCK, "input_layout": "BNSD"}
    if names == "v2":
        options |= {"num_query_heads": 4, "num_key_value_heads": 2, "softmax_scale": SCALE}
        options["actual_seq_kvlen"] = keys
        pattern = "dequant_scale_{} dequant_offset_{} {}_quant_mode"
    else:
        options |= {"actual_seq_lengths_kv": keys, "scale": SCALE, **HEADS}
        pattern = "{}_antiquant_scale {}_antiquant_offset {}_antiquant_mode"
    if names == "shared":
        options |= {"antiquant_scale": scales, "antiquant_offset": offsets, "antiquant_mode": mode}
    else:
        for side, scale, offset in zip(("key", "value"), scales, offsets, strict=True):
            options.update(
                zip(pattern.replace("{}", side).split(), (scale, offset, mode), strict=True)
            )
    assert_close(
        call(score_v2 if names == "v2" else score, query, *caches, **options)[0], expected, HALF
    )


@pytest.mark.parametrize("shape", [(1,), (4, 1, 16)])
def test_int8_output(shape):
    tensors, scale, offset = operands(), torch.rand(shape) * 90 + 60, torch.randn(shape) * 9
    options = {"quant_scale2": scale, "quant_offset2": offset, "input_layout": "BNSD", **HEADS}
    out = call(score, *tensors, scale=SCALE, **options)[0]
    expected = (reference(*tensors, SCALE)[0] * scale + offset).clamp(-128, 127)
    assert out.dtype == torch.int8 and (out.cpu() - expected).abs().max() < 0.8


def test_v2_with_a_sink():
    tensors, sink = operands(items=1), torch.tensor([-1, 0, 2, 4], dtype=torch.bfloat16)
    inputs = [arranged(x, "TND").npu() for x in tensors]
    options = {
        "actual_seq_qlen": [5],
        "actual_seq_kvlen": [12],
        "learnable_sink": sink.npu(),
        "num_query_heads": 4,
        "num_key_value_heads": 2,
        "softmax_scale": SCALE,
        "input_layout": "TND",
        "return_softmax_lse": True,
    }
    out, maxima, sums = reference(*tensors, SCALE, sink=sink)
    check(score_v2(*inputs, **options), (out, maxima + sums.log()), "TND")
    torch.library.opcheck(score_v2.default, inputs, options)


@pytest.mark.parametrize(
    ("suffix", "flag"), [("", "softmax_lse_flag"), ("_v2", "return_softmax_lse")]
)
def test_out_overloads(suffix, flag):
    name = f"npu_fused_infer_attention_score{suffix}"
    op, sizer = getattr(torch_npu, name), getattr(torch_npu, f"_{name}_get_max_workspace")
    inputs, options = [randn(2, 3, 16).npu() for _ in range(3)], {flag: True}
    expected = op(*inputs, **options)
    out = [torch.empty_like(x) for x in expected]
    results = op.out(*inputs, **options, workspace=sizer(*inputs, **options), out=out)
    assert results[0] is out[0] and all(map(torch.equal, out, expected))
    with pytest.raises(RuntimeError, match="out must have shape"):
        op.out(*inputs, out=[out[0][:1], out[1]])
    torch.library.opcheck(op.default, inputs, options)
    torch.library.opcheck(sizer.default, inputs, options)


@pytest.mark.parametrize("mode", [0, 10, 13])
def test_prompt_attention_sees_no_next_tokens_by_default(mode):
    tensors = operands()
    mask = compressed() if mode == 13 else torch.zeros(5, 12, dtype=torch.bool).npu()
    options = {"atten_mask": mask, "sparse_mode": mode, "actual_seq_lengths": [5, 2, 4], **HEADS}
    inputs = [arranged(x, "BSH").npu() for x in tensors]
    out = torch_npu.npu_prompt_flash_attention(*inputs, scale_value=SCALE, **options)
    expected = expected_by_item(
        tensors, [5, 2, 4], [12] * 3, lambda _, r, k: band(r, k, mode % 10, after=0)
    )
    assert_close(out, arranged(expected[0], "BSH"), HALF)
    torch.library.opcheck(torch_npu.npu_prompt_flash_attention.default, inputs, options)


@pytest.mark.parametrize("form", ["flat", "tiled"])
def test_incre_attention_takes_the_lengths_of_the_keys(form):
    tensors, keys = operands(rows=1), [3, 12, 8]
    table, *caches = map(on_npu, paged(tensors[1:], keys, form))
    inputs = [arranged(tensors[0], "BSH").npu(), *caches]
    options = {"actual_seq_lengths": keys, "block_table": table, "block_size": BLOCK, **HEADS}
    op = torch_npu.npu_incre_flash_attention
    expected = expected_by_item(tensors, [1] * 3, keys)[0]
    assert_close(op(*inputs, scale_value=SCALE, **options), arranged(expected, "BSH"), HALF)
    torch.library.opcheck(op.default, (inputs[0], *(x.nan_to_num() for x in caches)), options)
    with pytest.raises(RuntimeError, match="one token"):
        op(inputs[0].expand(-1, 2, -1), *caches, **options)


def test_there_is_no_gradient():
    out = score(*(randn(1, 2, 16).npu().requires_grad_() for _ in range(3)))[0]
    with pytest.raises(RuntimeError, match="not implemented"):
        out.sum().backward()


TABLE = {"block_table": torch.zeros(3, 2, dtype=torch.int32), "block_size": 12}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": torch.zeros(3, 4, 5, 32)}, "query must be float16 or bfloat16"),
        ({"input_layout": "SBH"}, "input_layout"),
        ({"num_key_value_heads": 0}, "key must have 4 heads"),
        ({"actual_seq_lengths": [5, 5]}, "1 or 3 entries"),
        ({"actual_seq_lengths_kv": [13]}, "from 0 to 12"),
        ({"atten_mask": torch.zeros(3, 1, 1, 12).bool()}, "atten_mask must have shape"),
        ({"atten_mask": torch.zeros(5, 12).bool(), "sparse_mode": 3}, "2048"),
        ({"pse_shift": randn(3, 1, 5, 12)}, "pse_shift must have shape"),
        ({"query_rope": randn(3, 4, 5, 64)}, "key_rope is required"),
        ({"key_antiquant_scale": torch.ones(1)}, "if and only if key is int8"),
        ({"quant_offset2": torch.ones(1)}, "quant_offset2 is not supported"),
        ({"quant_scale2": torch.ones(3)}, "quant_scale2 must have 1 or"),
        ({"key_shared_prefix": randn(1)}, "key_shared_prefix is not supported"),
        ({"kv_padding_size": torch.ones(1)}, "kv_padding_size is not supported"),
        ({"dequant_scale1": torch.ones(1)}, "dequant_scale1 is not supported"),
        (TABLE, "actual_seq_lengths_kv is required"),
        (TABLE | {"actual_seq_lengths_kv": [25]}, "has room for"),
        (TABLE | {"actual_seq_lengths_kv": [2], "block_size": 8}, "block_size is 8"),
    ],
)
def test_refusals(changes, message):
    arguments = dict(zip(("query", "key", "value"), operands(), strict=True))
    with pytest.raises(RuntimeError, match=message):
        call(score, **arguments | HEADS | {"input_layout": "BNSD"} | changes)


def paged_arguments(tensors, keys):
    table, *caches = map(on_npu, paged(tensors[1:], keys, "atb"))
    out = torch.empty(len(keys), 4, 16, dtype=HALF, device="npu")
    lengths = torch.tensor(keys, dtype=torch.int32)
    return [tensors[0][:, :, 0].npu(), *caches, 2, 4, SCALE, table, lengths, out]


@pytest.mark.parametrize("keys", [[12, 1, 7], [5, 0, 9]])
def test_paged_attention(keys):
    tensors = operands(rows=1)
    arguments = paged_arguments(tensors, keys)
    workspace = torch_npu._npu_paged_attention_get_workspace(*arguments)
    torch_npu._npu_paged_attention(*arguments, workspace=workspace)
    assert_close(arguments[-1], expected_by_item(tensors, [1] * 3, keys)[0][:, :, 0], HALF)

    torch.library.opcheck(
        torch_npu._npu_paged_attention.default, paged_arguments(tensors, [12] * 3)
    )
    arguments[-2] = arguments[-2].npu()
    with pytest.raises(RuntimeError, match="context_lens must be an int32 tensor on the CPU"):
        torch_npu._npu_paged_attention(*arguments)


def test_a_block_that_does_not_exist_is_reported():
    arguments = paged_arguments(operands(rows=1), [4, 4, 4])
    arguments[-3][1, 0] = 99
    with pytest.raises(RuntimeError, match=r"block_table must name one of.*got 99"):
        torch_npu._npu_paged_attention(*arguments)
        torch.npu.synchronize()


@pytest.mark.parametrize(("dtype", "hides"), [(HALF, -10000), (torch.bfloat16, 1), (HALF, None)])
def test_packed_self_attention(dtype, hides):
    tensors, lengths = operands(12, dtype=dtype), [12, 1, 7]
    arguments = [arranged(packed(x, lengths), "TND").npu() for x in tensors]
    op = torch_npu._npu_flash_attention_unpad
    if hides is not None:
        op = torch_npu._npu_flash_attention
        arguments.append((band(16, 16, 2) * hides).to(dtype).npu())
    out = torch.empty(20, 4, 16, dtype=dtype, device="npu")
    arguments += [torch.tensor(lengths, dtype=torch.int32), SCALE, 4, 2, out]
    op(*arguments)
    expected = expected_by_item(tensors, lengths, lengths, lambda _, r, k: hides and band(r, k, 2))
    assert_close(out, arranged(packed(expected[0], lengths), "TND"), dtype)
    torch.library.opcheck(op.default, arguments)
