import functools

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

import torch_npu
from operators.quantized import FLOATS, assert_close, fast_gelu, on_npu, randn
from operators.rowwise import WIDTHS, compare, misaligned


def swiglu(x, dim=-1):
    a, b = x.chunk(2, dim)
    return F.silu(a) * b


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", WIDTHS)
def test_swiglu(width, dtype):
    compare(torch_npu.npu_swiglu, swiglu, 3 * randn(5, 2 * width, dtype=dtype))


@hypothesis.given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.data())
def test_swiglu_along_any_axis(shape, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    shape[dim] *= 2
    x = misaligned(randn(*shape))
    compare(lambda x: torch_npu.npu_swiglu(x, dim), lambda x: swiglu(x, dim), x)


def test_swiglu_is_exact_far_from_zero():
    a = torch.cat((torch.linspace(-80, 100, 999), torch.tensor([-3e38, -200, 3e38, torch.nan])))
    x = torch.stack((a, torch.ones_like(a)))
    y = on_npu(torch_npu.npu_swiglu, x, 0)
    torch.testing.assert_close(
        y.double(), swiglu(x.double(), 0), rtol=2e-5, atol=1e-37, equal_nan=True
    )


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_swiglu_of_nothing(shape):
    compare(torch_npu.npu_swiglu, swiglu, randn(*shape))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("dim", "approximate", "left"), [(-1, 1, False), (0, 0, True)])
def test_geglu(dim, approximate, left, dtype):
    def formula(x):
        a, b = x.chunk(2, dim)[:: -1 if left else 1]
        gate = F.gelu(b, approximate=["none", "tanh"][approximate])
        return a * gate, gate

    x = randn(38, 6, dtype=dtype).T
    compare(lambda x: torch_npu.npu_geglu(x, dim, approximate, left), formula, x, roundings=2)


def test_geglu_grad_takes_the_gate():
    x, dy = randn(3, 8), randn(3, 4)
    gate = functools.partial(F.gelu, approximate="tanh")
    exact = torch.func.vjp(lambda x: x[:, :4] * gate(x[:, 4:]), x.double())[1](dy.double())[0]
    assert_close(on_npu(torch_npu.npu_geglu_grad, dy, x, gate(x[:, 4:])), exact, x.dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("interleaved", [False, True])
def test_clipped_swiglu(interleaved, dtype):
    x = 3 * randn(2, 4, 20, dtype=dtype)
    rows = x.double().view(8, 20)
    a, b = (rows[:, ::2], rows[:, 1::2]) if interleaved else rows.chunk(2, -1)
    exact = a.clamp(max=2) * torch.sigmoid(0.7 * a.clamp(max=2)) * (b.clamp(-2, 2) + 1.2)
    options = {"alpha": 0.7, "limit": 2.0, "bias": 1.2, "interleaved": interleaved}
    assert_close(on_npu(torch_npu.npu_clipped_swiglu, x, **options), exact.view(2, 4, 10), dtype)
    exact[5:] = 0
    y = on_npu(torch_npu.npu_clipped_swiglu, x, group_index=torch.tensor([2, 3]), **options)
    assert_close(y, exact.view(2, 4, 10), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("op", "backward", "formula", "options"),
    [
        (torch_npu.fast_gelu, torch_npu.npu_fast_gelu_backward, fast_gelu, {}),
        (torch_npu.npu_fast_gelu, torch_npu.npu_fast_gelu_backward, fast_gelu, {}),
        (torch_npu.npu_silu, torch_npu.npu_silu_backward, F.silu, {}),
        (torch_npu.npu_gelu, torch_npu.npu_gelu_backward, F.gelu, {}),
        (torch_npu.npu_gelu, torch_npu.npu_gelu_backward, F.gelu, {"approximate": "tanh"}),
    ],
)
def test_elementwise(op, backward, formula, options, dtype):
    op, formula = (functools.partial(f, **options) for f in (op, formula))
    x, dy = randn(2, 33, 5, dtype=dtype).mT
    compare(op, formula, x)

    saved = (x, formula(x)) if formula.func is F.silu else (x,)
    exact = torch.func.vjp(formula, x.double())[1](dy.double())[0]
    assert_close(on_npu(backward, dy, *saved, **options), exact, dtype)


def test_silu_in_place():
    x = randn(9)
    written = x.npu()
    assert torch_npu.npu_silu_(written) is written
    assert_close(written.cpu(), F.silu(x.double()), x.dtype)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("must be on the npu", lambda x: torch_npu.npu_swiglu(x.cpu())),
        ("must be on the npu", lambda x: torch_npu.npu_geglu(x.cpu())),
        ("must be on the npu", lambda x: torch_npu.npu_gelu(x.cpu())),
        ("even size", lambda x: torch_npu.npu_swiglu(x, 0)),
        ("even size", lambda x: torch_npu.npu_geglu(x, 0)),
        ("dim must be an axis", lambda x: torch_npu.npu_swiglu(x, 2)),
        ("float32", lambda x: torch_npu.npu_swiglu(x.int())),
        ("grad_output must have shape", lambda x: torch_npu.npu_swiglu_backward(x, x)),
        ("approximate", lambda x: torch_npu.npu_geglu(x, -1, 2)),
        ("approximate", lambda x: torch_npu.npu_gelu(x, approximate="fast")),
        ("group_index", lambda x: torch_npu.npu_clipped_swiglu(x, group_index=x[0].int())),
    ],
)
def test_refusals(message, call):
    with pytest.raises(RuntimeError, match=message):
        call(randn(3, 8).npu())
