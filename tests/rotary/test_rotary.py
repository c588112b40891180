import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import torch_npu
from operators.quantized import FLOATS, assert_close, on_npu, randn
from operators.rowwise import compare, interleave_rope, misaligned, rope
from support import run_python

MODES = ["half", "interleave"]


def compare_rotary_mul(x, cos, sin, mode):
    compare(
        lambda *inputs: torch_npu.npu_rotary_mul(*inputs, mode),
        lambda *inputs: rope(*inputs, mode),
        *(x, cos, sin),
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("width", [2, 8, 16, 38, 128, 894])
def test_rotary_mul(width, mode, dtype):
    cos, sin = randn(2, 1, 7, 1, width, dtype=dtype)
    compare_rotary_mul(randn(2, 7, 5, width, dtype=dtype), cos, sin, mode)
    compare_rotary_mul(misaligned(randn(1, 7, 1, width, dtype=dtype)), cos, sin, mode)


@hypothesis.given(st.lists(st.integers(0, 9), min_size=2, max_size=3), st.data())
def test_rotary_mul_with_any_layout_and_broadcast(outer, data):
    width = data.draw(st.sampled_from([6, 16]))
    order = data.draw(st.permutations(range(len(outer) + 1)))
    x = torch.empty_permuted((*outer, width), order).normal_()
    cos, sin = randn(2, *[data.draw(st.sampled_from([1, size])) for size in outer], width)
    hypothesis.assume(len(outer) == 2 or outer[0] * outer[1] <= 8 * outer[2] or cos.shape[2] < 2)
    compare_rotary_mul(x, cos, sin, data.draw(st.sampled_from(MODES)))


def test_rotary_mul_backward_fills_all_three_gradients():
    (dy, x), angles = randn(2, 3, 4, 16), randn(2, 1, 4, 16)
    exact = torch.func.vjp(rope, x.double(), *angles.double())[1](dy.double())
    grads = on_npu(torch_npu.npu_rotary_mul_backward, dy, x, *angles)
    for grad, expected in zip(grads, exact, strict=True):
        assert_close(grad, expected, x.dtype)


def test_rotary_mul_casts_constant_angles_to_the_dtype_of_x():
    cos, sin = randn(2, 1, 4, 16)
    rounded = cos.bfloat16().double(), sin.bfloat16().double()
    x = randn(3, 4, 16, dtype=torch.bfloat16)
    compare(
        lambda x: torch_npu.npu_rotary_mul(x, cos.npu(), sin.npu()), lambda x: rope(x, *rounded), x
    )


def test_rotary_mul_beyond_the_limits_warns():
    inputs = randn(2, 3, 4, 1024), randn(4, 1024), randn(3, 1, 1024)
    with pytest.warns(UserWarning, match="rotary-shape"):
        torch_npu.npu_rotary_mul(*(x.npu() for x in inputs))
    compare_rotary_mul(*inputs, "half")


def test_ascends_gradient_takes_no_rotate_matrix():
    x, cos, sin, dy = randn(4, 2, 3, 8)
    matrix = randn(8, 8)
    leaf = x.npu().requires_grad_()
    y = torch_npu.npu_rotary_mul(leaf, cos.npu(), sin.npu(), "half", matrix.npu())
    assert_close(y.detach().cpu(), x.double() * cos + x.double() @ matrix.double() * sin, x.dtype)
    with pytest.raises(RuntimeError, match="rotate-matrix-grad"):
        y.backward(dy.npu())

    halves = rope(torch.eye(8), torch.zeros(8), torch.ones(8)).float()
    torch_npu.npu_rotary_mul(leaf, cos.npu(), sin.npu(), "half", halves.npu()).backward(dy.npu())
    by_mode = torch.func.vjp(lambda x: rope(x, cos, sin), x.double())[1](dy.double())[0]
    assert_close(leaf.grad.cpu(), by_mode, x.dtype)
    run_python(
        """
        x, matrix = torch.ones(1, 1, 2).npu().requires_grad_(), torch.tensor([[1., 2], [3, 4]])
        torch_npu.npu_rotary_mul(x, x.detach(), x.detach(), "half", matrix.npu()).sum().backward()
        assert x.grad.flatten().tolist() == [4, 8]
        """,
        ANYNPU_RULES="off",
    )


@pytest.mark.filterwarnings("ignore:.*rotary-pos-emb-form")
@pytest.mark.parametrize("mode", [*MODES, "quarter"])
@pytest.mark.parametrize(("layout", "axis"), [("BSND", 2), ("SBND", 2), ("BNSD", 1), ("TND", 1)])
def test_apply_rotary_pos_emb_overwrites_views(layout, axis, mode):
    shape = [3] * (len(layout) - 1) + [64]
    cos, sin = randn(2, *shape, dtype=torch.float16).narrow(axis + 1, 0, 1)
    shape[axis] = 9
    before = randn(*shape, dtype=torch.float16)
    qkv = before.npu()
    query, key, _ = qkv.split([5, 2, 2], axis)
    results = torch_npu.npu_apply_rotary_pos_emb(query, key, cos.npu(), sin.npu(), layout, mode)
    assert results[0] is query and results[1] is key
    turned, kept = before.double().split([7, 2], axis)
    assert_close(qkv.cpu(), torch.cat((rope(turned, cos, sin, mode), kept), axis), before.dtype)


def test_a_bad_key_leaves_the_query_alone():
    before, angle = randn(2, 3, 1, 64), randn(2, 3, 1, 64).npu()
    query = before.npu()
    with pytest.raises(RuntimeError, match="broadcast"):
        torch_npu.npu_apply_rotary_pos_emb(query, randn(2, 4, 1, 64).npu(), angle, angle)
    assert torch.equal(query.cpu(), before)


@pytest.mark.parametrize("length", [1, 5])
def test_interleave_rope(length):
    inputs = randn(2, 3, 5, 64).half(), *randn(2, 2, 1, length, 64).half()
    compare(torch_npu.npu_interleave_rope, interleave_rope, *inputs, differentiable=0)


def rope_of_heads(x, angles, head_size, mode):
    """`angles` has a row of cosines and then sines for each token."""
    cos, sin = (
        (part.repeat(1, 2) if mode == "half" else part.repeat_interleave(2, 1))[:, None]
        for part in angles.double().chunk(2, 1)
    )
    heads, width = x.double().reshape(len(x), -1, head_size), angles.shape[1]
    return torch.cat((rope(heads[..., :width], cos, sin, mode), heads[..., width:]), -1).view(
        x.shape
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("section", "cache_mode", "sources"),
    [
        (None, "default", None),
        ([0, 0, 0], "interleave", None),
        ([4, 2, 2], "default", [0, 0, 0, 0, 1, 1, 2, 2]),
        ([1, 2, 2, 3], "default", [0, 1, 1, 2, 2, 3, 3, 3]),
        ([4, 2, 2], "interleave", [0, 1, 2, 0, 1, 2, 0, 0]),
    ],
)
def test_mrope(section, cache_mode, sources, mode):
    query, key, cache = randn(5, 96), randn(5, 32), randn(20, 16)
    positions = torch.randint(20, (len(section), 5) if sources else (5,))
    angles = cache.gather(0, positions[sources * 2].T) if sources else cache[positions]
    options = {"mrope_section": section, "rotary_mode": mode, "cache_mode": cache_mode}
    results = on_npu(torch_npu.npu_mrope, positions, query, key, cache, 32, **options)
    for result, x in zip(results, (query, key), strict=True):
        assert_close(result, rope_of_heads(x, angles, 32, mode), x.dtype)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_mrope_of_whole_heads_in_a_projection(dtype, mode):
    qkv, cache = randn(70, 11 * 128, dtype=dtype), randn(99, 128, dtype=dtype)
    positions, (query, key, _) = torch.randint(99, (70,)), qkv.npu().split([896, 256, 256], 1)
    results = torch_npu.npu_mrope(positions.npu(), query, key, cache.npu(), 128, rotary_mode=mode)
    exact = rope_of_heads(qkv[:, :1152], cache[positions], 128, mode)
    assert_close(torch.cat(results, 1).cpu(), exact, dtype)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("transposed", [False, True])
def test_rotary_embedding_in_place(transposed, mode):
    before, cache = randn(128, 6).T if transposed else randn(6, 128), randn(20, 32)
    positions, qkv = torch.randint(20, (6,)), before.npu()
    query, key, _ = qkv.split([64, 32, 32], 1)
    torch_npu._npu_rotary_embedding(positions.npu(), query, key, 32, cache.npu(), mode == "half")
    turned = rope_of_heads(before[:, :96], cache[positions], 32, mode)
    assert_close(qkv.cpu(), torch.cat((turned, before[:, 96:]), 1), before.dtype)


@pytest.mark.parametrize("width", [8, 16])
def test_no_gradient_passes_through_a_rotation_in_place(width):
    qkv = 2 * randn(2, width).npu().requires_grad_()
    query, key, cache = qkv[:, :8] if width > 8 else qkv, randn(2, 8).npu(), randn(2, 8).npu()
    torch_npu._npu_rotary_embedding(torch.arange(2).npu(), query, key, 8, cache, True)
    with pytest.raises(RuntimeError, match="not implemented"):
        query.sum().backward()


def mrope(x, positions, **options):
    return torch_npu.npu_mrope(torch.tensor(positions).npu(), x[0], x[0], x[0], 8, **options)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("half or interleave", lambda x: torch_npu.npu_rotary_mul(x, x, x, "quarter")),
        ("3-D to 4-D", lambda x: torch_npu.npu_rotary_mul(x[0], x[0], x[0])),
        ("multiple of 2", lambda x: torch_npu.npu_rotary_mul(*[x[..., :3]] * 3)),
        ("r1 must have the last axis", lambda x: torch_npu.npu_rotary_mul(x, x[..., :4], x)),
        ("broadcast", lambda x: torch_npu.npu_rotary_mul(x[:1], x, x)),
        ("must be on the npu", lambda x: torch_npu.npu_rotary_mul(x, x, x.cpu())),
        ("rotate must have shape", lambda x: torch_npu.npu_rotary_mul(x, x, x, "half", x[0])),
        ("head axis", lambda x: torch_npu.npu_apply_rotary_pos_emb(x + 0, x + 0, x, x, "TND")),
        ("half or interleave", lambda x: mrope(x, [0, 1], rotary_mode="interleaved")),
        ("cache_mode", lambda x: mrope(x, [0, 1], cache_mode="other")),
        ("add up", lambda x: mrope(x, [[0, 1]] * 3, mrope_section=[1, 1, 1])),
        ("a row for each position", lambda x: mrope(x, [0])),
    ],
)
def test_refusals(message, call):
    with pytest.raises(RuntimeError, match=message):
        call(randn(3, 2, 8).npu())
