"""What the manuals rule out warns, what Ascend refuses raises, and clients' calls do neither."""

import warnings

import pytest
import torch

import torch_npu
from attention.reference import compressed
from support import run_python

BF16 = torch.bfloat16
score = torch_npu.npu_fused_infer_attention_score


def ones(*shape, dtype=BF16):
    return torch.ones(shape, dtype=dtype, device="npu")


def padded(heads=4, kv_heads=2, rows=1, size=128, keys=32, **options):
    key = ones(1, kv_heads, keys, size, dtype=options.pop("cache", BF16))
    arguments = {"query": ones(1, heads, rows, size), "key": key, "value": key}
    options = {"num_heads": heads, "num_key_value_heads": kv_heads, **options}
    return arguments | {"input_layout": "BNSD"} | options


def paged(block_size=128, **options):
    arguments = padded(keys=block_size, **options)
    table = torch.zeros(1, 1, dtype=torch.int32, device="npu")
    return arguments | {
        "block_table": table,
        "block_size": block_size,
        "actual_seq_lengths_kv": [8],
    }


def packed(arguments):
    """The same call in the layout TND."""
    names = {"query", "query_rope"} | (
        set() if "block_table" in arguments else {"key", "value", "key_rope"}
    )
    lengths = {
        "actual_seq_lengths": [arguments["query"].shape[2]],
        "actual_seq_lengths_kv": [arguments["key"].shape[2]],
    }
    moved = {name: arguments[name][0].transpose(0, 1) for name in names & arguments.keys()}
    return lengths | arguments | moved | {"input_layout": "TND"}


def latent(heads=16, rows=1, rope=64, **options):
    ropes = {"query_rope": ones(1, heads, rows, rope), "key_rope": ones(1, 1, 128, rope)}
    return paged(heads=heads, kv_heads=1, rows=rows, size=512, **ropes | options)


def int8(dtype=BF16, **options):
    scale = ones(2, 1, 128, dtype=dtype)
    return paged(
        cache=torch.int8, key_antiquant_scale=scale, value_antiquant_scale=scale, **options
    )


def causal():
    return {"atten_mask": compressed(), "sparse_mode": 3}


@pytest.mark.parametrize(
    "make",
    [
        lambda: packed(padded(rows=32, **causal())),
        lambda: packed(paged(rows=4, size=256, **causal())),
        lambda: packed(paged(16, rows=4, size=64, **causal())),
        lambda: padded(rows=32, size=40, pse_shift=ones(1, 4, 32, 32)),
        lambda: paged(16),
        lambda: latent(heads=128, input_layout="BNSD_NBSD"),
        lambda: packed(latent(rows=4, softmax_lse_flag=True, **causal())),
        int8,
    ],
)
def test_what_clients_run_is_silent(make):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        score(**make())


LIMITS = [
    ("inference-attention-size", "size 528", lambda: padded(size=528)),
    ("inference-attention-size", "128 heads for 1", lambda: padded(heads=128, kv_heads=1)),
    ("inference-attention-size", "size 20", lambda: padded(rows=2, size=20)),
    ("inference-attention-size", "may differ", lambda: padded(value=ones(1, 2, 32, 64))),
    ("inference-attention-size", "262145 keys", lambda: padded(1, 1, size=1, keys=262145)),
    ("inference-attention-form", "inner_precise", lambda: padded(inner_precise=2)),
    ("inference-attention-form", "each head", lambda: padded(atten_mask=ones(1, 4, 1, 32) == 0)),
    ("inference-attention-form", "pse_shift", lambda: packed(padded(pse_shift=ones(1, 4, 1, 32)))),
    ("packed-attention-heads", r"queryD\(80\)", lambda: packed(padded(size=80))),
    ("packed-attention-heads", r"queryD\(256\)", lambda: packed(paged(64, size=256))),
    ("paged-attention-form", "block_size 8", lambda: paged(8)),
    ("paged-attention-form", "block_size 64", lambda: paged(64, rows=2)),
    ("paged-attention-form", "block_size 1024", lambda: paged(1024)),
    ("paged-attention-form", "block_size 16", lambda: int8(block_size=16)),
    ("paged-attention-form", "room for 128", lambda: paged(atten_mask=ones(1, 8) == 0)),
    ("latent-attention-form", "20 heads", lambda: latent(heads=20)),
    ("latent-attention-form", r"512 \+ 32", lambda: latent(rope=32)),
    ("latent-attention-form", "17 queries", lambda: latent(rows=17)),
    ("attention-quant-form", "must be bfloat16", lambda: int8(torch.float32)),
    ("attention-quant-form", "layout TND", lambda: packed(int8())),
    ("attention-quant-form", "must be float32", lambda: padded(quant_scale2=ones(1).half())),
]


@pytest.mark.parametrize(("rule", "detail", "make"), LIMITS)
def test_a_limit_of_the_manual_warns(rule, detail, make):
    # A warning comes once for each line that calls.
    call = compile("score(**make())", f"<{rule} {detail}>", "eval")
    with pytest.warns(Warning, match=f"{detail}.*{rule}"):
        eval(call, {"score": score, "make": make})


def test_unpaged_keys_have_no_padding_either():
    with pytest.raises(RuntimeError, match=r"keyT\(32\) must be equal .*\(5\).*attention-lengths"):
        score(**packed(padded()) | {"actual_seq_lengths_kv": [5]})


def test_v3_wants_its_lengths_on_the_cpu():
    q, ends = ones(4, 1, 16), torch.tensor([4]).npu()
    with pytest.raises(RuntimeError, match="tensor must be on CPU"):
        torch_npu.npu_fusion_attention_v3(
            q, q, q, 1, "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends
        )


def test_other_chips():
    code = """
        q = torch.ones(1, 1, 16).half().npu()
        torch_npu.npu_incre_flash_attention(q, q, q)
        torch_npu.npu_fusion_attention(q, q, q, 1, "BSH")
    """
    warned = run_python(code, ANYNPU_CHIP="310P").stderr
    assert "npu_fusion_attention: the manual does not list" in warned and "incre" not in warned
    assert "lacks this operator" in run_python(code, check=False, ANYNPU_CHIP="950").stderr
