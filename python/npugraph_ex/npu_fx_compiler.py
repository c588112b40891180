"""Backends for `torch.compile`, made from a CompilerConfig."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch.fx import GraphModule

from npugraph_ex.configs._options import Options
from npugraph_ex.core._concrete_graph import _is_symlist
from torch_npu.npu.npugraph_ex import compile_fx

if TYPE_CHECKING:
    from torch_npu._compile.npugraph_ex import Compiler

__all__ = ["compile_fx", "get_compiler", "get_npu_backend"]


def _compiler(config: Options | None) -> "Compiler":
    from torch_npu._compile.npugraph_ex import Compiler

    if config is not None and not isinstance(config, Options):
        raise TypeError(f"compiler_config must be a CompilerConfig, got {config!r}")
    return Compiler(None if config is None else config._backend_options())


class _NpuFxCompiler:
    def __init__(self, compiler_config: Options | None) -> None:
        self.config = compiler_config

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return self._get_compiled_gm(gm, example_inputs)

    def _get_compiled_gm(self, gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return _compiler(self.config).compile(gm, inputs)


def get_compiler(compiler_config: Options | None = None) -> Callable[..., Any]:
    """Compiles the graphs that AOTAutograd makes, for use in a backend of one's own."""
    return _NpuFxCompiler(compiler_config)


def get_npu_backend(
    *,
    compiler_config: Options | None = None,
    custom_decompositions: Mapping[Any, Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """The config is read when a graph is compiled."""

    def npugraph_ex(gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
        return _compiler(compiler_config).backend(custom_decompositions)(gm, example_inputs)

    return npugraph_ex


# Parts of Ascend's graph converter that vllm-ascend replaces. Nothing here calls them.
_unpack_meta_list = _is_symlist


class _NpuGraphConverter:
    pass
