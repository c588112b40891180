"""The backends that replay graphs, and the example's model under all of them."""

import copy
import runpy
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import aot_module_simplified
from torch.testing import assert_close

import torch_npu
from support import ENGINE, ROOT, large_on_host

REPLAYING = [
    {"backend": "npugraphs"},
    {"backend": "npugraph_ex", "options": {"clone_input": False}},
    pytest.param({"mode": "reduce-overhead"}, marks=large_on_host),
]


@pytest.fixture
def replays():
    """Counts the replays of all graphs."""
    stock = torch.npu.NPUGraph.replay
    with mock.patch.object(torch.npu.NPUGraph, "replay", autospec=True, side_effect=stock) as spy:
        yield spy


def is_captured(settings):
    return ENGINE == "cuda" or "mode" not in settings


def randn(*shape):
    return torch.randn(shape).npu()


@pytest.mark.parametrize("settings", REPLAYING, ids=str)
def test_replays_follow_their_inputs_and_keep_earlier_results(settings, replays):
    def step(x, bias, cache):
        y = torch_npu.npu_swiglu(x + bias)
        cache.add_(y.sum())
        return y, y.t(), x[0], torch.rand_like(y)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, **settings)
    cache, expected_cache, results, expected = randn(2), randn(2), [], []
    expected_cache.copy_(cache)
    for rows in 3, 3, 3, 5, 5, 3:
        x, bias = randn(rows, 8), randn(8).expand(rows, 8)
        results.append(compiled(x, bias, cache))
        expected.append(step(x, bias, expected_cache))
        assert results[-1][2].data_ptr() == x.data_ptr()
    assert_close([result[:3] for result in results], [one[:3] for one in expected])
    assert_close(cache, expected_cache, atol=1e-4, rtol=1e-4)
    assert not torch.equal(results[1][3], results[2][3])
    assert replays.call_count == 4 * is_captured(settings)


@pytest.mark.parametrize("settings", REPLAYING, ids=str)
def test_training_with_several_forward_passes_before_the_backward(settings, replays):
    eager = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)).npu()
    traced = copy.deepcopy(eager)
    models = eager, torch.compile(traced, fullgraph=True, **settings)
    for _ in range(5):
        replays.reset_mock()
        batches = randn(2, 4, 8)
        for model in models:
            sum(model(batch).square().sum() for batch in batches).backward()
            torch.optim.SGD(model.parameters(), lr=0.01).step()
            model.zero_grad()
    assert_close(traced.state_dict(), eager.state_dict())
    assert replays.call_count == 4 * is_captured(settings)


def test_what_cannot_be_captured_runs_directly(replays):
    @torch.library.custom_op("anynpu_tests::waits", mutates_args=())
    def waits(x: torch.Tensor) -> torch.Tensor:
        return x * x.sum().item()

    waits.register_fake(torch.empty_like)
    functions = lambda x: x[x > 0] * 2, lambda x: x.cpu().sin().npu(), lambda x: waits(x) + 1
    for function in functions:
        compiled = torch.compile(function, backend="npugraphs", fullgraph=True)
        for x in randn(3, 8):
            assert_close(compiled(x), function(x))
    assert replays.call_count == 0


@pytest.mark.parametrize("backend", ["inductor", "npugraphs"])
def test_compiled_code_inside_the_users_capture(backend):
    def cube(x):
        return torch_npu.npu_fast_gelu(x @ x) @ x

    compiled, x, graph = torch.compile(cube, backend=backend), randn(4, 4), torch.npu.NPUGraph()
    compiled(x)
    with torch.npu.graph(graph):
        out = compiled(x)
    x.copy_(randn(4, 4))
    graph.replay()
    assert_close(out, cube(x))


def test_register_replacement():
    def search(x1, x2, gamma):
        total = x1 + x2
        return torch_npu.npu_rms_norm(total, gamma)[0], total

    def replace(x1, x2, gamma):
        y, _, total = torch_npu.npu_add_rms_norm(x1, x2, gamma)
        return y, total

    torch.npu.npugraph_ex.register_replacement(
        search,
        replace,
        (randn(2, 4), randn(2, 4), randn(4)),
        extra_check=lambda match: match.kwargs["x1"].meta["val"].shape[-1] == 24,
    )

    def model(*inputs):
        return [result.abs() for result in search(*inputs)]

    graphs = []
    options = {"post_grad_custom_post_pass": lambda gm, *_: graphs.append(str(gm.graph))}
    compiled = torch.compile(model, backend="npugraph_ex", options=options, dynamic=False)
    for width in 24, 16:
        inputs = randn(3, width), randn(3, width), randn(width)
        assert_close(compiled(*inputs), model(*inputs))
    assert ["npu_add_rms_norm" in graph for graph in graphs] == [True, False]


@pytest.mark.parametrize("force_eager", [False, True])
def test_compile_fx_in_a_backend_of_ones_own(force_eager, replays):
    def compiler(gm, inputs):
        return torch.npu.npugraph_ex.compile_fx(gm, inputs, {"force_eager": force_eager})

    def backend(gm, inputs):
        return aot_module_simplified(gm, inputs, fw_compiler=compiler)

    compiled = torch.compile(torch.sin, backend=backend)
    for x in randn(3, 8):
        assert_close(compiled(x), x.sin())
    assert replays.call_count == (0 if force_eager else 2)


@pytest.mark.filterwarnings("ignore:A core limit")
def test_cache_compile_and_scopes():
    scope = torch.npu.npugraph_ex.scope

    def product(x):
        with scope.limit_core_num(4, 5), scope.deterministic(1):
            return x @ x + torch.are_deterministic_algorithms_enabled()

    compiled = torch.npu.npugraph_ex.inference.cache_compile(product)
    for x in randn(3, 4, 4):
        torch.compiler.npugraph_mark_step_begin()
        assert_close(compiled(x), x @ x + 1)
    assert not torch.are_deterministic_algorithms_enabled()
    with pytest.raises(ValueError, match="at most"), scope.limit_core_num(4000, 5):
        pass


def test_shape_handling_keeps_writes_to_padded_inputs():
    options = {"enable_shape_handling": True}
    compiled = torch.compile(lambda x: x.add_(1), options=options, dynamic=False)
    with torch.inference_mode():
        compiled(x := torch.zeros(3, device="npu"))
    assert x.tolist() == [1, 1, 1]


def test_shape_handling_compiles_once_for_each_gear():
    configs = [{"type": "BATCHSIZE", "max_size": 4}, {"type": "SEQLEN", "gears": [6]}]
    options = {"enable_shape_handling": True, "shape_handling_configs": configs}
    compiled = torch.compile(
        lambda x: {"y": torch_npu.npu_swiglu(x)}, options=options, dynamic=False
    )
    counters.clear()
    for shape in (3, 5), (4, 2), (7, 6), (2, 3):
        x = randn(*shape, 8)
        assert_close(compiled(x)["y"], torch_npu.npu_swiglu(x))
    assert counters["stats"]["unique_graphs"] == 2

    configs[0]["min_size"] = 5
    with pytest.raises(ValueError, match="min_size 5 is above max_size 4"):
        torch.compile(torch.sin, options=options)


@pytest.mark.usefixtures("compiles_once")
@pytest.mark.parametrize(
    "backend",
    [
        "npugraphs",
        pytest.param("npugraph_ex", marks=pytest.mark.large),
        pytest.param("inductor", marks=large_on_host),
        pytest.param("npu", marks=pytest.mark.large),
    ],
)
def test_the_example_trains_as_in_eager_mode_with_any_number_of_tokens(backend):
    with mock.patch.dict(sys.modules, tqdm=types.SimpleNamespace(trange=None)):
        example = runpy.run_path(str(ROOT / "examples/train_moe.py"))
    eager = example["LanguageModel"]().npu()
    traced = copy.deepcopy(eager)
    batches = [torch.randint(256, shape).npu() for shape in [(3, 10), (3, 10), (5, 14), (7, 12)]]

    def train(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for batch in batches:
            logits, imbalance = model(batch[:, :-1].contiguous())
            loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()) + 0.01 * imbalance
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    losses = train(torch.compile(traced, backend=backend, fullgraph=True, dynamic=True))
    assert losses == pytest.approx(train(eager), rel=1e-4)
    assert_close(traced.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-3)
