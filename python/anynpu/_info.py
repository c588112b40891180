"""`anynpu info`: what a program would get if it ran now, and why."""

import os
import platform
import sys

from anynpu import _cann
from anynpu._check.terminal import size


def run() -> int:
    # PyTorch would wrap the error for a bad setting in one of its own.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    os.environ["TORCH_NPU_COMPACT_ERROR_OUTPUT"] = "1"
    os.environ["TORCH_NPU_WARNING_DISABLE"] = "1"
    try:
        rows = _rows()
    except (ImportError, RuntimeError) as error:
        print(f"anynpu: {error}", file=sys.stderr)
        return 1
    for name, value in rows:
        print(f"{name:<9}{value}")
    return 0


def _rows() -> list[tuple[str, str]]:
    import torch

    import torch_npu
    from torch_npu import _C

    chip, on_gpu = _C._chip(), _C._engine_name() == "cuda"
    rules = os.environ.get("ANYNPU_RULES", "").strip().lower() or "enforce"
    waived = os.environ.get("ANYNPU_WAIVE", "").strip(" ,")
    profile = os.environ.get("ANYNPU_PROFILE", "").strip()
    rows = [
        ("engine", _C._engine_name()),
        ("CUDA", f"{'in use' if on_gpu else 'not in use'}: {_C._engine_reason()}"),
        ("chip", f"{chip.name} ({chip.family}), {size(chip.memory_bytes)}"),
        ("rules", f"{rules}, except {waived}" if waived else rules),
        *([("profile", profile)] if profile else []),
        ("devices", str(_C._npu_getDeviceCount())),
    ]
    for device in range(_C._npu_getDeviceCount()):
        gpu = _C._physical_device(device)
        behind = f"GPU {gpu}, {torch.cuda.get_device_name(gpu)}" if on_gpu else "the CPU"
        rows.append((f"  npu:{device}", f"{size(_C._capacity(device))} on {behind}"))
    return [
        *rows,
        ("anynpu", torch_npu.__version__.partition("+anynpu.")[2]),
        ("torch", torch.__version__),
        ("Python", platform.python_version()),
        ("CANN", f"the interface of {_cann.version()}"),
    ]
