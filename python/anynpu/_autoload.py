"""What `import torch` calls."""

import importlib
import os


def autoload() -> None:
    """Activates the npu device, unless that would take a GPU from a program that did not ask.

    With any PrivateUse1 backend registered, backward() on `cuda` tensors no longer works.
    """
    if os.environ.get("ANYNPU_ENGINE", "").strip() or not _torch_can_use_a_gpu():
        importlib.import_module("torch_npu")


def _torch_can_use_a_gpu() -> bool:
    import torch

    # Asks NVML. torch.cuda.is_available() would initialise CUDA, and spoil later forks.
    return torch.backends.cuda.is_built() and torch.cuda._device_count_nvml() > 0
