import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import torch_npu
from operators.quantized import assert_close, integers, on_npu, randn, to_npu
from operators.rowwise import interleave_rope, rms_norm

BLOCKS, BLOCK_SIZE = 5, 4
FRACTAL_NZ = 29


def tiled(cache):
    """From [blocks, block size, heads, head size]."""
    tile = 32 if cache.dtype == torch.int8 else 16
    return cache.flatten(2).unflatten(2, (-1, tile)).transpose(1, 2).contiguous()


def written(cache, slots, rows):
    flat = cache.flatten(0, 1).clone()
    for slot, row in zip(slots, rows, strict=True):
        if slot != -1:
            flat[slot] = row
    return flat.view(cache.shape)


def new_caches(dtype, *head_sizes):
    return [integers(BLOCKS, BLOCK_SIZE, 2, size).to(dtype) for size in head_sizes]


@pytest.mark.parametrize("name", ["_npu_reshape_and_cache", "npu_scatter_pa_kv_cache"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("sizes", "tiles"), [((64, 16), True), ((64, 16), False), ((3, 5), False)])
def test_writing_tokens(sizes, tiles, dtype, name):
    caches = new_caches(dtype, *sizes)
    tokens = integers(6, 2 * sum(sizes)).to(dtype)
    slots = torch.tensor([19, -1, 0, 2, 6, -1], dtype=torch.int32)
    rows = [part.unflatten(1, (2, -1)) for part in tokens.npu().split([2 * s for s in sizes], 1)]
    ours = [
        torch_npu.npu_format_cast(tiled(c).npu(), FRACTAL_NZ) if tiles else c.npu() for c in caches
    ]
    options = {} if tiles or name.startswith("_") else {"cache_mode": "Norm"}
    getattr(torch_npu, name)(*rows, *ours, slots.npu(), **options)
    for result, cache, part in zip(ours, caches, rows, strict=True):
        expected = written(cache, slots, part.cpu())
        assert torch.equal(result.cpu(), tiled(expected) if tiles else expected)


@pytest.mark.parametrize("axis", [1, -1])
def test_writing_to_caches_that_share_a_tensor(axis):
    caches, rows, slots = new_caches(torch.float16, 8, 8), randn(2, 3, 2, 8).half(), [7, 1, 18]
    both = torch.stack(caches, axis).npu()
    indices = torch.tensor(slots).npu()
    torch_npu.npu_scatter_pa_kv_cache(*rows.npu(), *both.unbind(axis), indices, cache_mode=None)
    expected = [written(cache, slots, part) for cache, part in zip(caches, rows, strict=True)]
    assert torch.equal(both.cpu(), torch.stack(expected, axis))


@pytest.mark.parametrize("cumulative", [False, True])
@pytest.mark.parametrize("offsets", [None, [5, 0, 3]])
def test_gather(offsets, cumulative):
    caches, lengths = new_caches(torch.float16, 16, 8), [6, 0, 9]
    tables = torch.randint(BLOCKS, (3, 3), dtype=torch.int32)
    outputs = [torch.full((16, 2, size), 0.5).half().npu() for size in (16, 8)]
    torch_npu.npu_gather_pa_kv_cache(
        *to_npu((*caches, tables, torch.tensor([0, 6, 6, 15] if cumulative else lengths).int())),
        *outputs,
        seq_offset=offsets and torch.tensor(offsets).int().npu(),
        is_seq_lens_cumsum=cumulative,
    )
    for output, cache in zip(outputs, caches, strict=True):
        items = zip(tables, offsets or [0] * 3, lengths, strict=True)
        rows = [
            cache[table[at // BLOCK_SIZE :]].flatten(0, 1)[:count] for table, at, count in items
        ]
        assert torch.equal(output[:15].cpu(), torch.cat(rows))
        assert (output[15] == 0.5).all()


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize(
    ("mode", "index", "slots"),
    [
        ("Norm", [[1, 0, 3], [2, -1, 0]], [1, 0, 3, 6, -1, 4]),
        ("PA", [7, 0, 3, -1, 4, 2], [7, 0, 3, -1, 4, 2]),
        ("PA_NZ", [7, 0, 3, -1, 4, 5], [7, 0, 3, -1, 4, 5]),
        ("PA_BLK_BNSD", [4, 0], [4, 5, 6, 0, 1, 2]),
        ("PA_BLK_NZ", [-1, 4], [-1, -1, -1, 4, 5, 6]),
    ],
)
def test_kv_rmsnorm_rope_cache(mode, index, slots, quantized):
    inputs = randn(2, 1, 3, 576).half(), randn(512).half(), *randn(2, 2, 1, 3, 64).half()
    kv, gamma, cos, sin = (tensor.double() for tensor in inputs)
    exact = interleave_rope(kv[..., 512:], cos, sin), rms_norm(kv[..., :512], gamma, 0.1)[0]
    dtype = torch.int8 if quantized else torch.float16
    shape = (2, 1, BLOCK_SIZE) if mode == "Norm" else (2, BLOCK_SIZE, 1)
    caches = [torch.ones(*shape, width, dtype=dtype).npu() for width in (64, 512)]
    scales = [40 * torch.rand(width) if quantized else None for width in (64, 512)]
    results = torch_npu.npu_kv_rmsnorm_rope_cache(
        *to_npu((*inputs, torch.tensor(index))),
        *caches,
        **to_npu({"k_rope_scale": scales[0], "c_kv_scale": scales[1]}),
        epsilon=0.1,
        cache_mode=mode,
        is_output_kv=True,
    )
    for i, (cache, values, scale) in enumerate(zip(caches, exact, scales, strict=True)):
        assert results[i] is cache
        assert_close(results[2 + i].cpu(), values, torch.float16)
        rows = values.flatten(0, 2) * (scale if quantized else 1)
        expected = written(torch.ones(2, BLOCK_SIZE, rows.shape[1]).double(), slots, rows)
        if mode.endswith("NZ"):
            expected = expected.unflatten(2, (-1, 32 if quantized else 16)).transpose(1, 2)
        assert_close(cache.cpu(), expected.reshape(cache.shape), dtype)


@hypothesis.given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_scatter_nd_update(shape, data):
    axes = data.draw(st.integers(1, len(shape)))
    place = st.tuples(*(st.integers(-1, size - 1) for size in shape[:axes]))
    places = data.draw(st.lists(place, unique=True, max_size=6))
    before, updates = randn(*shape), randn(len(places), *shape[axes:])
    expected = before.clone()
    for at, update in zip(places, updates, strict=True):
        if -1 not in at:
            expected[at] = update

    dtype = data.draw(st.sampled_from([torch.int32, torch.int64]))
    x, *others = to_npu((before, torch.tensor(places, dtype=dtype).view(-1, axes), updates))
    assert torch.equal(torch_npu.npu_scatter_nd_update(x, *others).cpu(), expected)
    assert torch.equal(x.cpu(), before)
    assert torch_npu.npu_scatter_nd_update_(x, *others) is x
    assert torch.equal(x.cpu(), expected)


@pytest.mark.parametrize("axis", [1, -2, -1])
@pytest.mark.parametrize("indices", [[3, 0], [-1, 2], [[2, 1], [0, 3]], [[-1, 1], [1, -1]]])
def test_scatter_update(indices, axis):
    before = randn(3, 5, 5, 5).half()
    updates = randn(2, 5, 5, 5).half().narrow(axis, 0, 2)
    expected = before.clone()
    for i, index in enumerate(indices):
        item, start = index if isinstance(index, list) else (i, index)
        if -1 not in (item, start):
            expected.narrow(axis, start, 2)[item] = updates[i]
    x, *others = to_npu((before, torch.tensor(indices), updates, axis))
    assert torch.equal(torch_npu.scatter_update(x, *others).cpu(), expected)
    assert torch.equal(x.cpu(), before)
    assert torch_npu.scatter_update_(x, *others) is x
    assert torch.equal(x.cpu(), expected)


def test_autograd_notices_a_write():
    cache, weight = randn(1, 2, 1, 4).npu(), randn(4).npu().requires_grad_()
    loss = (cache * weight).sum()
    row, slot = cache[0, :1].clone(), torch.tensor([1]).int().npu()
    torch_npu._npu_reshape_and_cache(row, row, cache, cache.clone(), slot)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def scatter(rows, cache, slots, **options):
    torch_npu.npu_scatter_pa_kv_cache(rows, rows, cache, cache.clone(), slots, **options)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("key_cache must have shape", scatter),
        ("key_cache must be float32", lambda r, c, s: scatter(r, c.half(), s, cache_mode=None)),
        ("slot_mapping", lambda r, c, s: scatter(r, c, s[:1], cache_mode=None)),
        ("cache_mode", lambda r, c, s: scatter(r, c, s, cache_mode="PA")),
        ("compress_lens", lambda r, c, s: scatter(r, c, s, compress_lens=s)),
        ("expanded", lambda r, c, s: scatter(r, c[:1].expand_as(c), s, cache_mode=None)),
        ("slot_indices", lambda r, c, s: torch_npu._npu_reshape_and_cache(r, r, c, c.clone(), s)),
        ("updates", lambda r, c, s: torch_npu.npu_scatter_nd_update(c, s[:, None], r)),
        ("axis", lambda r, c, s: torch_npu.scatter_update(r, s, r, 0)),
        ("updates", lambda r, c, s: torch_npu.scatter_update(r[:, :1], s, r, 1)),
    ],
)
def test_refusals(message, call):
    with pytest.raises(RuntimeError, match=message):
        on_npu(call, randn(3, 2, 8), randn(BLOCKS, BLOCK_SIZE, 2, 8), torch.arange(3))
