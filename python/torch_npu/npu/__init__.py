"""`torch.npu`."""

# ruff: noqa: F401

import importlib
from types import ModuleType
from typing import Any

from torch_npu import _C
from torch_npu.npu import (
    _format,
    _recovery,
    aclnn,
    amp,
    memory,
    npugraph_ex,
    random,
    streams,
    utils,
)
from torch_npu.npu._devices import (
    _exchange_device,
    _get_device_index,
    _maybe_exchange_device,
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_device_capability,
    get_device_name,
    get_device_properties,
    get_soc_version,
    ipc_collect,
    is_available,
    is_bf16_supported,
    set_device,
    synchronize,
)
from torch_npu.npu._dump import finalize_dump, init_dump, set_dump
from torch_npu.npu._hardware import (
    _get_uce_addr,
    check_uce_in_memory,
    current_blas_handle,
    get_device_limit,
    get_stream_limit,
    obfuscation_calculate,
    obfuscation_finalize,
    obfuscation_initialize,
    reset_stream_limit,
    restart_device,
    set_aoe,
    set_device_limit,
    set_op_timeout_ms,
    set_stream_limit,
    stop_device,
    super_kernel_scope_begin,
    super_kernel_scope_end,
)
from torch_npu.npu._host_functions import _launch_host_func, _subscribe_report, _unsubscribe_report
from torch_npu.npu._legacy_types import TYPES as _LEGACY_TYPES
from torch_npu.npu._npugraph_handlers.npugraph_handler import (
    NpuGraphOpHandler,
    register_npu_graph_handler,
)
from torch_npu.npu._overflow import clear_npu_overflow_flag, get_npu_overflow_flag
from torch_npu.npu._sdp import (
    enable_flash_sdp,
    enable_math_sdp,
    enable_mem_efficient_sdp,
    flash_sdp_enabled,
    math_sdp_enabled,
    mem_efficient_sdp_enabled,
    sdp_kernel,
)
from torch_npu.npu._state import _is_in_bad_fork, _lazy_call, _lazy_init, init, is_initialized
from torch_npu.npu._stress import stress_detect
from torch_npu.npu.autocast_utils import (
    get_amp_supported_dtype,
    get_autocast_dtype,
    is_autocast_enabled,
    set_autocast_dtype,
    set_autocast_enabled,
)
from torch_npu.npu.deterministic import (
    disable_deterministic_with_backward,
    enable_deterministic_with_backward,
    set_deterministic_level,
)
from torch_npu.npu.graphs import (
    NPUGraph,
    graph,
    graph_pool_handle,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
    is_current_stream_capturing,
    make_graphed_callables,
)
from torch_npu.npu.memory import *  # noqa: F403
from torch_npu.npu.mstx import mstx
from torch_npu.npu.npu_config import (
    CubeMathType,
    are_compatible_impl_enabled,
    config,
    conv,
    get_mm_bmm_format_nd,
    is_jit_compile_false,
    matmul,
    set_compile_mode,
    set_mm_bmm_format_nd,
    set_option,
    use_compatible_impl,
)
from torch_npu.npu.random import (
    _get_rng_state_offset,
    _set_rng_state_offset,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_npu.npu.streams import (
    Event,
    ExternalEvent,
    ExternalStream,
    Stream,
    StreamContext,
    SyncLaunchStream,
    _sleep,
    current_stream,
    default_stream,
    get_sync_debug_mode,
    set_stream,
    set_sync_debug_mode,
    stream,
    utilization,
)

globals().update(_LEGACY_TYPES)


def npurt() -> ModuleType:
    """The runtime's calls for raw streams and for pinning memory."""
    init()
    _C._npurt = calls = importlib.import_module("torch_npu.npu._npurt")
    return calls


def __getattr__(name: str) -> Any:
    if name == "_initialized":  # Checkpointing saves the device's random state only if this is set.
        return is_initialized()
    if name == "default_generators":
        return random._all_generators()
    raise AttributeError(f"module 'torch.npu' has no attribute {name!r}")
