"""Plain torch.compile. Each generated C++ kernel costs seconds, so the graphs are few and small."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_npu
from support import ENGINE, cuda_only, large_on_host, run_python

KERNEL = "async_compile.cpp_pybinding" if ENGINE == "host" else "async_compile.triton"


def randn(*shape, grad=False, dtype=torch.float32, device="npu"):
    return torch.randn(shape).to(dtype).to(device).requires_grad_(grad)


def with_grads(function, *inputs):
    out = function(*inputs)
    return out, torch.autograd.grad(out, inputs, torch.ones_like(out))


def layer(x, weight, gamma):
    return torch_npu.npu_rms_norm((x @ weight).sin(), gamma)[0]


@pytest.mark.usefixtures("compiles_once")
def test_training_generates_the_engines_code_around_our_operators():
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens in 5, 11:
        inputs = randn(tokens, 8, grad=True), randn(8, 16, grad=True), randn(16, grad=True)
        if tokens == 5:
            result, codes = run_and_get_code(with_grads, compiled, *inputs)
        else:
            result = with_grads(compiled, *inputs)
        assert_close(result, with_grads(layer, *inputs), atol=1e-4, rtol=1e-4)
    assert len(codes) == 2 and all(KERNEL in code and "npu_rms_norm" in code for code in codes)
    assert not torch.cuda.is_available()


@pytest.mark.parametrize(
    ("dtype", "dynamic"),
    [
        (torch.float32, False),
        pytest.param(torch.float32, True, marks=large_on_host),
        pytest.param(torch.float64, False, marks=large_on_host),
        (torch.float64, True),
    ],
)
def test_nanquantile(dtype, dynamic):
    def quantiles(a, q):
        return torch.ops.aten.nanquantile.default(a, q, dim=0)

    a, q = torch.randn(5, 4, dtype=dtype), torch.tensor([0.25, 0.5, 0.75], dtype=dtype)
    a[0, 0] = torch.nan
    compiled = torch.compile(quantiles, backend="inductor", dynamic=dynamic, fullgraph=True)
    result, codes = run_and_get_code(compiled, a.npu(), q.npu())
    assert result.dtype == dtype and "nanquantile" in codes[0]
    assert_close(result, quantiles(a.npu(), q.npu()))
    assert_close(result.cpu(), quantiles(a, q))


def test_mutation_aliases_constants_and_cpu_tensors_in_one_graph():
    table = torch.arange(12.0).view(3, 4).tolist()

    def step(x, counter, on_cpu):
        x.add_(torch.tensor(table, device=x.device))
        y = x * on_cpu.to(x.device)
        return y, y[1:].t(), x[0], y.cpu(), counter + 1

    x, counter, on_cpu = randn(3, 4, device="npu:1"), 4, torch.randn(4)
    reference = x.clone()
    results = torch.compile(step, fullgraph=True)(x, counter, on_cpu)
    assert_close((x, results), (reference, step(reference, counter, on_cpu)))
    y, view, row, downloaded, _ = results
    assert view.untyped_storage() is y.untyped_storage()
    assert row.untyped_storage() is x.untyped_storage()
    assert downloaded.data_ptr() != y.data_ptr()


def test_cpu_models_are_unaffected():
    def product(a, b):
        return a @ b @ b

    for device in "npu", "cpu", "npu":
        a, b = randn(4, 4, device=device), randn(4, 4, device=device)
        before = torch.npu.memory_allocated()
        result = torch.compile(product, fullgraph=True)(a, b)
        assert (torch.npu.memory_allocated() > before) == (device == "npu")
        assert_close(result, product(a, b))
        del result


def test_our_operators_still_refuse_cpu_tensors():
    norm = torch.compile(lambda x, gamma: torch_npu.npu_rms_norm(x, gamma)[0])
    for x in randn(2, 8), torch.randn(2, 8):
        with pytest.raises(RuntimeError, match="must be on the npu device"):
            norm(x, torch.randn(8))


def test_autocast():
    def linear(x, weight):
        with torch.npu.amp.autocast(dtype=torch.bfloat16):
            return x @ weight

    inputs = randn(4, 8), randn(8, 8)
    result = torch.compile(linear, fullgraph=True)(*inputs)
    assert result.dtype == torch.bfloat16
    assert_close(result, linear(*inputs))


def test_random_numbers_come_from_the_devices_generator():
    noise = torch.compile(torch.rand_like, fullgraph=True)
    x, cpu_state, other = randn(4096), torch.get_rng_state(), torch.npu.get_rng_state(1)
    torch.npu.manual_seed(1)
    first, second = noise(x), noise(x)
    torch.npu.manual_seed(1)
    assert torch.equal(noise(x), first) and not torch.equal(first, second)
    assert 0.45 < first.mean() < 0.55
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert torch.equal(torch.npu.get_rng_state(1), other)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_recomputation_draws_what_eager_code_does(backend):
    def noisy(x):
        return checkpoint(lambda x: torch.randn_like(x) @ x, x, use_reentrant=False)

    options = {"fallback_random": True} if backend == "inductor" else None
    x, results = randn(4, 4, grad=True), []
    for function in noisy, torch.compile(noisy, backend=backend, options=options, fullgraph=True):
        torch.npu.manual_seed(1)
        results.append((with_grads(function, x), torch.rand(2, device="npu")))
    assert_close(*results)


def test_recomputed_dropout_keeps_its_mask():
    def dropped(x):
        return checkpoint(lambda x: F.dropout(x, 0.5), x, use_reentrant=False)

    x = randn(256, grad=True)
    out, (grad,) = with_grads(torch.compile(dropped, fullgraph=True), x)
    assert 64 < out.count_nonzero() < 192
    assert_close(grad * x, out)


@pytest.mark.usefixtures("compiles_once")
@pytest.mark.parametrize("keep_prob", [1.0, 0.5])
def test_fusion_attention_follows_eager_code_at_any_length(keep_prob):
    def attend(*inputs):
        return torch_npu.npu_fusion_attention(*inputs, 2, "BNSD", keep_prob=keep_prob)[0]

    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    for length in 5, 9:
        inputs, results = [randn(3, 2, length, 16, grad=True, dtype=torch.half) for _ in "qkv"], []
        for function in attend, compiled:
            torch.npu.manual_seed(length)
            results.append([with_grads(function, *inputs) for _ in range(2)])
        assert_close(*results)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize(
    ("kernel", "dtype", "head_size"),
    [
        (SDPBackend.FLASH_ATTENTION, torch.bfloat16, 16),
        pytest.param(SDPBackend.FLASH_ATTENTION, torch.bfloat16, 12, marks=cuda_only),
        pytest.param(SDPBackend.EFFICIENT_ATTENTION, torch.float32, 16, marks=cuda_only),
        pytest.param(SDPBackend.CUDNN_ATTENTION, torch.bfloat16, 64, marks=cuda_only),
    ],
)
def test_scaled_dot_product_attention(backend, kernel, dtype, head_size):
    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, is_causal=True)

    inputs = [randn(3, 2, 8, head_size, grad=True, dtype=dtype) for _ in "qkv"]
    compiled = torch.compile(attend, backend=backend, fullgraph=True, dynamic=True)
    with sdpa_kernel(kernel):
        results = with_grads(compiled, *inputs), with_grads(attend, *inputs)
    assert_close(*results, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("backend", ["inductor", "npugraphs"])
def test_operators_that_write_to_their_arguments(backend):
    def step(query, key, angle, cache, slots, out, lengths, table, pages):
        rotated = torch_npu.npu_apply_rotary_pos_emb(query, key, angle, angle)
        torch_npu.npu_scatter_nd_update_(cache, slots, key[0])
        torch_npu._npu_paged_attention(query[0], pages, pages, 2, 2, 0.1, table, lengths, out)
        return rotated[1]

    def arguments():
        torch.manual_seed(0)
        shapes = (1, 3, 2, 64), (1, 3, 2, 64), (1, 3, 1, 64), (5, 2, 64), (3, 2, 64), (3, 16, 2, 64)
        *first, out, pages = (randn(*shape, dtype=torch.half) for shape in shapes)
        slots, table = torch.tensor([[4], [0], [2]]).npu(), torch.arange(3).int()[:, None].npu()
        return *first, slots, out, torch.tensor([3, 16, 1]).int(), table, pages

    eager, traced = arguments(), arguments()
    compiled = torch.compile(step, backend=backend, fullgraph=True)
    for _ in range(3):
        assert_close((compiled(*traced), traced), (step(*eager), eager))
    assert not torch.equal(traced[0], arguments()[0])


def test_format_casts():
    def cast(x):
        tiled = torch_npu.npu_format_cast(x, torch_npu.Format.FRACTAL_NZ)
        return torch_npu.npu_format_cast(x @ x, torch_npu.Format.FRACTAL_NZ) @ x, tiled

    x = randn(16, 16)
    product, tiled = torch.compile(cast, fullgraph=True)(x)
    assert_close((product, tiled), cast(x))
    assert [torch_npu.get_npu_format(one) for one in (x, product, tiled)] == [2, 2, 29]
    torch.compile(lambda x: torch_npu.npu_format_cast_(x, 29))(x)
    assert torch_npu.get_npu_format(x) == 29


def test_another_librarys_operator_gets_npu_tensors():
    @torch.library.custom_op("anynpu_tests::shifted", mutates_args=(), device_types="npu")
    def shifted(x: torch.Tensor) -> torch.Tensor:
        return x + torch.ones(1, device="npu")

    shifted.register_fake(lambda x: torch.empty(x.shape, device="npu"))
    x = randn(4, 4)
    assert_close(torch.compile(lambda x: shifted(x @ x), fullgraph=True)(x), x @ x + 1)


def test_compiled_code_keeps_the_streams_order():
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    x, weight, gamma = randn(5, 8), randn(8, 16), randn(16)
    expected = compiled(x, weight, gamma)
    for stream in torch.npu.Stream(), torch.npu.default_stream():
        late = torch.zeros_like(x)
        torch.npu.synchronize()
        with torch.npu.stream(stream):
            torch.npu._sleep(100_000_000)
            late.copy_(x)
            assert_close(compiled(late, weight, gamma), expected)


def test_memory_is_counted_and_limited():
    def outer(a):
        return (a @ a.t()) @ a

    compiled, a = torch.compile(outer, fullgraph=True), randn(2048, 4)
    compiled(a)
    gc.collect()
    before, square = torch.npu.memory_allocated(), 2048 * 2048 * 4
    torch.npu.reset_peak_memory_stats()
    result = compiled(a)
    assert square <= torch.npu.max_memory_allocated() - before < 1.1 * square
    assert result.nbytes <= torch.npu.memory_allocated() - before < 2 * result.nbytes
    del result
    assert torch.npu.memory_allocated() == before

    total = torch.npu.get_device_properties().total_memory
    torch.npu.empty_cache()
    torch.npu.set_per_process_memory_fraction((before + square / 2) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
            compiled(a)
    finally:
        torch.npu.set_per_process_memory_fraction(1.0)
    assert_close(compiled(a), outer(a), atol=0.01, rtol=1e-4)

    a.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or resized"):
        compiled(a)


def test_graphs_with_several_devices_or_streams_run_as_traced():
    def two_devices(x):
        return (x @ x).to("npu:1").sin()

    side = torch.npu.Stream()

    def two_streams(x):
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            y = x.sin()
        torch.npu.current_stream().wait_stream(side)
        return y + x

    for function, reason in (two_devices, "several npu devices"), (two_streams, "switches streams"):
        x = randn(4, 4)
        with pytest.warns(UserWarning, match=reason):
            assert_close(torch.compile(function, fullgraph=True)(x), function(x))


@pytest.mark.parametrize("name", ["mlir", "triton"])
def test_the_code_generator_option(name):
    compiled, x = torch.compile(torch.mm, options={"npu_backend": name}), randn(4, 4)
    if name == "mlir":
        assert_close(compiled(x, x), x @ x)
    else:
        with pytest.raises(RuntimeError, match=r"npu_backend must be one of .* got 'triton'"):
            compiled(x, x)


@large_on_host
def test_a_convolutional_model_trains():
    torch.manual_seed(0)
    parts = (
        torch.nn.Conv2d(3, 8, 3),
        torch.nn.BatchNorm2d(8),
        torch.nn.ReLU(),
        torch.nn.MaxPool2d(2),
    )
    eager = torch.nn.Sequential(*parts, torch.nn.Conv2d(8, 4, 1)).npu()
    traced, x = copy.deepcopy(eager), randn(2, 3, 10, 10)
    for model in eager, torch.compile(traced, fullgraph=True):
        model(x).square().mean().backward()
    tolerance = {"atol": 2e-3, "rtol": 2e-3}  # A GPU convolves in TF32.
    assert_close(traced.state_dict(), eager.state_dict(), **tolerance)
    assert_close(*([p.grad for p in one.parameters()] for one in (traced, eager)), **tolerance)


def test_compilers_load_when_they_are_needed():
    run_python("""
        import sys
        from torch_npu.utils import _dynamo
        torch.ones(2).npu().sort(), torch.npu.npugraph_ex.scope
        assert not {"torch._dynamo", "torch._inductor"} & sys.modules.keys()
        assert {"npu", "npugraphs", "npugraph_ex"} <= set(torch.compiler.list_backends())

        x, square = torch.eye(2).npu(), torch.compile(lambda x: x @ x)
        _dynamo.disable_register_inductor_npu()
        try:
            square(x)
        except RuntimeError as error:
            assert "disable_register_inductor_npu" in str(error)
        assert not _dynamo.is_inductor_npu_initialized()
        _dynamo.enable_register_inductor_npu()
        assert torch.equal(square(x), x) and _dynamo.is_inductor_npu_initialized()

        from torch._inductor.codegen.common import get_device_op_overrides
        for device in "cuda", "npu":
            assert f"torch.{device}" in get_device_op_overrides(device).device_guard(0)
    """)
