"""Choosing devices, and asking about them."""

import dataclasses
import os
import re
import socket
import uuid
from typing import Any

import torch

from torch_npu import _C, _cores, _warnings
from torch_npu.npu._state import _lazy_init
from torch_npu.utils._error_code import ErrCode, pta_error

Device = torch.device | str | int | None


def _get_device_index(device: Any, optional: bool = False, allow_cpu: bool = False) -> int:
    """The index of an npu device. Without one: the current device if `optional`. The CPU is -1."""
    if device is None and optional:
        return current_device()
    if isinstance(device, int):
        return device
    if isinstance(device, _DeviceContext):
        return device.idx
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if allow_cpu and device.type == "cpu":
            return -1
        if device.type != "npu":
            wanted = "a npu or cpu device" if allow_cpu else "a npu device"
            raise ValueError(f"Expected {wanted}, but got: {device}" + pta_error(ErrCode.VALUE))
        if device.index is not None:
            return int(device.index)
    elif device is not None:
        raise TypeError(f"Expected a npu device, but got: {device!r}" + pta_error(ErrCode.TYPE))
    if not optional:
        raise ValueError(
            f"Expected a torch.device with a specified index or an integer, but got: {device}"
            + pta_error(ErrCode.VALUE)
        )
    return current_device()


def _existing_index(device: Device, role: str = "device") -> int:
    index = _get_device_index(device, optional=True)
    if not 0 <= index < device_count():
        raise AssertionError(
            f"Invalid {role} id {index}: the device count is {device_count()}"
            + pta_error(ErrCode.VALUE)
        )
    return index


def device_count() -> int:
    return _C._npu_getDeviceCount()


def is_available() -> bool:
    return device_count() > 0


def current_device() -> int:
    _lazy_init()
    return _C._npu_getDevice()


def set_device(device: Device) -> None:
    """A negative index does nothing."""
    if _exchange_device(_get_device_index(device, optional=True)) >= 0:
        _cores.follow_device()


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    previous = current_device()
    _C._npu_setDevice(index)
    return previous


_maybe_exchange_device = _exchange_device


class device:
    """A context in which `device` is the current one. A negative index does nothing."""

    def __init__(self, device: Device) -> None:
        self.idx = _get_device_index(device, optional=True)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = _exchange_device(self.idx)

    def __exit__(self, *_exception: object) -> None:
        _exchange_device(self.prev_idx)


_DeviceContext = device


class device_of(device):
    """A context for the device of a tensor or storage. Does nothing unless that is an npu."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else -1)


def synchronize(device: Device = None) -> None:
    """Waits for all streams of the device, and raises the first error of their work."""
    _lazy_init()
    _C._synchronize(_get_device_index(device, optional=True))


def can_device_access_peer(device: Device, peer_device: Device) -> bool:
    return _existing_index(device) != _existing_index(peer_device, "peer device")


@dataclasses.dataclass(frozen=True)
class _NPUDeviceProperties:
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    multi_processor_count: int
    L2_cache_size: int
    uuid: uuid.UUID

    # CUDA's, which portable code reads.
    major = minor = warp_size = is_integrated = is_multi_gpu_board = gcnArchName = None
    max_threads_per_multi_processor = regs_per_multiprocessor = None


def get_device_properties(device: Device = None) -> _NPUDeviceProperties:
    index, chip = _existing_index(device), _C._chip()
    _lazy_init()
    return _NPUDeviceProperties(
        name=chip.name,
        total_memory=_C._capacity(index),
        cube_core_num=chip.cube_cores,
        vector_core_num=chip.vector_cores,
        multi_processor_count=chip.vector_cores,
        L2_cache_size=chip.l2_cache_bytes,
        uuid=uuid.uuid5(
            uuid.NAMESPACE_OID, f"anynpu/{socket.gethostname()}/{_C._installed_id(index)}"
        ),
    )


def get_device_name(device: Device = None) -> str:
    _existing_index(device)
    return _C._chip().name


def get_device_capability(device: Device = None) -> tuple[int, int] | None:
    """Ascend has none. For code that insists, TORCH_NPU_DEVICE_CAPABILITY gives `major.minor`.

    All devices are alike, so `device` is not looked at.
    """
    _warnings.warn(
        "An npu has no compute capability: get_device_capability() gives None, or the major.minor "
        "of TORCH_NPU_DEVICE_CAPABILITY."
    )
    given = re.fullmatch(r"(\d+)\.(\d+)", os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "").strip())
    return (int(given[1]), int(given[2])) if given else None


def get_soc_version() -> int:
    _lazy_init()
    return _C._chip().soc_version


_C._npu_get_soc_version = lambda: _C._chip().soc_version  # Unlike that, it initialises nothing.


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """No chip emulates bfloat16, so the answer is the same either way."""
    _lazy_init()
    return _C._chip().supports_bfloat16


def ipc_collect() -> None:
    """Frees the memory of sent tensors that no process uses any more."""
    _lazy_init()
    _C._collect_sent_bytes()
    if _C._engine_name() == "cuda" and _C._npu_hasPrimaryContext(0):
        torch._C._cuda_ipc_collect()
