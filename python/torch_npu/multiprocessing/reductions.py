"""How npu tensors and events are pickled for another process, which then sees the same memory."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions as _stock
from torch.multiprocessing.reductions import (
    StorageWeakRef,
    reduce_storage,
    reduce_tensor,
    shared_cache,
    storage_from_cache,
)

from torch_npu._patches import Patch
from torch_npu.multiprocessing import _storages
from torch_npu.npu.streams import Event
from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = ["rebuild_npu_event", "rebuild_npu_tensor"]


def rebuild_npu_event(device: Any, handle: bytes) -> Event:
    return Event.from_ipc_handle(device, handle)


def rebuild_npu_tensor(
    tensor_cls: type,
    tensor_size: torch.Size,
    tensor_stride: tuple[int, ...],
    tensor_offset: int,
    storage_cls: Any,
    dtype: torch.dtype,
    storage_device: int | str | torch.device,
    storage_handle: bytes | None,
    storage_size_bytes: int,
    storage_offset_bytes: int,
    requires_grad: bool,
    ref_counter_handle: Any,
    ref_counter_offset: int,
    event_handle: bytes | None,
    event_sync_required: bool,
) -> torch.Tensor:
    """The arguments are those of PyTorch's `rebuild_cuda_tensor`."""
    key = _key(storage_device, storage_handle, storage_offset_bytes)
    if storage_handle is None or storage_size_bytes == 0:
        storage = torch.UntypedStorage(0, device=torch.device(storage_device))
    elif (storage := storage_from_cache(storage_cls, key)) is not None:
        storage_cls._release_ipc_counter_npu(ref_counter_handle, ref_counter_offset)
    else:
        storage = storage_cls._new_shared_npu(
            storage_device,
            storage_handle,
            storage_size_bytes,
            storage_offset_bytes,
            ref_counter_handle,
            ref_counter_offset,
            event_handle,
            event_sync_required,
        )
        shared_cache[key] = StorageWeakRef(storage)
    typed = torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
    geometry = tensor_offset, tensor_size, tensor_stride, requires_grad
    tensor: torch.Tensor = _stock.rebuild_tensor(tensor_cls, typed, geometry)
    return tensor


def _key(device: Any, handle: bytes | None, offset: int) -> tuple[object, ...]:
    return torch.device(device), handle, offset


def _npu_reduce_tensor(tensor: torch.Tensor) -> Any:
    # PyTorch's checks apply, and it brings the parts of sparse and nested tensors back here.
    reduced = reduce_tensor(tensor)
    if tensor.device.type != "npu" or reduced[0] is not _stock.rebuild_tensor:
        return reduced
    if tensor.is_conj() or tensor.is_neg():
        raise RuntimeError(
            "Cannot send a lazily conjugated or negated npu tensor. Call resolve_conj() and "
            "resolve_neg() first" + pta_error(ErrCode.NOT_SUPPORT)
        )
    storage: Any = tensor._typed_storage()
    device, handle, size, offset, *lifetime = storage._share_npu_()
    shared_cache[_key(device, handle, offset)] = StorageWeakRef(storage)
    return rebuild_npu_tensor, (
        *(type(tensor), tensor.size(), tensor.stride(), tensor.storage_offset()),
        *(type(storage), tensor.dtype, device, handle, size, offset),
        *(tensor.requires_grad, *lifetime),
    )


def _npu_reduce_storage(storage: torch.UntypedStorage) -> Any:
    if storage.device.type == "npu":
        raise RuntimeError(
            "Cannot pickle an npu storage; pickle an npu tensor instead"
            + pta_error(ErrCode.NOT_SUPPORT)
        )
    return reduce_storage(storage)


def _npu_reduce_event(event: Event) -> Any:
    return rebuild_npu_event, (event.device, event.ipc_handle())


def _add_reductions_methods() -> None:
    patch = Patch("PyTorch's reducers have a branch for CUDA only. Libraries call them by name.")
    _storages.install(patch)
    patch.set(_stock, reduce_tensor=_npu_reduce_tensor, reduce_storage=_npu_reduce_storage)
    ForkingPickler.register(torch.Tensor, _npu_reduce_tensor)
    ForkingPickler.register(torch.nn.Parameter, _npu_reduce_tensor)
    ForkingPickler.register(torch.UntypedStorage, _npu_reduce_storage)
    ForkingPickler.register(Event, _npu_reduce_event)
