"""MLA's prologues against float64, and with the attention that reads what they write."""

import pytest
import torch

import torch_npu
from support import ROOT, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule .*-form")

BF16, INT8, FP8 = torch.bfloat16, torch.int8, torch.float8_e4m3fn
HIDDEN, RANK, HEADS, SIZE, LATENT, ROPE, TOKENS, BLOCK = 64, 64, 2, 16, 64, 32, 6, 16
WEIGHTS = {
    "dq": (HIDDEN, RANK),
    "uq_qr": (RANK, HEADS * (SIZE + ROPE)),
    "dkv_kr": (HIDDEN, LATENT + ROPE),
}


def coded(values, mode, axis):
    """Codes, their scales along the other axis, and what the two stand for."""
    if mode == 3:
        exponents = torch.randint(-6, -3, (values.shape[1 - axis], values.shape[axis] // 32))
        factors = (2.0**exponents).repeat_interleave(32, 1).movedim(1, axis)
        scales = (exponents + 127).byte().view(torch.float8_e8m0fnu)
    else:
        factors = scales = values.abs().amax(axis, keepdim=True) / 127
    codes = (values / factors).round().to(FP8 if mode >= 3 else INT8)
    return codes, scales, codes.double() * factors


class Layer:
    def __init__(self, mode=0):
        angles = torch.rand(TOKENS, ROPE // 2).repeat(1, 2) * 6
        plain = {
            "weight_uk": torch.randn(HEADS, SIZE, LATENT) / 4,
            "rmsnorm_gamma_cq": torch.rand(RANK) + 0.5,
            "rmsnorm_gamma_ckv": torch.rand(LATENT) + 0.5,
            "rope_sin": angles.sin(),
            "rope_cos": angles.cos(),
            "token_x": torch.randn(TOKENS, HIDDEN),
        } | {f"weight_{name}": torch.randn(shape) / 4 for name, shape in WEIGHTS.items()}
        self.given = {name: value.to(BF16) for name, value in plain.items()}
        self.exact = {name: value.double() for name, value in self.given.items()}
        scales = {f"weight_{name}": f"dequant_scale_w_{name}" for name in WEIGHTS}
        for name, scale in (scales | {"token_x": "dequant_scale_x"}).items():
            if mode >= 2 or (mode == 1 and name == "weight_uq_qr"):
                parts = coded(plain[name], mode, int(name == "token_x"))
                self.given[name], self.given[scale], self.exact[name] = parts
        self.slots = torch.randperm(2 * BLOCK)[:TOKENS]

    def expected(self, query_factor=1.0, key_factor=1.0):
        """The query, its rope part, the latent, its rope part and the compressed query."""
        w = self.exact

        def norm(x, gamma):
            return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w[gamma]

        def rotated(x):
            even, odd = x[..., ::2], x[..., 1::2]
            cos, sin = w["rope_cos"][:, None], w["rope_sin"][:, None]
            return torch.cat([even, odd], 2) * cos + torch.cat([-odd, even], 2) * sin

        compressed = norm(w["token_x"] @ w["weight_dq"], "rmsnorm_gamma_cq") * query_factor
        query, rope = (
            (compressed @ w["weight_uq_qr"]).view(TOKENS, HEADS, -1).split([SIZE, ROPE], 2)
        )
        key, key_rope = (w["token_x"] @ w["weight_dkv_kr"]).split([LATENT, ROPE], 1)
        return (
            torch.einsum("tnd,ndl->tnl", query, w["weight_uk"]),
            rotated(rope),
            norm(key, "rmsnorm_gamma_ckv") * key_factor,
            rotated(key_rope[:, None])[:, 0],
            compressed,
        )

    def attention(self):
        """Of the last token to them all."""
        query, rope, key, key_rope, _ = self.expected()
        return (0.05 * (query[-1] @ key.T + rope[-1] @ key_rope.T)).softmax(1) @ key

    def run(self, op=torch_npu.npu_mla_prolog_v3, dtypes=(BF16, BF16), width=LATENT, **options):
        caches = [
            torch.zeros(2, BLOCK, 1, size).to(dtype)
            for size, dtype in zip((width, ROPE), dtypes, strict=True)
        ]
        usual = {"kv_cache": caches[0], "kr_cache": caches[1], "cache_index": self.slots}
        arguments = {
            name: value.npu() if torch.is_tensor(value) else value
            for name, value in (self.given | usual | options).items()
        }
        self.caches = arguments["kv_cache"], arguments["kr_cache"]
        return op(**arguments)

    def stored(self):
        return [cache.cpu().double().flatten(0, -2)[self.slots] for cache in self.caches]


def assert_near(actual, expected, share=0.01):
    assert actual.shape == expected.shape
    assert (actual.cpu().double() - expected).norm() < share * expected.norm()


@pytest.mark.parametrize(("mode", "share"), [(0, 0.01), (1, 0.02), (2, 0.02), (4, 0.05)])
def test_each_mode_of_the_weights(mode, share):
    layer = Layer(mode)
    factors = {"qc_qr_scale": 0.5, "kc_scale": 3.0}
    query, rope, scale, compressed, compressed_scale = layer.run(
        weight_quant_mode=mode, query_norm_flag=True, **factors
    )
    assert query.dtype == BF16 and scale.shape == (0,)
    compressed = compressed.cpu().double() * (compressed_scale.cpu() if mode else 1)
    results = query, rope, *layer.stored(), compressed
    for actual, expected in zip(results, layer.expected(*factors.values()), strict=True):
        assert_near(actual, expected, share)
    assert layer.caches[0].count_nonzero(3).count_nonzero() == TOKENS


def test_mx_weights_on_a_950():
    code = f"""
        import sys
        sys.path.append({str(ROOT / "tests")!r})
        from latent.test_prolog import Layer, assert_near
        layer = Layer(3)
        query, rope, _, codes, scales = layer.run(weight_quant_mode=3, query_norm_flag=True)
        compressed = codes.cpu().double() * scales.cpu().double().repeat_interleave(32, 1)
        for actual, expected in zip([query, rope, *layer.stored(), compressed], layer.expected()):
            assert_near(actual, expected, 0.05)
    """
    run_python(code, ANYNPU_CHIP="950")


def test_smoothing_and_a_scale_for_each_channel():
    layer, smooth = Layer(1), torch.rand(1, RANK) + 0.5
    scales = [torch.rand(1, size) * 5 + 7 for size in (LATENT, ROPE)]
    options = {
        "quant_scale_ckv": scales[0],
        "quant_scale_ckr": scales[1],
        "smooth_scales_cq": smooth,
    }
    query, _, *caches, _ = layer.run(torch_npu.npu_mla_prolog_v2, (INT8, INT8), **options)
    expected = layer.expected(smooth)
    assert caches[0] is layer.caches[0]
    assert_near(query, expected[0], 0.02)
    for codes, scale, right in zip(layer.stored(), scales, expected[2:4], strict=True):
        assert_near(codes / scale, right, 0.04)


@pytest.mark.parametrize(("mode", "dtype", "share"), [(2, INT8, 0.03), (4, FP8, 0.08)])
def test_an_8_bit_query_and_tiled_cache_serve_attention(mode, dtype, share):
    layer, scale = Layer(mode), torch.tensor([0.04])
    layer.slots = torch.arange(TOKENS) + BLOCK
    modes = {"weight_quant_mode": mode, "kv_cache_quant_mode": 1, "query_quant_mode": 1}
    query, rope, query_scale, *_ = layer.run(
        dtypes=(dtype, BF16), quant_scale_ckv=1 / scale, cache_mode="PA_NZ", **modes
    )
    key = layer.caches[0].view(2, 1, -1, BLOCK, 32)
    out, _ = torch_npu.npu_fused_infer_attention_score_v2(
        query[None, -1:],
        key,
        key,
        query_rope=rope[None, -1:],
        key_rope=layer.caches[1].view(2, 1, -1, BLOCK, 16),
        num_query_heads=HEADS,
        num_key_value_heads=1,
        input_layout="BSND_NBSD",
        softmax_scale=0.05,
        block_table=torch.ones(1, 1, dtype=torch.int32).npu(),
        block_size=BLOCK,
        actual_seq_kvlen=[TOKENS],
        query_quant_mode=3,
        dequant_scale_query=query_scale[-1].view(1, 1, HEADS),
        dequant_scale_key=scale.npu(),
        dequant_scale_value=scale.npu(),
    )
    assert out.dtype == BF16
    assert_near(out[:, 0, 0], layer.attention(), share)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_first_version():
    layer = Layer()
    query, rope, *caches = layer.run(torch_npu.npu_mla_prolog)
    assert caches[1] is layer.caches[1]
    for result, right in zip([query, rope, *layer.stored()], layer.expected(), strict=False):
        assert_near(result, right)


def test_a_packed_cache_holds_codes_rope_and_scales():
    layer = Layer(2)
    layer.slots = torch.arange(TOKENS)
    options = {"weight_quant_mode": 2, "kv_cache_quant_mode": 3, "tile_size": 16}
    options |= {"ckvkr_repo_mode": 1, "quant_scale_repo_mode": 1, "kr_cache": torch.empty(0)}
    options |= {"dtypes": (INT8, BF16), "width": LATENT + 2 * ROPE + 16}
    query = torch.cat(layer.run(k_nope_clip_alpha=torch.ones(1), **options)[:2], 2)[None, -1:]
    rows = layer.caches[0].cpu().flatten(0, 2)[:TOKENS]
    codes, rope, scales = (part.contiguous() for part in rows.split([LATENT, 2 * ROPE, 16], 1))
    values = codes.double() * scales.view(torch.float32).repeat_interleave(16, 1)
    keys = torch.cat([values, rope.view(BF16)], 1)
    out = (query[0, 0].cpu().double() @ keys.T * 0.05).softmax(1) @ values
    assert_near(out, layer.attention(), 0.03)
    with pytest.raises(RuntimeError, match="k_nope_clip_alpha is not supported"):
        layer.run(k_nope_clip_alpha=torch.tensor([0.9]), **options)
        torch.npu.synchronize()


@pytest.mark.parametrize("mode", ["TND", "BSND", "PA_BLK_BSND"])
def test_other_caches(mode):
    layer, tokens = Layer(), (TOKENS,) if mode == "TND" else (2, 3)
    options = {
        name: layer.given[name].view(*tokens, -1) for name in ("token_x", "rope_sin", "rope_cos")
    }
    if mode == "PA_BLK_BSND":
        options["cache_index"] = torch.tensor([[1], [0]])
        layer.slots = torch.tensor([BLOCK, BLOCK + 1, BLOCK + 2, 0, 1, 2])
    else:
        options |= {"kv_cache": torch.zeros(*tokens, 1, LATENT, dtype=BF16), "cache_index": None}
        options["kr_cache"] = torch.zeros(*tokens, 1, ROPE, dtype=BF16)
        layer.slots = torch.arange(TOKENS)
    *_, latent, rope = layer.run(torch_npu.npu_mla_prolog_v3_functional, cache_mode=mode, **options)
    assert not layer.caches[0].any()
    layer.caches = latent, rope
    for actual, expected in zip(layer.stored(), layer.expected()[2:4], strict=True):
        assert_near(actual, expected)


def test_padding_writes_nothing():
    layer = Layer()
    layer.run(cache_index=torch.full((TOKENS,), -1))
    assert not any(cache.any() for cache in layer.caches)


def test_the_key_alone_and_a_float8_cache_on_a_950():
    code = """
        kv, gamma = torch.randn(1, 1, 3, 576).bfloat16(), torch.rand(512).bfloat16()
        cos, slots = torch.ones(1, 1, 3, 64).bfloat16(), torch.tensor([5, 0, 17])
        ropes = torch.zeros(2, 16, 1, 64).bfloat16().npu()
        latents = torch.zeros(2, 16, 1, 512).to(torch.float8_e4m3fn).npu()
        inputs = [x.npu() for x in (kv, gamma, cos, cos * 0, slots)]
        rope, latent = torch_npu.npu_kv_rmsnorm_rope_cache_v2(
            *inputs, ropes, latents, c_kv_scale=torch.tensor([8.0]).npu(), cache_mode="PA")
        expected = torch.nn.functional.rms_norm(kv[0, 0, :, :512].double(), [512], gamma.double())
        stored = latents.cpu().double().view(32, 512)[slots] / 8
        torch.testing.assert_close(stored, expected, rtol=0.07, atol=1e-3)
        torch.testing.assert_close(latent.cpu().double()[0, 0], expected, rtol=0.01, atol=1e-3)
        pairs = kv[0, 0, :, 512:].view(3, 32, 2)
        assert torch.equal(ropes.cpu().view(32, 64)[slots], pairs.mT.flatten(1))

        cache = torch.zeros_like(ropes)
        result = torch_npu.npu_scatter_pa_cache(rope.view(3, 1, 64), slots.npu(), key_cache=cache)
        assert result is cache and torch.equal(cache, ropes)
    """
    run_python(code, ANYNPU_CHIP="950")
