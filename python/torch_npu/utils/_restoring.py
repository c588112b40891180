"""Moves tensors to their device while torch.load is still reading them."""

import sys
from typing import Any

import torch
from torch import Tensor


def loader() -> dict[str, Any]:
    """The variables of the torch.load in progress, if any. PyTorch publishes too few of them."""
    codes = torch.serialization._load.__code__, torch.serialization._legacy_load.__code__
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code not in codes:
        frame = frame.f_back
    return dict(frame.f_locals) if frame is not None else {}


def moved(tensor: Tensor, place: Any) -> Tensor:
    """The tensor over `place(storage)`.

    The loader of non-zip files fills storages only at the end, so it is given the new one to fill.
    """
    old = tensor.untyped_storage()
    new = vars(old)["_moved_to"] if "_moved_to" in vars(old) else place(old)
    if new is not old:
        vars(old)["_moved_to"] = new  # For its other views.
    for typed in loader().get("deserialized_objects", {}).values():
        if getattr(typed, "_untyped_storage", None) is old:
            typed._untyped_storage = new
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=new.device).set_(new, *geometry)
