"""The methods that show a storage's bytes to another process. The bytes stay where they are."""

import threading
from typing import Any

import torch
from torch import UntypedStorage

from torch_npu import _C
from torch_npu._patches import Patch
from torch_npu.utils._error_code import ErrCode, pta_error

_sending = threading.Lock()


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
    _check_owned(storage)
    _finish_work(device)
    if _C._engine_name() == "cuda":
        return device, *_C._engine_alias(storage)._share_cuda_()[1:]
    with _sending:
        handle, offset, counter, counter_offset = _C._send_bytes(storage)
    return device, handle, size, offset, counter, counter_offset, None, False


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
        _C._take_bytes(storage, donor)
    else:
        _C._receive_bytes(storage, counter)
    return storage


def release(counter: Any, counter_offset: int) -> None:
    """For arguments that will not be opened."""
    if _C._engine_name() == "cuda":
        UntypedStorage._release_ipc_counter_cuda(counter, counter_offset)
    else:
        _C._decline_bytes(counter)


def _check_owned(storage: UntypedStorage) -> None:
    if not _C._owns_bytes(storage):
        raise RuntimeError(
            "Cannot send an npu tensor that came from another process or from DLPack, or that is "
            "part of a combined tensor. Send a clone" + pta_error(ErrCode.NOT_SUPPORT)
        )


def _finish_work(device: int) -> None:
    """Of all streams: a queue sends on a thread of its own, which has other current streams."""
    try:
        _C._synchronize(device)
    except RuntimeError as error:
        if threading.current_thread().daemon:  # A queue's thread prints an error and goes on.
            _C._fail_at_next_wait(device, f"A tensor was not sent to another process: {error}")
        raise


def install(patch: Patch) -> None:
    for kind in (UntypedStorage, torch.TypedStorage):
        patch.set(kind, _share_npu_=share, _new_shared_npu=staticmethod(open_shared))
        patch.set(kind, _release_ipc_counter_npu=staticmethod(release))
