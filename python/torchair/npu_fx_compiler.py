"""Backends for `torch.compile`, made from a CompilerConfig."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from npugraph_ex.npu_fx_compiler import _compiler, get_compiler
from torchair.configs.compiler_config import CompilerConfig

__all__ = ["get_compiler", "get_npu_backend"]


def get_npu_backend(
    *,
    compiler_config: CompilerConfig | None = None,
    custom_decompositions: Mapping[Any, Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """Inductor stands for Ascend's graph engine, and `npugraph_ex` serves the other modes.

    That also takes a graph which the user's passes, patterns or decompositions must see.
    """
    config = CompilerConfig() if compiler_config is None else compiler_config

    def torchair(gm: GraphModule, example_inputs: Sequence[Any]) -> Any:
        from torch_npu._compile import backends

        compiler = _compiler(config)
        if config.mode == "max-autotune" and compiler.is_plain() and not custom_decompositions:
            return backends.npu(gm, example_inputs)
        return compiler.backend(custom_decompositions)(gm, example_inputs)

    return torchair
