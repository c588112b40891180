"""Going on after a fault of the hardware. anynpu has none, so no tensor is ever unsafe."""

import torch

from torch_npu.utils._error_code import ErrCode, pta_error


def check_npu_tensor_is_safe(tensor_obj: torch.Tensor) -> bool:
    if not isinstance(tensor_obj, torch.Tensor):
        raise RuntimeError(
            f"tensor_obj must be a Tensor, got {type(tensor_obj)}" + pta_error(ErrCode.TYPE)
        )
    return True


def update_npu_tensor_to_safe(tensor_obj: torch.Tensor) -> None:
    check_npu_tensor_is_safe(tensor_obj)
