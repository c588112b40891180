"""Kernels in triton-ascend's dialect against PyTorch on the CPU, with blocks of any size."""

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.language.extra.cann import extension, libdevice
from triton.language.math import tanh

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def run(kernel, shape, dtype, *arguments, grid=(1,), **keywords):
    """The kernel's first argument is its result."""
    result = torch.zeros(shape, dtype=dtype, device="npu")
    moved = [x.npu() if torch.is_tensor(x) else x for x in arguments]
    kernel[grid](result, *moved, **keywords)
    return result.cpu()


@triton.jit
def tile(pointer, M: tl.constexpr, N: tl.constexpr):
    return pointer + tl.arange(0, M)[:, None] * N + tl.arange(0, N)[None, :]


@triton.jit
def mapped(out, x, y, f: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    result = f(tl.load(tile(x, M, N)), tl.load(tile(y, M, N)))
    tl.store(out + tl.arange(0, result.numel), result.ravel())


def check(function, reference, x, y=None, **tolerances):
    y = x if y is None else y
    expected = reference(x, y)
    actual = run(mapped, expected.shape, expected.dtype, x, y, function, *x.shape)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


@triton.jit
def arithmetic(x, y):
    return tl.where(x > y, (x + y) * y - x, x * 3)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8, torch.uint8, torch.int16, torch.int64])
def test_arithmetic_is_that_of_the_dtype(dtype):
    x, y = (torch.rand(2, 5, 37) * 100).to(dtype)
    expected = torch.where(x > y, (x + y) * y - x, x * 3)
    actual = run(mapped, x.shape, dtype, x, y, arithmetic, 5, 37, enable_fp_fusion=False)
    assert torch.equal(actual, expected)


@triton.jit
def division(x, y):
    return tl.join(x // y, x % y) + (x >> 2)[:, :, None]


def test_integer_division_rounds_towards_zero():
    x, y = (
        torch.randint(-99, 99, (3, 7)),
        torch.randint(1, 9, (3, 7)) * torch.tensor([[1], [-1], [1]]),
    )

    def reference(x, y):
        return torch.stack([x.div(y, rounding_mode="trunc"), x.fmod(y)], -1) + (x >> 2)[..., None]

    check(division, reference, x, y)


@triton.jit
def through(out, x, dtype: tl.constexpr, mode: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, tl.load(x + at).to(dtype, overflow_mode=mode).to(tl.float32))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(tl.bfloat16, torch.bfloat16), (tl.float8e5, torch.float8_e5m2), (tl.int16, torch.int16)],
)
def test_casts_round_as_pytorch_does(ours, theirs):
    x = torch.randn(1000) * 300
    assert torch.equal(run(through, 1000, x.dtype, x, ours, None, 1000), x.to(theirs).float())


@pytest.mark.parametrize("x", [torch.tensor([-300, 5, 300]), torch.tensor([-300.5, 5.5, 1e20])])
def test_a_cast_can_saturate(x):
    assert run(through, 3, torch.float32, x, tl.int8, "saturate", 3).tolist() == [-128, 5, 127]


@triton.jit
def half_mathematics(x, y):
    return tl.exp(x) + tl.sqrt(tl.abs(y)) + tl.sigmoid(x) + tanh(y) + tl.cdiv(7, 2)


@pytest.mark.parametrize("dtype", FLOATS)
def test_mathematics_takes_every_float(dtype):
    def reference(x, y):
        return x.exp() + y.abs().sqrt() + x.sigmoid() + y.tanh() + 4

    tolerance = 4 * torch.finfo(dtype).eps + 1e-5
    check(half_mathematics, reference, *torch.randn(2, 3, 50).to(dtype), rtol=tolerance, atol=0)


UNARY = {
    name: getattr(torch, name)
    for name in """acos asin asinh atan atanh cosh erfinv expm1 isinf isnan lgamma log1p reciprocal
    relu signbit sinh tan tanh trunc""".split()  # noqa: SIM905
} | {
    "acosh": torch.acosh,
    "log10": torch.log10,
    "cyl_bessel_i0": torch.i0,
    "isfinited": torch.isfinite,
    "nearbyint": torch.round,
    "round": lambda x: (x.abs() + 0.5).floor() * x.sign(),
    "gamma": lambda x: x.lgamma().exp() * x.sign(),
    "ilogb": lambda x: x.abs().log2().floor(),
}
BINARY = {n: getattr(torch, n) for n in ("atan2", "copysign", "fmod", "hypot", "nextafter", "pow")}
ALL_FUNCTIONS = tl.constexpr(tuple(getattr(libdevice, name) for name in [*UNARY, *BINARY]))


@triton.jit
def every_function(out, x, y, UNARY: tl.constexpr, ALL: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    for i in tl.static_range(UNARY):
        tl.store(out + i * N + at, ALL_FUNCTIONS[i](tl.load(x + at)))
    for i in tl.static_range(UNARY, ALL):
        tl.store(out + i * N + at, ALL_FUNCTIONS[i](tl.load(x + at), tl.load(y + at)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_libdevice(dtype):
    x = torch.tensor([-0.9, -0.5, -0.1, 0.3, 0.5, 0.75, 1.5, 2.5, 7.0]).to(dtype)
    y, count = x.flip(0), len(UNARY) + len(BINARY)
    rows = run(every_function, (count, 9), dtype, x, y, len(UNARY), count, 9)
    expected = {name: f(x.double()).to(dtype) for name, f in UNARY.items()}
    expected |= {name: f(x, y) for name, f in BINARY.items()}
    torch.testing.assert_close(dict(zip(expected, rows, strict=True)), expected, equal_nan=True)
    assert torch.equal(rows[-2], expected["nextafter"])


@triton.jit
def affine(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def reductions(x, y):
    return tl.sum(x, 1) + tl.max(x, 1) * 2 - x.min(1) * 3 + tl.argmax(y, 1) + tl.sum(y)


@triton.jit
def scans(x, y):
    _, recurrence = tl.associative_scan((x, y), 1, affine)
    return recurrence + tl.cumsum(x, 0, reverse=True)


@settings(max_examples=5)
@given(st.integers(1, 9), st.integers(1, 70))
def test_reductions_and_scans(rows, columns):
    x, y = torch.randint(-2, 3, (2, rows, columns))
    check(
        reductions,
        lambda x, y: x.sum(1) + x.amax(1) * 2 - x.amin(1) * 3 + y.argmax(1) + y.sum(),
        x,
        y,
    )
    recurrence = y.clone()
    for i in range(1, columns):
        recurrence[:, i] += recurrence[:, i - 1] * x[:, i]
    check(scans, lambda x, _: recurrence + x.flip(0).cumsum(0).flip(0), x, y)


@triton.jit
def both_maxima(x, y):
    return tl.join(tl.max(x, 1), tl.max(x, 1, propagate_nan=True))


def test_a_maximum_passes_nan_on_only_if_asked():
    x = torch.tensor([[1, torch.nan, 3], [4, 6, 5]])
    check(both_maxima, lambda *_: torch.tensor([[3, torch.nan], [6, 6]]), x)


@triton.jit
def product(x, y):
    return tl.dot(x, y.T)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
def test_dot_keeps_full_precision(dtype):
    x, y = (torch.randn(2, 20, 40) * 20).to(dtype)
    result = torch.int32 if dtype is torch.int8 else torch.float32
    check(product, lambda x, y: (x.double() @ y.double().T).to(result), x, y, rtol=1e-5, atol=1e-2)


@triton.jit
def scaled_product(x, y):
    exponents = (tl.arange(0, 16)[:, None] % 3 - tl.arange(0, 2)[None, :]).to(tl.int8)
    return tl.dot_scaled(x, exponents, "bf16", y.T, None, "bf16")


def test_a_scaled_dot_takes_exponents():
    x, y = torch.randint(-9, 9, (2, 16, 64)).bfloat16()
    scales = 2.0 ** (torch.arange(16)[:, None] % 3 - torch.arange(64) // 32)
    check(scaled_product, lambda x, y: (x * scales) @ y.float().T, x, y)


@triton.jit
def slices(x, y):
    row = extension.get_element(y, (1, 2)).to(tl.int32)
    part = extension.extract_slice(x, (row, 1), (2, 3), (1, 2))
    extension.compile_hint(part, "a_hint")
    extension.multibuffer(part, 2)
    with extension.scope(core_mode="vector"):
        whole = extension.insert_slice(y, part, (0, row), (2, 3), (2, 1))
    return extension.flip(whole, 0).reshape(7, 5).T


def test_slices():
    x, y = torch.randn(2, 5, 7)
    y[1, 2] = 3
    expected = y.clone()
    expected[0:4:2, 3:6] = x[3:5, 1:7:2]
    check(slices, lambda *_: expected.flip(0).reshape(7, 5).T, x, y)


@triton.jit
def collect_rows(out, x):
    program, start = tl.program_id(0), tl.full((5, 3), -1, tl.float32)
    block = start
    for i in range(program + 1):
        row = tl.load(x + i * 3 + tl.arange(0, 3))[None, :]
        block = extension.insert_slice(block, row, (program - i, 0), (1, 3), (1, 1))
    tl.store(tile(out + program * 15, 5, 3), block + start)


def test_a_loop_fills_a_block_row_by_row():
    x, expected = torch.randn(4, 3), -torch.ones(4, 5, 3)
    for program in range(4):
        expected[program, : program + 1] = x[: program + 1].flip(0)
    assert torch.equal(run(collect_rows, (4, 5, 3), x.dtype, x, grid=(4,)), expected - 1)


@triton.jit
def sorted_rows(x, y):
    return tl.cat(extension.sort(x, descending=True).ravel(), y.ravel(), can_reorder=True)


@pytest.mark.filterwarnings("ignore:.*is interpreted")
def test_sort_and_cat():
    x, y = torch.randn(2, 3, 11)
    check(sorted_rows, lambda x, y: torch.cat([x.sort(descending=True)[0], y]).ravel(), x, y)


@triton.jit
def select_rows(out, x, index, N: tl.constexpr):
    rows = tl.load(index + tl.arange(0, 3))
    chosen = extension.index_select_simd(x, 0, rows, (6, N), (-1, 2), (-1, 5))
    tl.store(tile(out, 3, 5), chosen)


def test_index_select():
    x, index = torch.randn(6, 9), torch.tensor([4, 0, 4])
    assert torch.equal(run(select_rows, (3, 5), x.dtype, x, index, 9), x[index, 2:7])


@triton.jit
def count_values(x, y):
    return tl.histogram(x.ravel(), 5) + tl.gather(y.ravel(), tl.arange(0, 5) * 2, 0)


def test_histogram_and_gather():
    x, y = torch.randint(0, 5, (2, 3, 7), dtype=torch.int32)
    check(count_values, lambda x, y: x.ravel().bincount(minlength=5).int() + y.ravel()[:10:2], x, y)


@triton.jit
def transposed_copy(out, x, M, N, BLOCK: tl.constexpr):
    first = tl.program_id(0) * BLOCK
    source = tl.make_block_ptr(x, (M, N), (N, 1), (first, 0), (BLOCK, BLOCK), (1, 0))
    target = tl.make_block_ptr(out, (N, M), (M, 1), (0, first), (BLOCK, BLOCK), (1, 0))
    for _ in extension.parallel(0, N, BLOCK, bind_sub_block=True):
        block = tl.load(source, boundary_check=(0, 1))
        tl.store(target, block.T.to(target.dtype.element_ty), boundary_check=(0, 1))
        source, target = tl.advance(source, (0, BLOCK)), target.advance((BLOCK, 0))


def test_block_pointers():
    x = torch.randn(50, 70)
    assert torch.equal(
        run(transposed_copy, (70, 50), torch.half, x, 50, 70, 24, grid=(3,)), x.T.half()
    )


@triton.jit
def collatz_steps(n):
    if n == 1:
        return 0
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@triton.jit
def diverging(out, x):
    program = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)
    n = tl.load(x + program)
    if n % 5 == 0:
        return
    total = tl.zeros((3,), tl.int32)
    for i in range(n, 0, -2):
        if i % 3 == 0:
            total += tl.arange(0, 3) * i
        else:
            total -= 1
    tl.store(out + 3 * program + tl.arange(0, 3), total + collatz_steps(n))


@settings(max_examples=10)
@given(st.lists(st.integers(1, 30), min_size=12, max_size=12))
def test_each_program_goes_its_own_way(numbers):
    def reference(n):
        total = sum(torch.arange(3) * i if i % 3 == 0 else -torch.ones(3) for i in range(n, 0, -2))
        steps, m = 0, n
        while m != 1:
            steps, m = steps + 1, 3 * m + 1 if m % 2 else m // 2
        return (total + steps).int() * (n % 5 != 0)

    actual = run(diverging, (12, 3), torch.int32, torch.tensor(numbers).int(), grid=(4, 3))
    assert torch.equal(actual, torch.stack([reference(n) for n in numbers]))


@triton.jit
def scatter(out, index, x, KIND: tl.constexpr):
    at = tl.program_id(0) * 10 + tl.arange(0, 10)
    if KIND == "sum":
        tl.atomic_add(out + tl.load(index + at), tl.load(x + at))
    else:
        tl.atomic_max(out + tl.load(index + at), tl.load(x + at))


@pytest.mark.filterwarnings("ignore:.*is interpreted")
@pytest.mark.parametrize("kind", ["sum", "amax"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_atomic_operations_lose_no_update(kind, dtype):
    index, x = torch.randint(0, 7, (60,)), torch.randint(-5, 6, (60,)).to(dtype)
    expected = torch.zeros(7, dtype=dtype).scatter_reduce(0, index, x, kind)
    assert torch.equal(run(scatter, 7, dtype, index, x, kind, grid=(6,)), expected)


@triton.jit
def locked(out, lock):
    ticket = tl.atomic_add(lock + 1, 1)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(out, tl.load(out, volatile=True) + ticket)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_programs_can_take_a_lock():
    assert run(locked, 1, torch.int32, torch.zeros(2, dtype=torch.int32), grid=(20,)) == 190


@triton.jit
def strided_copy(out, x, rows, columns, stride, step, M: tl.constexpr, N: tl.constexpr):
    row, column = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    wanted = (row < rows) & (column < columns - row % 2)
    block = tl.load(x + row * stride + column * step, wanted, other=-1, care_padding=False)
    tl.store(out + row * columns + column, block, (row < rows) & (column < columns - row // 4 % 2))


@settings(max_examples=20)
@given(st.integers(2, 90), st.integers(2, 200), st.integers(1, 2))
def test_masked_rows_at_the_end_of_a_tensor(rows, columns, step):
    x = torch.randn(rows, columns * step)
    expected = x[:, ::step].clone()
    expected[1::2, -1] = -1
    expected[torch.arange(rows) // 4 % 2 == 1, -1] = 0
    sizes = rows, columns, columns * step, step, 6, 200
    actual = run(strided_copy, expected.shape, x.dtype, x, *sizes, grid=(triton.cdiv(rows, 6),))
    assert torch.equal(actual, expected)


@triton.jit
def random_numbers(out, seed):
    at = tl.program_id(0) * 100 + tl.arange(0, 100)
    tl.store(out + at, tl.randint(seed, at))


def test_random_numbers_are_philox():
    numbers = run(random_numbers, 500, torch.int32, 0, grid=(5,))
    assert numbers[0] == 0x6627E8D5  # Random123's known answer for a key and a counter of zero.
    assert len(numbers.unique()) == 500


@triton.jit
def changes_type(out, n):
    total = 0
    for _ in range(n):
        total += 0.5
    tl.store(out, total)


def test_what_the_compiler_refuses_is_refused():
    with pytest.raises(triton.CompilationError, match="`total` is int32 on one path and fp32"):
        run(changes_type, 1, torch.float32, 3)
