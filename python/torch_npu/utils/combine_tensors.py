"""Moves tensors into one flat buffer, so that a single operator can update them all."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu.utils._error_code import ErrCode, pta_error

__all__ = ["get_part_combined_tensor", "is_combined_tensor_valid", "npu_combine_tensors"]


def _whole_storage(tensor: Tensor) -> Tensor:
    size = torch.ops.npu.get_storage_size(tensor)
    return tensor.detach().as_strided((size,), (1,), 0)


def _holds_its_values(tensor: Tensor) -> bool:
    has_bytes = tensor.numel() == 0 or tensor.data_ptr() != 0
    return has_bytes and not tensor.is_neg() and not tensor.is_conj()


def _checked(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    def refuse(index: int, rule: str, code: ErrCode) -> RuntimeError:
        return RuntimeError(f"npu_combine_tensors: tensor {index} must {rule}" + pta_error(code))

    device = torch.device("npu", torch.accelerator.current_device_index())
    checked: list[Tensor] = []
    for index, tensor in enumerate(tensors):
        if tensor is None:
            raise refuse(index, "not be None", ErrCode.PARAM)
        checked.append(tensor)
        if tensor.dtype != (dtype := checked[0].dtype):
            raise refuse(index, f"be {dtype} like the first, got {tensor.dtype}", ErrCode.TYPE)
        if tensor.device != device:
            raise refuse(
                index, f"be on the current device, {device}, got {tensor.device}", ErrCode.VALUE
            )
        if not _holds_its_values(tensor):
            rule = "hold its own values, not be a tensor subclass, a lazy view or a zero tensor"
            raise refuse(index, rule, ErrCode.VALUE)
        if not tensor.is_contiguous():
            raise refuse(index, f"be contiguous, got strides {tensor.stride()}", ErrCode.VALUE)
    return checked


def npu_combine_tensors(
    list_of_tensor: Sequence[Tensor | None], require_copy_value: bool = True
) -> Tensor | None:
    """Points the tensors' storages at consecutive parts of a new 1-D tensor, and returns that.

    The tensors keep their identity and shape, and their views follow. Without
    `require_copy_value` they become zero. The result is None if there are no elements.
    """
    tensors = _checked(list_of_tensor)
    sizes = [torch.ops.npu.get_storage_size(tensor) for tensor in tensors]
    if sum(sizes) == 0:
        return None
    combined = torch.zeros(sum(sizes), dtype=tensors[0].dtype, device=tensors[0].device)
    index = 0
    for tensor, size in zip(tensors, sizes, strict=True):
        if require_copy_value:
            combined[index : index + size].copy_(_whole_storage(tensor))
        torch.ops.npu.npu_change_data_ptr(tensor, combined, index)
        index += size
    return combined


def get_part_combined_tensor(
    combined_tensor: Tensor | None, index: int, size: int
) -> Tensor | None:
    """An alias of `size` elements from `index` on, or None if there is no buffer or no size."""
    if combined_tensor is None or size == 0:
        return None
    available = torch.ops.npu.get_storage_size(combined_tensor)
    if index < 0 or size < 0 or index + size > available:
        raise RuntimeError(
            f"get_part_combined_tensor: {size} elements from {index} on are not within the "
            f"{available} of the combined tensor" + pta_error(ErrCode.VALUE)
        )
    part = torch.empty(size, dtype=combined_tensor.dtype, device=combined_tensor.device)
    torch.ops.npu.npu_change_data_ptr(part, combined_tensor, index)
    return part


def is_combined_tensor_valid(
    combined_tensor: Tensor | None, list_of_tensor: Sequence[Tensor | None]
) -> bool:
    """Whether each tensor is contiguous and starts inside the buffer."""
    if len(list_of_tensor) == 0:
        return True
    if combined_tensor is None:
        return False
    start = combined_tensor.data_ptr()
    end = start + combined_tensor.untyped_storage().nbytes()
    return all(
        tensor is not None and tensor.is_contiguous() and start <= tensor.data_ptr() < end
        for tensor in list_of_tensor
    )
