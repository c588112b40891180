"""What modules need on npu, beyond the `npu()` that PyTorch generates."""

from typing import Any

import torch

from torch_npu import _C
from torch_npu._formats import Format
from torch_npu._patches import Patch
from torch_npu.utils import _data_parallel


def cast_weight(self: torch.nn.Module, device: Any) -> None:
    """Gives the linear layers' npu weights the format FRACTAL_NZ, if the options ask for it.

    They do after `allow_internal_format = True` and `set_mm_bmm_format_nd(False)`.
    """
    on_npu = device is None or torch.device(device).type == "npu"
    options = _C._npu_getOption("ALLOW_INTERNAL_FORMAT"), _C._npu_getOption("MM_BMM_ND_ENABLE")
    if not on_npu or options != (b"enable", b"disable"):
        return
    for module in self.modules():
        if isinstance(module, torch.nn.Linear) and module.weight.device.type == "npu":
            torch.ops.npu.npu_format_cast_.acl_format(module.weight.detach(), Format.FRACTAL_NZ)


def _install() -> None:
    _data_parallel.install()
    lazy: Any = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]
    Patch("Lazy modules refuse every tensor method that is not on a list.").add(
        lazy._allowed_methods,
        [torch.Tensor.npu],  # type: ignore[attr-defined]
    )
