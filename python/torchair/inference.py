"""Compiled functions that, on Ascend, are kept on disk."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_npu import _warnings
from torch_npu.npu.npugraph_ex.inference import readable_cache
from torchair.configs.compiler_config import CompilerConfig
from torchair.npu_fx_compiler import get_npu_backend

__all__ = ["cache_compile", "readable_cache", "set_dim_gears"]


def cache_compile(
    func: Callable[..., Any],
    *,
    config: CompilerConfig | None = None,
    backend: Callable[..., Any] | None = None,
    dynamic: bool = True,
    cache_dir: str | None = None,
    global_rank: int | None = None,
    tp_rank: int | None = None,
    pp_rank: int | None = None,
    custom_decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    ge_cache: bool = False,
    **_ignored_on_ascend_too: Any,
) -> Callable[..., Any]:
    """`func`, compiled as one graph. Each process traces it anew: nothing is stored."""
    if ge_cache or any(place is not None for place in (cache_dir, global_rank, tp_rank, pp_rank)):
        _warnings.warn_no_effect("The cache folder of cache_compile")
    backend = backend or get_npu_backend(
        compiler_config=config, custom_decompositions=custom_decompositions
    )
    return torch.compile(func, backend=backend, fullgraph=True, dynamic=dynamic)


def set_dim_gears(t: torch.Tensor, dim_gears: Mapping[int, Sequence[int]]) -> None:
    """Ascend compiles a graph for each of these sizes. Here one graph serves them all."""
    for dim in dim_gears:
        if not 0 <= dim < t.dim():
            raise ValueError(f"set_dim_gears: t has {t.dim()} dimensions, got the index {dim}")
        torch._dynamo.maybe_mark_dynamic(t, dim)
