"""Sparse npu tensors in files. PyTorch takes them for a device's that has no storages."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_npu._patches import Patch
from torch_npu.utils import _restoring


def _parts(tensor: Tensor) -> tuple[Any, ...]:
    """As `_rebuild_sparse_tensor` takes them."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor._indices(), tensor._values(), tensor.shape, tensor.is_coalesced()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values(), tensor.shape
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values(), tensor.shape


def reduce(tensor: Tensor) -> tuple[Any, ...]:
    """The form that sparse CPU and CUDA tensors have."""
    rebuild = torch._utils._rebuild_sparse_tensor, (tensor.layout, _parts(tensor))
    if not tensor.requires_grad:
        return rebuild
    return torch._tensor._rebuild_from_type_v2, (
        rebuild[0],
        Tensor,
        rebuild[1],
        {"requires_grad": True},
    )


def install() -> None:
    stock = torch._utils._rebuild_device_tensor_from_cpu_tensor

    @functools.wraps(stock)
    def rebuild(data: Tensor, dtype: torch.dtype, device: str, requires_grad: bool) -> Any:
        restore = _restoring.loader().get("restore_location")
        if restore is None or data.layout == torch.strided or not str(device).startswith("npu"):
            return stock(data, dtype, device, requires_grad)
        parts = [
            _restoring.moved(part, lambda storage: restore(storage, device))
            if isinstance(part, Tensor)
            else part
            for part in _parts(data)
        ]
        return torch._utils._rebuild_sparse_tensor(data.layout, parts).requires_grad_(requires_grad)

    Patch(
        "From a non-zip file, PyTorch copies a sparse CPU tensor to its device before it has read "
        "the values. Ascend and earlier releases write that form."
    ).set(torch._utils, _rebuild_device_tensor_from_cpu_tensor=rebuild)
