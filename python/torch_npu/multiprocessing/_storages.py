"""The methods that show a storage's bytes to another process, over PyTorch's own sharing.

The cuda engine uses CUDA IPC. The host engine moves the bytes to a reference-counted segment of
shared memory, as the `file_system` strategy does for CPU tensors.
"""

import threading
from typing import Any

import torch
from torch import UntypedStorage

from torch_npu import _C
from torch_npu._patches import Patch
from torch_npu.utils._error_code import ErrCode, pta_error

_Stock: Any = UntypedStorage  # The annotations of its private methods are wrong.
_moving = threading.Lock()


def share(storage: Any) -> tuple[Any, ...]:
    """The arguments of `open_shared`. They keep the bytes alive until they are used, once."""
    storage = getattr(storage, "_untyped_storage", storage)
    if storage.device.type != "npu":
        raise RuntimeError(
            f"_share_npu_: the storage must be on npu, got {storage.device}"
            + pta_error(ErrCode.PARAM)
        )
    device, size = storage.device.index, storage.nbytes()
    if size == 0:
        return device, None, 0, 0, None, 0, None, False
    _C._synchronize(device)  # Queues call this on a thread of their own, which has other streams.
    if _C._engine_name() == "cuda":
        _check_owned(storage)
        return device, *_C._engine_alias(storage)._share_cuda_()[1:]
    segment = _segment_of(storage)
    manager, name, _ = segment._share_filename_cpu_()
    segment._shared_incref()
    return device, name, size, 0, (manager, name), size, None, False


def open_shared(
    device: int | str | torch.device,
    handle: bytes,
    size: int,
    offset: int,
    counter: Any,
    counter_offset: int,
    event: bytes | None,
    event_sync_required: bool,
) -> UntypedStorage:
    storage = UntypedStorage(0, device=torch.device(device))
    if _C._engine_name() == "cuda":
        gpu = _C._physical_device(storage.device.index)
        donor = UntypedStorage._new_shared_cuda(
            gpu, handle, size, offset, counter, counter_offset, event, event_sync_required
        )
    else:
        donor = _Stock._new_shared_filename_cpu(*counter, size)
        donor._shared_decref()
    _C._take_bytes(storage, donor)
    return storage


def release(counter: Any, counter_offset: int) -> None:
    """For arguments that will not be opened."""
    if _C._engine_name() == "cuda":
        UntypedStorage._release_ipc_counter_cuda(counter, counter_offset)
    else:
        _Stock._new_shared_filename_cpu(*counter, counter_offset)._shared_decref()


def _check_owned(storage: UntypedStorage) -> None:
    if not _C._owns_bytes(storage):
        raise RuntimeError(
            "Cannot send an npu tensor that came from another process or from DLPack, or that is "
            "part of a combined tensor. Send a clone" + pta_error(ErrCode.NOT_SUPPORT)
        )


def _segment_of(storage: Any) -> Any:
    """A second mapping of the storage's bytes, which move to shared memory at the first call."""
    with _moving:
        address, segment = getattr(storage, "_npu_segment", (None, None))
        if address != storage.data_ptr() or _C._owns_bytes(storage):
            _check_owned(storage)
            segment = UntypedStorage._new_using_filename_cpu(storage.nbytes()).copy_(storage)
            mapping = UntypedStorage._new_shared_filename_cpu(*segment._share_filename_cpu_())
            _C._take_bytes(storage, mapping)
            storage._npu_segment = storage.data_ptr(), segment
        return segment


def install(patch: Patch) -> None:
    for kind in (UntypedStorage, torch.TypedStorage):
        patch.set(kind, _share_npu_=share, _new_shared_npu=staticmethod(open_shared))
        patch.set(kind, _release_ipc_counter_npu=staticmethod(release))
