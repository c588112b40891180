"""The `npugraph_ex` and `torchair` packages."""

import importlib
from unittest import mock

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close

import npugraph_ex
import torch_npu
import torchair
from npugraph_ex.configs.compiler_config import _process_kwargs_options
from support import run_python
from torch_npu._compile import backends
from torchair.ge_concrete_graph import ge_apis


def block(x, gamma):
    return torch_npu.npu_rms_norm(x.sin() + x, gamma)[0]


def replays_of(compiled):
    """Checks three calls, and counts the graphs that they replay."""
    stock, gamma = torch.npu.NPUGraph.replay, torch.randn(16).npu()
    with mock.patch.object(torch.npu.NPUGraph, "replay", autospec=True, side_effect=stock) as spy:
        for _ in range(3):
            x = torch.randn(4, 16).npu()
            assert_close(compiled(x, gamma), block(x, gamma))
    return spy.call_count


@pytest.mark.parametrize("eager", [False, True])
def test_npugraph_ex_replays_unless_it_is_eager(eager, recwarn):
    config = npugraph_ex.CompilerConfig()
    _process_kwargs_options(config, {"options": {"force_eager": eager, "inplace_pass": False}})
    backend = npugraph_ex.get_npu_backend(compiler_config=config)
    assert replays_of(torch.compile(block, backend=backend)) == (0 if eager else 2)
    assert not [warning for warning in recwarn if "no effect" in str(warning.message)]


@pytest.mark.parametrize("eager", [False, True])
def test_torchair_replays_to_reduce_overhead(eager):
    config = torchair.CompilerConfig()
    backend = torchair.get_npu_backend(compiler_config=config)
    config.mode = "reduce-overhead"
    config.debug.run_eagerly = eager
    config.debug.aclgraph.disable_reinplace_inplaceable_ops_pass = True
    assert replays_of(torch.compile(block, backend=backend)) == (0 if eager else 2)


def test_torchair_generates_code_by_default():
    code = """
        import torchair
        from torch._inductor import metrics
        config = torchair.CompilerConfig()
        config.experimental_config.frozen_parameter = True
        backend = torchair.get_npu_backend(compiler_config=config)
        x = torch.randn(8).npu()
        compiled = torch.compile(lambda x: x.sin() + 1, backend=backend)
        torch.testing.assert_close(compiled(x), x.sin() + 1)
        assert metrics.generated_kernel_count == 1
    """
    assert "experimental_config.frozen_parameter has no effect" in run_python(code).stderr


def test_the_users_decompositions_and_passes_apply_in_every_mode():
    seen = []
    config = torchair.CompilerConfig()
    config.post_grad_custom_post_pass = lambda gm, *_: seen.extend(n.target for n in gm.graph.nodes)
    backend = torchair.get_npu_backend(
        compiler_config=config, custom_decompositions={torch.ops.aten.sin.default: torch.cos}
    )
    x = torch.randn(8).npu()
    with mock.patch.object(backends, "npu", side_effect=AssertionError):
        assert_close(torch.compile(lambda x: x.sin(), backend=backend)(x), x.cos())
    assert torch.ops.aten.cos.default in seen


@pytest.mark.parametrize("package", [npugraph_ex, torchair])
def test_cache_compile_and_a_backend_of_ones_own(package):
    config = package.CompilerConfig()
    config.mode = "npugraph_ex"
    assert replays_of(package.inference.cache_compile(block, config=config, dynamic=False)) == 2
    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=package.get_compiler(config))
    assert replays_of(torch.compile(block, backend=backend)) == 2


def test_scopes_trace_and_gears_share_a_graph(compiles_once):
    def scoped(x):
        with torchair.scope.npu_stream_switch("side"), torchair.scope.super_kernel("one"):
            y = x.sin()
        with torchair.scope.op_never_timeout(), torchair.scope.limit_core_num(2, 4):
            return torchair.scope.npu_wait_tensor(x, y) + y

    torchair.patch_for_hcom()
    config = torchair.CompilerConfig()
    config.debug.run_eagerly = True
    backend = torchair.get_npu_backend(compiler_config=config)
    compiled = torch.compile(scoped, backend=backend, fullgraph=True)
    for size in 2, 4:
        x = torch.randn(size, 3).npu()
        torchair.inference.set_dim_gears(x, {0: [2, 4]})
        assert_close(compiled(x), x + x.sin())


def test_a_converter_registers_but_cannot_run():
    @torchair.register_fx_node_ge_converter(torch.ops.aten.sin.default)
    def convert(x: torchair.ge.Tensor, meta_outputs: torchair.ge.TensorSpec = None):
        return torchair.ge.custom_op("Sin", inputs={"x": x})

    for call in convert, ge_apis.Sin:
        with pytest.raises(NotImplementedError, match="needs Ascend hardware"):
            call(None)


def test_misspelt_options_and_values_are_refused():
    config = torchair.CompilerConfig()
    with pytest.raises(ValueError, match="no option 'run_eager'"):
        config.debug.run_eager = True
    with pytest.raises(ValueError, match=r"mode must be one of.*'fast'"):
        config.mode = "fast"
    with pytest.raises(ValueError, match="force_eager must be one of"):
        _process_kwargs_options(npugraph_ex.CompilerConfig(), {"options": {"force_eager": "no"}})
    assert config == torchair.CompilerConfig()


def test_the_compiler_survives_the_reload_that_vllm_ascend_makes():
    importlib.reload(npugraph_ex.npu_fx_compiler)
    assert replays_of(torch.compile(block, backend=npugraph_ex.get_npu_backend())) == 2
