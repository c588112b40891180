"""The kernel that reads a paged cache in place, through each operator that launches it."""

import itertools
import math
import random
import sys

import pytest
import torch

import torch_npu
from attention.batches import call
from attention.reference import LARGEST, band, compressed, on_npu, randn, reference, windows
from support import ROOT, held_back, host_only, run_process, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule .*attention")

score = torch_npu.npu_fused_infer_attention_score


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_near(actual, expected, roundings=3):
    """To some roundings of each row's largest value: a long sequence has small outputs."""
    assert actual.shape == expected.shape
    allowed = roundings * torch.finfo(actual.dtype).eps * expected.abs().amax(-1, keepdim=True)
    error = (actual.cpu().double() - expected).abs()
    assert (error <= allowed).all(), f"off by {(error / allowed).nan_to_num(99).max():.3g} limits"


class Batch:
    """Sequences in shuffled blocks, with NaN or 127 after each one's end, and -1 in the table."""

    def __init__(self, seed, sizes=None, most_rows=None, kv_heads=None):
        self.random = rng = random.Random(seed)
        torch.manual_seed(seed)
        self.dtype = rng.choice([torch.float16, torch.bfloat16])
        usual = [(64, 64), (128, 128), (128, 128), (192, 128), (256, 256), (80, 72), (20, 12)]
        self.size, self.value_size = sizes or rng.choice(usual)
        self.kv_heads = kv_heads or rng.choice([1, 2, 3])
        self.heads = self.kv_heads * rng.choice([1, 2, 4, 7, 16])
        self.block = rng.choice([16, 32, 128, 128, 48, 5])
        self.scale = self.size**-0.5
        count, most_rows = rng.randint(1, 4), most_rows or rng.choice([1, 1, 3, 20, 300])
        self.rows = [rng.randint(1, most_rows) for _ in range(count)]
        longest = 2500 if most_rows * self.heads <= 64 else 400
        self.keys = [rng.randint(0, rng.choice([40, longest, longest])) for _ in range(count)]
        self.lay_out()

    def lay_out(self):
        count, self.columns = len(self.keys), max(self.keys) // self.block + 1
        self.room = self.columns * self.block
        self.unused = torch.arange(self.room) >= torch.tensor(self.keys)[:, None]
        self.places = torch.randperm(count * self.columns).view(count, -1)
        self.table = self.places.int().masked_fill(self.unused[:, :: self.block], -1)
        self.query = randn(count, self.heads, max(self.rows), self.size, dtype=self.dtype)
        self.key, self.value = (
            randn(count, self.kv_heads, self.room, size, dtype=self.dtype)
            for size in (self.size, self.value_size)
        )

    def cache(self, heads, form=None):
        junk = math.nan if heads.is_floating_point() else 127
        tokens = heads.transpose(1, 2).masked_fill(self.unused[..., None, None], junk)
        blocks = tokens.reshape(-1, self.block, *tokens.shape[2:])[self.places.flatten().argsort()]
        if form == "tiled" and heads.shape[3] % 16 == 0:
            return blocks.unflatten(3, (-1, 16)).permute(0, 2, 3, 1, 4).contiguous()
        return {None: blocks, "flat": blocks.flatten(2)}.get(
            form, blocks.transpose(1, 2)
        ).contiguous()

    def any_form(self):
        return self.random.choice(["flat", "heads", "tiled"])

    def tokens(self, padded):
        return torch.cat([x[:, :r].transpose(0, 1) for x, r in zip(padded, self.rows, strict=True)])

    def expected(self, hidden=lambda i, r, k: None, bias=None, sink=None):
        """The output and the logsumexp, as [T, N, D]."""
        outs, sums = [], []
        for i, (r, k) in enumerate(zip(self.rows, self.keys, strict=True)):
            operands = self.query[i, :, :r], self.key[i, :, :k], self.value[i, :, :k]
            own = None if bias is None else bias[i, :, :r, :k]
            out, most, total = reference(*operands, self.scale, hidden(i, r, k), own, sink)
            outs.append(out)
            sums.append(torch.where(total == LARGEST, math.inf, most + total.log()))
        return self.tokens(outs), self.tokens(sums)

    def options(self, layout):
        rows = list(itertools.accumulate(self.rows)) if layout == "TND" else self.rows
        return {
            "actual_seq_lengths": rows,
            "actual_seq_lengths_kv": self.keys,
            "block_table": self.table,
            "block_size": self.block,
            "input_layout": layout,
            "num_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "scale": self.scale,
        }

    def v2_options(self):
        names = {
            "actual_seq_lengths": "actual_seq_qlen",
            "actual_seq_lengths_kv": "actual_seq_kvlen",
            "num_heads": "num_query_heads",
            "scale": "softmax_scale",
        }
        return {names.get(name, name): value for name, value in self.options("TND").items()}

    def atb_arguments(self):
        out = torch.full((sum(self.rows), self.heads, self.value_size), math.nan, dtype=self.dtype)
        return {
            "query": self.tokens(self.query).npu(),
            "key_cache": self.cache(self.key).npu(),
            "value_cache": self.cache(self.value).npu(),
            "num_kv_heads": self.kv_heads,
            "num_heads": self.heads,
            "scale_value": self.scale,
            "block_table": self.table.npu(),
            "context_lens": int32(self.keys),
            "out": out.npu(),
        }


@pytest.mark.parametrize("seed", range(12))
def test_decoding(seed):
    batch = Batch(seed, most_rows=1)
    arguments = batch.atb_arguments()
    torch_npu._npu_paged_attention(**arguments)
    assert_near(arguments["out"], batch.expected()[0])


@pytest.mark.parametrize("seed", range(100, 124))
def test_packed_rows_with_bands_and_the_logsumexp(seed):
    batch, mode = Batch(seed), [0, 3, 4, 2][seed % 4]
    out, lse = call(
        score,
        batch.tokens(batch.query),
        *(batch.cache(x, batch.any_form()) for x in (batch.key, batch.value)),
        **batch.options("TND"),
        **windows(mode, 70, 1, "tokens"),
        atten_mask=compressed() if mode else None,
        sparse_mode=mode,
        softmax_lse_flag=True,
    )
    expected = batch.expected(lambda i, r, k: band(r, k, mode, 70, 1) if mode else None)
    assert_near(out, expected[0])
    torch.testing.assert_close(lse.cpu().double(), expected[1], rtol=0, atol=2e-3)


@pytest.mark.parametrize(("mode", "size", "block"), [(0, 64, 128), (3, 128, 256), (4, 256, 128)])
def test_long_chunks_beside_decoded_tokens(mode, size, block):
    batch = Batch(mode, sizes=(size, size), kv_heads=1)
    batch.heads, batch.block = 2, block
    batch.rows, batch.keys = [1, 200, 130, 3, 150], [300, 515, 130, 40, 20]
    batch.lay_out()
    arguments = [
        batch.tokens(batch.query),
        *(batch.cache(x, "flat") for x in (batch.key, batch.value)),
    ]
    options = batch.options("TND") | windows(mode, 70, 1, "tokens")
    options |= {"atten_mask": compressed() if mode else None, "sparse_mode": mode}
    expected = batch.expected(lambda i, r, k: band(r, k, mode, 70, 1) if mode else None)
    assert_near(call(score, *arguments, **options)[0], expected[0])

    batch.table[1, (515 - 1) // block] = 99
    with pytest.raises(RuntimeError, match=r"block_table must name .* got 99"):
        call(score, *arguments, **options)[0].cpu()


@pytest.mark.parametrize("seed", range(200, 210))
def test_padded_rows_with_a_mask_and_a_bias(seed):
    batch = Batch(seed, most_rows=[1, 3, 40][seed % 3])
    shape = (len(batch.keys), batch.heads, max(batch.rows), batch.room)
    bias, mask = randn(*shape, dtype=batch.dtype), torch.rand(shape)[:, :1] < 0.4
    mask[0, :, -1] = True
    out = call(
        score,
        batch.query,
        *(batch.cache(x, batch.any_form()) for x in (batch.key, batch.value)),
        **batch.options("BNSD"),
        pse_shift=bias.masked_fill(batch.unused[:, None, None], math.nan),
        atten_mask=mask,
        sparse_mode=1,
    )[0].cpu()
    assert_near(batch.tokens(out), batch.expected(lambda i, r, k: mask[i, :, :r, :k], bias)[0])
    assert not any(out[i, :, r:].any() for i, r in enumerate(batch.rows))


@pytest.mark.parametrize("seed", range(300, 312))
def test_int8_caches(seed):
    batch = Batch(seed, most_rows=[1, 1, 20][seed % 3])
    options, caches = batch.options("BNSD"), []
    for name in ("key", "value"):
        codes = torch.randint(-100, 100, getattr(batch, name).shape, dtype=torch.int8)
        kind = batch.random.choice(["channel", "token", "single"])
        shape = {
            "channel": (1, batch.kv_heads, 1, codes.shape[3]),
            "token": (len(codes), 1, batch.room, 1),
            "single": (1, 1, 1, 1),
        }[kind]
        dtype = torch.float32 if kind == "token" else batch.dtype
        scale = (0.01 + torch.rand(shape) / 100).to(dtype)
        offset = torch.randint(-9, 9, shape).to(dtype) * (seed % 2)
        setattr(batch, name, (codes + offset.double()) * scale.double())
        if kind == "token":
            scale = scale.masked_fill(batch.unused[:, None, :, None], math.nan)
        options[f"{name}_antiquant_scale"] = scale.flatten(1)
        options[f"{name}_antiquant_offset"] = offset.flatten(1) if seed % 2 else None
        options[f"{name}_antiquant_mode"] = int(kind == "token")
        caches.append(batch.cache(codes, batch.any_form()))
    out = call(score, batch.query, *caches, **options)[0]
    assert_near(batch.tokens(out.cpu()), batch.expected()[0], roundings=6)


@pytest.mark.parametrize("seed", range(400, 408))
def test_latent_heads(seed):
    size = 512 if seed % 4 else 128
    batch = Batch(seed, sizes=(size + 64, size), most_rows=1 + seed % 2, kv_heads=1)
    batch.value = batch.key[..., :size]
    query, form, expected = batch.tokens(batch.query), batch.any_form(), batch.expected()[0]
    latent, rope = (batch.cache(x, form).npu() for x in batch.key.split(size, 3))
    ropes = {"query_rope": query[..., size:], "key_rope": rope}
    out = call(score, query[..., :size], latent, latent, **ropes, **batch.options("TND"))[0]
    assert_near(out, expected)

    if max(batch.rows) == 1:
        arguments = batch.atb_arguments()
        del arguments["value_cache"]
        torch_npu._npu_paged_attention_mla(**arguments, mla_vheadsize=size)
        assert_near(arguments["out"], expected)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("seed", range(450, 453))
def test_latent_heads_of_8_bits(seed, dtype):
    batch = Batch(seed, sizes=(576, 512), most_rows=1, kv_heads=1)
    query, latent = ((x[..., :512] * 20).to(dtype) for x in (batch.query, batch.key))
    query_rope, key_rope = batch.query[..., 512:] * 64, batch.key[..., 512:]
    # The query's rope part comes divided by both scales.
    batch.query = torch.cat([query.double() / 16, query_rope.double() / 512], 3)
    batch.key = torch.cat([latent.double() / 32, key_rope.double()], 3)
    batch.value, form = latent.double() / 4, batch.any_form()
    cache = batch.cache(latent.view(torch.int8), form).view(dtype).npu()  # 127 is a float8 NaN.
    out = call(
        torch_npu.npu_fused_infer_attention_score_v2,
        batch.tokens(query.view(torch.int8)).view(dtype),
        cache,
        cache,
        query_rope=batch.tokens(query_rope),
        key_rope=batch.cache(key_rope, form),
        query_quant_mode=3,
        dequant_scale_query=torch.full((len(query), batch.heads), 1 / 16),
        dequant_scale_key=torch.tensor([1 / 32]),
        dequant_scale_value=torch.tensor([1 / 4]),
        **batch.v2_options(),
    )[0]
    assert_near(out, batch.expected()[0])


@pytest.mark.parametrize("seed", range(500, 503))
def test_sinks(seed):
    batch = Batch(seed, most_rows=5)
    sink = randn(batch.heads, dtype=torch.bfloat16) + 3
    out = call(
        torch_npu.npu_fused_infer_attention_score_v2,
        batch.tokens(batch.query),
        *(batch.cache(x, "flat") for x in (batch.key, batch.value)),
        learnable_sink=sink,
        **batch.v2_options(),
    )[0]
    assert_near(out, batch.expected(sink=sink)[0])


@pytest.mark.parametrize("seed", range(600, 604))
def test_chunks_among_decoded_tokens(seed):
    batch = Batch(seed, sizes=(64, 64))
    batch.rows, batch.keys = [1, 1, 30, 30, 0, 2, 1], [700, 9, 30, 200, 5, 77, 130]
    batch.lay_out()
    mask = torch.rand(sum(batch.rows), batch.room) < 0.3
    arguments, parts = batch.atb_arguments(), mask.split(batch.rows)
    values = torch.zeros(mask.shape, dtype=batch.dtype).masked_fill(mask, -math.inf)
    torch_npu._npu_paged_attention_splitfuse(
        **arguments, mask=values.npu(), seq_len=int32(batch.rows)
    )
    assert_near(arguments["out"], batch.expected(lambda i, r, k: parts[i][:, :k])[0])


def small_batch(keys):
    batch = Batch(1, sizes=(64, 64), kv_heads=2)
    batch.rows, batch.keys, batch.heads, batch.block = [1] * len(keys), keys, 4, 16
    batch.dtype = torch.float16
    batch.lay_out()
    return batch


def test_more_sequences_than_one_launch_takes():
    batch = small_batch([i % 37 for i in range(300)])
    arguments = batch.atb_arguments()
    torch_npu._npu_paged_attention(**arguments)
    assert_near(arguments["out"], batch.expected()[0])


@pytest.mark.parametrize("name", ["query", "key_cache", "value_cache", "block_table", "out"])
@pytest.mark.parametrize("step", [1, 2])
def test_strided_and_misaligned_tensors(name, step):
    batch = small_batch([300, 17])
    arguments = batch.atb_arguments()
    dense = arguments[name]
    wide = dense.new_zeros(*dense.shape[:-1], step * dense.shape[-1] + 1)
    arguments[name] = wide[..., 1::step].copy_(dense)
    torch_npu._npu_paged_attention(**arguments)
    assert_near(arguments["out"], batch.expected()[0])
    assert not wide[..., 0].any()


@pytest.mark.parametrize("block", [-1, 10**9, 114])
def test_a_block_that_does_not_exist_raises(block):
    arguments = small_batch([900, 40]).atb_arguments()
    assert len(arguments["key_cache"]) == 114
    arguments["block_table"][0, 50] = block
    with pytest.raises(RuntimeError, match=f"one of the cache's 114 blocks, got {block}"):
        torch_npu._npu_paged_attention(**arguments)
        torch.npu.synchronize()


@pytest.mark.parametrize("length", [-1, 49])
def test_a_length_beyond_the_table_raises(length):
    arguments = small_batch([40, 3]).atb_arguments() | {"context_lens": int32([40, length])}
    with pytest.raises(RuntimeError, match=f"between 0 and the 48 tokens.*got {length}"):
        torch_npu._npu_paged_attention(**arguments)


def test_a_call_does_not_wait():
    batch = small_batch([900, 40])
    arguments = batch.atb_arguments()
    torch_npu._npu_paged_attention(**arguments)
    arguments["out"].zero_()
    with held_back():
        torch_npu._npu_paged_attention(**arguments)
    assert_near(arguments["out"], batch.expected()[0])


def test_a_graph_replays_with_new_lengths():
    batch = small_batch([1500, 700])
    arguments, graph = batch.atb_arguments(), torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        torch_npu._npu_paged_attention(**arguments | {"context_lens": int32([1, 1])})
    for batch.keys in ([1500, 3], [0, 700]):
        graph.update([{"context_lens": int32(batch.keys)}])
        graph.replay()
        assert_near(arguments["out"], batch.expected()[0])


def replay_with_lengths_on_the_device():
    batch = small_batch([1500, 700])
    arguments, graph = batch.atb_arguments(), torch.npu.NPUGraph()
    lengths = arguments["context_lens"] = on_npu(int32([1, 1]))
    with torch.npu.graph(graph):
        torch_npu._npu_paged_attention(**arguments)
    for batch.keys in ([1500, 3], [0, 700]):
        lengths.copy_(int32(batch.keys))
        graph.replay()
        assert_near(arguments["out"], batch.expected()[0])
    for length in (-1, batch.room + 1):
        lengths.fill_(length)
        with pytest.raises(RuntimeError, match=f"the {batch.room} tokens.*got {length}"):
            graph.replay()
            torch.npu.synchronize()


def test_a_310p_reads_lengths_on_the_device():
    code = f"""
        import sys
        sys.path[:0] = {sys.path!r}
        from attention import test_paged_kernel
        test_paged_kernel.replay_with_lengths_on_the_device()
    """
    run_python(code, ANYNPU_CHIP="310P")


@host_only
@pytest.mark.parametrize("target", ["default", "avx2"])
def test_other_simd_targets(target):
    """A new process is costly, so it takes the quantised products too."""
    selected = "decoding or (packed_rows and 10) or 8_bits or (floats_by and 1) or beyond_float32"
    files = __file__, ROOT / "tests/matmul/test_quantized_kernel.py"
    run_process("-m", "pytest", "-qx", *files, "-k", selected, ATEN_CPU_CAPABILITY=target)
