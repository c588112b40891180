"""anynpu's `torch_npu`: an Ascend device for PyTorch, on CPUs and NVIDIA GPUs.

This is an independent implementation. It is not Huawei's, and was not checked on Ascend hardware.
"""

import importlib
from typing import Any

import torch

from torch_npu import version
from torch_npu.version import __version__

# Native code built for another torch would crash, so this comes before it is loaded.
if torch.__version__.partition("+")[0] != __version__.partition("+")[0]:
    raise ImportError(
        f"anynpu was built for torch {__version__.partition('+')[0]} but found "
        f"{torch.__version__}. Rebuild it by running this in its source folder: "
        "pip install --force-reinstall --no-deps --no-cache-dir ."
    )

from torch_npu import _activation, distributed, multiprocessing, npu, optim, utils
from torch_npu._dtype_codes import DTYPE_CODES as _DTYPE_CODES
from torch_npu._formats import Format, get_npu_format
from torch_npu._formats import npu_format_cast as npu_format_cast
from torch_npu._silent_check.checksum import matmul_checksum
from torch_npu.npu._hardware import obfuscation_calculate as obfuscation_calculate
from torch_npu.npu._hardware import obfuscation_finalize as obfuscation_finalize
from torch_npu.npu._hardware import obfuscation_initialize as obfuscation_initialize
from torch_npu.npu.streams import _erase_stream as erase_stream
from torch_npu.utils.hif8_tensor import _HiFloat8Tensor as HiFloat8Tensor

globals().update(_DTYPE_CODES)
_activation.activate()
_operators = _activation.operators()
globals().update({name: op for name, op in _operators.items() if name not in globals()})

__all__ = ["Format", "__version__", "erase_stream", "get_npu_format", "npu", "utils", "version"]
__all__ += ["HiFloat8Tensor", "distributed", "matmul_checksum", "multiprocessing", "optim"]
__all__ += [name for name in _operators if not name.startswith("_")]


def __getattr__(name: str) -> Any:
    if name in ("atb", "contrib", "op_plugin", "profiler"):
        return importlib.import_module(f"{__name__}.{name}")
    raise _activation.missing_operator(__name__, name)


def _autoload() -> None:
    """Importing this package has already activated the device."""


_apply_all_patches = _autoload
_apply_patches = _activation.apply_patches

_activation.follow_environment()
