"""What `triton.runtime.driver.active` tells a program about its device."""

import statistics
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from triton.backends.compiler import BaseBackend, GPUTarget
from triton.backends.driver import DriverBase
from triton.backends.nvidia.driver import CudaDriver

from torch_npu import _C, _hidden_cuda, npu

_MEASURED_MILLISECONDS = 20  # For each configuration of an autotuned kernel, after its first run.
_ACT_FOR_OTHERS = sys.stdlib_module_names | {"triton"}
_USE_THE_GPU = ("torch_npu._triton.gpu.compiler", "torch_npu._triton.install")


class _Utilities:
    def get_device_properties(self, device: object) -> dict[str, int]:
        chip = _C._chip()
        cores = {"num_aicore": chip.cube_cores, "num_vectorcore": chip.vector_cores}
        return {"max_shared_mem": 1, **cores}

    def get_arch(self) -> str:
        return _C._chip().name

    def get_aicore_num(self) -> int:
        return _C._chip().cube_cores

    def get_aivector_core_num(self) -> int:
        return _C._chip().vector_cores


def _benchmark(call: Callable[[], object], quantiles: Sequence[float] = (), **_: Any) -> Any:
    """Like triton.testing.do_bench, but brief: these times say nothing of Ascend's."""
    call()
    times: list[float] = []
    while len(times) < 25 and sum(times) < _MEASURED_MILLISECONDS:
        start, end = npu.Event(enable_timing=True), npu.Event(enable_timing=True)
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    times.sort()
    return [times[round(q * (len(times) - 1))] for q in quantiles] or statistics.mean(times)


class NPUDriver(DriverBase):  # type: ignore[misc]
    utils = _Utilities()

    @staticmethod
    def is_active() -> bool:
        """Triton and its users expect one active driver. With a GPU, that is `SharedDriver`."""
        return not CudaDriver.is_active()

    def get_current_target(self) -> Any:
        return GPUTarget("npu", _C._chip().name, 0)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("npu", npu.current_device())

    def get_device_interface(self) -> Any:
        return npu

    def get_current_device(self) -> int:
        return npu.current_device()

    def set_current_device(self, device: int) -> None:
        npu.set_device(device)

    def get_current_stream(self, device: int | None = None) -> int:
        return _C._npu_getCurrentRawStream(npu.current_device() if device is None else device)

    def get_benchmarker(self) -> Any:
        return _benchmark

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(1, device="npu")

    def clear_cache(self, cache: torch.Tensor) -> None:
        cache.zero_()

    def map_python_to_cpp_type(self, name: str) -> str:
        raise NotImplementedError("anynpu cannot compile a Triton kernel ahead of time")


class NPUBackend(BaseBackend):  # type: ignore[misc]
    """Only names the target, for the keys of caches. `Kernel` is what builds for it."""

    @staticmethod
    def supports_target(target: Any) -> bool:
        return bool(target.backend == "npu")

    def hash(self) -> str:
        return f"anynpu-{_C._engine_name()}-{self.target.arch}"

    def _refuse(self, *_: Any) -> Any:
        raise NotImplementedError("anynpu cannot compile a Triton kernel ahead of time: launch it")

    parse_options = add_stages = load_dialects = get_module_map = _refuse


def _is_for_the_gpu(frame: FrameType | None) -> bool:
    """Whether Triton is working for PyTorch's compilers, or on a kernel for the GPU."""
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in _ACT_FOR_OTHERS:
            return module in _USE_THE_GPU or _hidden_cuda.needs_the_truth(frame)
        frame = frame.f_back
    return True


class SharedDriver(CudaDriver):  # type: ignore[misc]
    """CUDA's driver to those who need the GPU, and the npu's to everyone else."""

    def __init__(self) -> None:
        """Leaves CUDA alone until somebody asks for it."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__"):
            return super().__getattribute__(name)
        own = super().__getattribute__("__dict__")
        if not _is_for_the_gpu(sys._getframe(1)):
            return getattr(NPUDriver(), name)
        if "cuda" not in own:
            own["cuda"] = CudaDriver()
        return getattr(own["cuda"], name)


def create() -> Any:
    return NPUDriver() if NPUDriver.is_active() else SharedDriver()
