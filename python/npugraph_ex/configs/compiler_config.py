"""The options of the `npugraph_ex` backend, as an object."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from npugraph_ex.configs._options import Options, one_of

__all__ = ["CompilerConfig"]


@dataclasses.dataclass
class CompilerConfig(Options):
    """docs/compile.md says which options count. Any other warns once if it is changed."""

    mode: str = one_of("npugraph_ex")
    force_eager: bool = False
    capture_limit: int = 64
    clone_input: bool = True
    clone_output: bool = False
    inplace_pass: bool = True
    input_inplace_pass: bool = True
    pattern_fusion_pass: bool = True
    post_grad_custom_pre_pass: Callable[..., object] | None = None
    post_grad_custom_post_pass: Callable[..., object] | None = None

    capture_error_mode: str = one_of("global", "thread_local", "relaxed")
    data_dump_dir: str = "./"
    data_dump_stage: str = one_of("optimized", "original")
    deadlock_check: bool = False
    disable_static_kernel_compile_cache: bool = False
    dump_tensor_data: bool = False
    force_recapture: bool = False
    frozen_parameter: bool = False
    remove_cat_ops: bool = True
    remove_noop_ops: bool = True
    reuse_graph_pool_in_same_fx: bool = True
    static_kernel_compile: bool = False
    super_kernel_debug_options: dict[str, Any] | None = None
    super_kernel_optimize: bool = False
    super_kernel_optimize_options: dict[str, Any] | None = None
    use_graph_pool: tuple[int, int] | None = None
    _vllm_aclnn_static_kernel_sym_index: int = 0
    _vllm_aclnn_static_kernel_sym_range: list[int] | None = None


def _process_kwargs_options(config: CompilerConfig, kwargs: Mapping[str, Any]) -> None:
    """Sets what `kwargs["options"]` holds."""
    for name, value in (kwargs.get("options") or {}).items():
        setattr(config, name, value)
