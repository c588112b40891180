"""Makes `npu` PyTorch's accelerator."""

import functools
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.utils.checkpoint

from anynpu import _cann, _vllm_ascend
from torch_npu import _C, _compiler_hooks, _cores, _exit, _hidden_cuda, _printing, _warnings, npu
from torch_npu._patches import Patch
from torch_npu.distributed import _registration, distributed_c10d
from torch_npu.multiprocessing import reductions
from torch_npu.utils import (
    _error_code,
    _module,
    _step,
    dlpack,
    serialization,
    storage,
    tensor_methods,
)


def activate() -> None:
    _C._activate(_warnings.warn, _warnings.user_frames)
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", npu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _add_names()
    # On an Ascend machine the login shell sets it, and libraries count on that.
    os.environ["ASCEND_HOME_PATH"] = os.environ.get("ASCEND_HOME_PATH") or str(_cann.home())
    _exit.install()
    _registration.register()
    if _C._engine_name() == "host":
        # Autograd's own thread would start a second OpenMP team. With more threads than cores,
        # OpenMP stops spinning, and every parallel kernel of the process then starts late.
        torch.autograd.set_multithreading_enabled(False)

    # Checkpointing saves this device's random state when it gets no tensor to go by.
    torch.utils.checkpoint.DefaultDeviceType.set_device_type("npu")
    _hidden_cuda.install()
    _printing.install()
    for module in (_module, dlpack, serialization, storage, tensor_methods):
        module._install()
    reductions._add_reductions_methods()
    _explain_missing_operators()
    _error_code._report_uncoded_exceptions()
    importlib.import_module("torch_npu._fake")
    importlib.import_module("torch_npu._silent_check.operator")
    _compiler_hooks.install()
    _vllm_ascend.install()
    _start_checking_if_asked()


def _add_names() -> None:
    patch = Patch("Ascend's package adds these names to PyTorch, and programs use them.")
    activity = torch.profiler.ProfilerActivity
    patch.set(activity, NPU=activity.PrivateUse1)
    patch.set(torch.version, cann=_cann.version())
    patch.set(torch.compiler, npugraph_mark_step_begin=_compiler_hooks.npugraph_mark_step_begin)
    patch.set(torch.nn.Module, cast_weight=_module.cast_weight)
    patch.set(
        torch.distributed,
        is_hccl_available=distributed_c10d.is_hccl_available,
        reinit_process_group=distributed_c10d.reinit_process_group,
    )
    # So that `import torch.npu.amp` finds the module that is already loaded.
    ours = [name for name in list(sys.modules) if name.startswith("torch_npu.npu.")]
    patch.add(sys.modules, {name.replace("_npu", "", 1): sys.modules[name] for name in ours})


def _explain_missing_operators() -> None:
    look_up: Any = torch._ops._OpNamespace.__getattr__

    @functools.wraps(look_up)
    def explained(self: Any, name: str) -> object:
        try:
            return look_up(self, name)
        except AttributeError:
            if name.startswith("__") or vars(self).get("name") not in ("npu", "atb"):
                raise
        raise missing_operator(self.__name__, name)

    Patch("PyTorch's error would not say that Ascend may have the operator.").set(
        torch._ops._OpNamespace, __getattr__=explained
    )


def missing_operator(module: str, name: str) -> AttributeError:
    return AttributeError(
        f"module {module!r} has no attribute {name!r}: anynpu does not implement an operator of "
        "this name. Its docs/compatibility.md lists the ones that it lacks"
    )


def _start_checking_if_asked() -> None:
    if directory := os.environ.get("_ANYNPU_CHECK_DIRECTORY"):
        from anynpu._check.collector import Collector

        Collector(Path(directory)).start()
    if "TORCH_NPU_SANITIZER" in os.environ:  # Whatever its value, as on Ascend.
        from torch_npu.npu._sanitizer import enable_npu_sanitizer

        enable_npu_sanitizer()


def apply_patches(patches: Sequence[Sequence[Any]]) -> None:
    """Each is a dotted name under `torch`, and what to put there."""
    patch = Patch("A program asked for it, through torch_npu._apply_patches.")
    for path, value in patches:
        *owners, name = path.split(".")
        patch.set(functools.reduce(getattr, owners, torch), **{name: value})


def follow_environment() -> None:
    """Starts what variables ask for. The package must be complete by now."""
    npu._lazy_call(_cores.follow_device)
    _step._install()
    if os.environ.get("TORCH_TRANSFER_TO_NPU", "").strip() == "1":
        importlib.import_module("torch_npu.contrib.transfer_to_npu")


def operators(spaces: Sequence[str] = ("npu", "atb")) -> dict[str, torch._ops.OpOverloadPacket]:
    """The operators that are also attributes of `torch_npu`."""
    found = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition(".")[0].partition("::")
        if space in spaces:
            found[name] = getattr(getattr(torch.ops, space), name)
    return found
