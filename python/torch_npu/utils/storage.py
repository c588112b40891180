"""npu storages, and the form in which torch_npu 1.8 to 2.0, 2.7 and 2.8 saved their tensors."""

from typing import Any

import torch

from torch_npu import _C
from torch_npu._patches import Patch
from torch_npu.utils import _restoring

__all__: list[str] = []


def _placed(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """The file tags the storage `cpu`, and `map_location` has seen that. It means the device."""
    map_location = _restoring.loader().get("map_location")
    location = f"npu:{_C._npu_getDevice()}"
    if storage.device.type != "cpu" or isinstance(map_location, (str, bytes, torch.device)):
        return storage
    if isinstance(map_location, dict):
        if "cpu" in map_location:
            return storage
        location = str(map_location.get(location, location))
    elif map_location is not None and (mapped := map_location(storage, location)) is not None:
        return mapped  # type: ignore[no-any-return]
    return torch.serialization.default_restore_location(storage, location)  # type: ignore[no-any-return]


def _rebuild_npu_tensor(
    storage: torch.TypedStorage,
    storage_offset: int,
    size: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
    backward_hooks: Any,
    npu_storage_info: bool | int = True,
) -> torch.Tensor:
    """Checkpoints name this function. The last argument is a format, unless it is a bool."""
    # In place, because the loader of non-zip files fills this very object later.
    storage._untyped_storage = _placed(storage._untyped_storage)
    tensor: torch.Tensor = torch._utils._rebuild_tensor_v2(
        storage, storage_offset, size, stride, False, backward_hooks
    )
    has_format = not isinstance(npu_storage_info, bool) and npu_storage_info >= 0
    if has_format and storage._untyped_storage.device.type == "npu":
        torch.ops.npu.npu_format_cast_.acl_format(tensor, npu_storage_info)
    return tensor.requires_grad_(requires_grad)


def _install() -> None:
    torch.serialization.add_safe_globals([_rebuild_npu_tensor])

    def is_shared(self: torch.UntypedStorage) -> bool:
        return self.device.type == "npu" or bool(torch._C.StorageBase.is_shared(self))  # type: ignore[attr-defined]

    Patch("Like CUDA's memory, npu's goes to other processes without share_memory_().").set(
        torch.UntypedStorage, is_shared=is_shared
    )
