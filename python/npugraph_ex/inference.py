"""Compiled functions that, on Ascend, are kept on disk."""

from collections.abc import Callable
from typing import Any

from npugraph_ex.configs._options import Options
from torch_npu.npu.npugraph_ex import inference as _inference
from torch_npu.npu.npugraph_ex.inference import readable_cache

__all__ = ["cache_compile", "readable_cache"]


def cache_compile(
    func: Callable[..., Any], *, config: Options | None = None, **kwargs: Any
) -> Callable[..., Any]:
    """`func` under the npugraph_ex backend. Each process traces it anew: nothing is stored."""
    options = {} if config is None else config._backend_options()
    return _inference.cache_compile(func, options=options | kwargs.pop("options", {}), **kwargs)
