"""The calls of `torch.npu` that code also reaches through `torch.npu.utils`."""

# ruff: noqa: F401

from torch_npu.npu._devices import (
    _get_device_index,
    current_device,
    device,
    device_of,
    ipc_collect,
    is_bf16_supported,
    set_device,
    synchronize,
)
from torch_npu.npu._dump import finalize_dump, init_dump, set_dump
from torch_npu.npu._hardware import (
    check_uce_in_memory,
    current_blas_handle,
    obfuscation_calculate,
    obfuscation_finalize,
    obfuscation_initialize,
    set_op_timeout_ms,
)
from torch_npu.npu._overflow import (
    clear_npu_overflow_flag,
    get_npu_overflow_flag,
    is_support_inf_nan,
    npu_check_overflow,
)
from torch_npu.npu._stress import stress_detect
from torch_npu.npu.streams import (
    StreamContext,
    current_stream,
    default_stream,
    get_sync_debug_mode,
    set_stream,
    set_sync_debug_mode,
    stream,
)
from torch_npu.utils._versions import _is_gte_cann_version, get_cann_version
