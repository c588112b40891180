"""From a fused projection to rotated queries and filled caches."""

import pytest
import torch
from torch.nn.functional import rms_norm

import torch_npu
from operators.quantized import HALVES, assert_close, integers, on_npu, randn, scales, to_npu

pytestmark = pytest.mark.filterwarnings("ignore:.*chip rule .*-form")

INT8 = torch.int8


def rotated(heads, cos, sin):
    first, second = heads.chunk(2, -1)
    return heads * cos.double() + torch.cat([-second, first], -1) * sin.double()


@pytest.mark.parametrize("tokens", [(3, 2), (3,)])
@pytest.mark.parametrize("from_int32", [False, True])
def test_rope_and_int8_caches(tokens, from_int32):
    dtype, starts = torch.bfloat16, torch.tensor([0, 3, 1]).int()
    op, x, options = torch_npu.npu_rope_quant_kvcache, randn(*tokens, 56, dtype=dtype), {}
    exact = x.double()
    if from_int32:
        op, x = torch_npu.npu_dequant_rope_quant_kvcache, integers(*tokens, 56, dtype=torch.int32)
        options = {"weight_scale": scales(56), "activation_scale": scales(*tokens, size=1)}
        exact = x.double() * options["weight_scale"] * options["activation_scale"][..., None]
    cos, sin = randn(2, *tokens, 1, 8, dtype=dtype)
    caches, factors, offset = integers(2, 4, 5, 2, 8), scales(2, 16, size=40), randn(16) * 9
    query, key, value = exact.unflatten(-1, (7, 8)).split([3, 2, 2], -2)
    query, key = rotated(query, cos, sin), rotated(key, cos, sin)
    expected = caches.double()
    for item, start in enumerate(starts):
        rows = slice(start, start + x.numel() // 56 // 3)
        expected[0, item, rows] = key[item] * factors[0].view(2, 8) + offset.view(2, 8)
        expected[1, item, rows] = value[item] * factors[1].view(2, 8)

    given = to_npu([x, cos, sin, *caches, starts, *factors])
    results = op(*given, [24, 16, 16], offset_k=offset.npu(), kv_output=True, **to_npu(options))
    for result, right in zip(results, (query, key, value), strict=False):
        assert_close(result.cpu(), right, dtype)
    assert results[3] is given[3]
    assert_close(torch.stack(given[3:5]).cpu(), expected, INT8)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("quantized", "angles"), [(False, 3), (True, 1)])
def test_norms_rope_and_tiled_caches(dtype, quantized, angles):
    qkv, gammas = randn(6, 6 * 32, dtype=dtype), randn(2, 32, dtype=dtype)
    cos, sin = randn(2, 2 * angles, 32, dtype=dtype)
    slots, tile = torch.tensor([9, -1, 0, 3, 11, 4]), 32 if quantized else 16
    caches = [
        integers(3, heads * 32 // tile, 4, tile).to(INT8 if quantized else dtype)
        for heads in (2, 1)
    ]
    options = {"qkv_size": [2, 3, 6, 32], "head_nums": [3, 2, 1], "is_output_qkv": True}
    query, key, value = qkv.double().view(2, 3, 6, 32).split([3, 2, 1], 2)
    turn = cos.view(2, -1, 1, 32), sin.view(2, -1, 1, 32)
    query = rotated(rms_norm(query, [32], gammas[0].double(), 1e-6), *turn)
    key = rotated(rms_norm(key, [32], gammas[1].double(), 1e-6), *turn)
    stored = key, value
    if quantized:
        options |= {"k_scale": scales(2, 32), "v_scale": scales(1, 32), "k_offset": randn(2, 32)}
        stored = key / options["k_scale"] + options["k_offset"], value / options["v_scale"]

    given = [qkv, *gammas, cos, sin, slots, torch.zeros(6, 96, dtype=dtype), *caches]
    results = on_npu(torch_npu.npu_qkv_rms_norm_rope_cache_functional, *given, **options)
    for result, right in zip(results, (query, key, value, query), strict=False):
        assert_close(result, right.reshape(6, -1), dtype)
    for result, cache, rows in zip(results[4:], caches, stored, strict=True):
        expected = cache.double()
        for slot, row in zip(slots, rows.reshape(6, -1, tile), strict=True):
            if slot >= 0:
                expected[slot // 4, :, slot % 4] = row
        assert_close(result, expected, cache.dtype)

    given, options = to_npu((given, options | {"is_output_qkv": False}))
    assert torch_npu.npu_qkv_rms_norm_rope_cache(*given, **options) == (None, None, None)
    assert all(torch.equal(a.cpu(), b) for a, b in zip(given[6:], results[3:], strict=True))
