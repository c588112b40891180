"""Inputs, skips and timing for tests."""

import contextlib
import functools
import itertools
import json
import os
import statistics
import unittest
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch.testing._internal import common_cuda

import torch_npu
from torch_npu import _text
from torch_npu.utils._versions import _is_gte_cann_version

_Test = TypeVar("_Test", bound=Callable[..., Any])
_Pair = tuple[torch.Tensor, torch.Tensor]


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', '0')}"


def set_npu_device() -> str:
    torch_npu.npu.set_device(get_npu_device())
    return get_npu_device()


def _with_npu_copy(cpu: torch.Tensor, npu_format: int, device: str | None) -> _Pair:
    on_npu = cpu.to(device or get_npu_device())
    return cpu, on_npu if npu_format == -1 else torch_npu.npu_format_cast(on_npu, npu_format)


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: str | None = None
) -> _Pair:
    """The same random values on the CPU and the npu. `item` is (NumPy dtype, format, shape)."""
    dtype, npu_format, shape = item[:3]
    values = np.asarray(np.random.uniform(minValue, maxValue, shape)).astype(dtype)
    return _with_npu_copy(torch.from_numpy(values), npu_format, device)


def create_dtype_tensor(
    shape: Sequence[int],
    dtype: torch.dtype,
    npu_format: int = -1,
    min_value: int = -5,
    max_value: int = 5,
    no_zero: bool = False,
    device: str | None = None,
) -> _Pair:
    """As create_common_tensor. A dtype other than bool, float16 and float32 gives int32."""
    if dtype == torch.bool:
        cpu = torch.from_numpy(np.random.randint(0, 2, shape)).bool()
    elif dtype in (torch.float16, torch.float32):
        cpu = torch.from_numpy(np.random.uniform(min_value, max_value, shape)).to(dtype)
    else:
        cpu = torch.from_numpy(np.random.randint(min_value, max_value + 1, shape)).int()
    return _with_npu_copy(cpu.masked_fill(cpu == 0, 1) if no_zero else cpu, npu_format, device)


def _skip_when(reason_to_skip: Callable[[], str | None]) -> Callable[[_Test], _Test]:
    def decorate(test: _Test) -> _Test:
        @functools.wraps(test)
        def run(*args: Any, **kwargs: Any) -> Any:
            if reason := reason_to_skip():
                raise unittest.SkipTest(reason)
            return test(*args, **kwargs)

        return run  # type: ignore[return-value]

    return decorate


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[_Test], _Test]:
    """Skips the test on other chips. Names are prefixes: Ascend910B, Ascend910_93, Ascend950."""

    def reason() -> str | None:
        name = torch_npu.npu.get_device_name()
        prefix = next((p for p in ("Ascend910_93", "Ascend950") if name.startswith(p)), name[:10])
        return None if prefix in supported_devices else f"Only for {supported_devices}, not {name}"

    return _skip_when(reason)


def SkipIfNotGteCANNVersion(version: str, module: str = "CANN") -> Callable[[_Test], _Test]:
    too_old = not _is_gte_cann_version(version)
    return _skip_when(lambda: f"Needs {module} {version} or later" if too_old else None)


@contextlib.contextmanager
def freeze_rng_state() -> Iterator[None]:
    """Restores the CPU's generator, and no other."""
    with torch.random.fork_rng(devices=[], device_type="npu"):
        yield


@functools.cache
def get_cycles_per_ms() -> float:
    """What to give torch.npu._sleep for one millisecond."""

    def measure() -> float:
        cycles = 5_000_000
        start, end = (torch_npu.npu.Event(enable_timing=True) for _ in range(2))
        start.record()
        torch_npu.npu._sleep(cycles)
        end.record()
        end.synchronize()
        return cycles / start.elapsed_time(end)

    return statistics.median(measure() for _ in range(5))


def test_2args_broadcast(
    fn: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> list[list[np.ndarray[Any, Any]]]:
    """[cpu, npu] results of `fn` for two pairs of shapes that broadcast."""
    results = []
    for shape in ((1, 1, 1), (4, 5)):
        a, b = (create_dtype_tensor(s, torch.float32) for s in ((2, 3, 4, 5), shape))
        results.append([fn(x, y).cpu().numpy() for x, y in zip(a, b, strict=True)])
    return results


test_2args_broadcast.__test__ = False  # type: ignore[attr-defined]


def check_operators_in_prof(
    expected_operators: Sequence[str], prof: Any, unexpected_operators: Sequence[str] | None = None
) -> bool:
    seen = {average.key for average in prof.key_averages()}
    return seen.issuperset(expected_operators) and seen.isdisjoint(unexpected_operators or ())


def is_iterable(obj: Any) -> bool:
    try:
        iter(obj)
    except TypeError:
        return False
    return True


def iter_indices(tensor: torch.Tensor) -> Iterable[int | tuple[int, ...]]:
    """Every element's index: a number at rank 1, and none at rank 0."""
    if tensor.dim() < 2:
        return range(len(tensor) if tensor.dim() else 0)
    return itertools.product(*map(range, tensor.shape))


class SkipIfNoLapack:
    def __call__(self, test: _Test) -> _Test:
        return _skip_when(lambda: None if torch._C.has_lapack else "Needs LAPACK")(test)


class SkipIfNotRegistered:
    def __call__(self, op_name: str, message: str) -> Callable[[_Test], _Test]:
        """Skips the test without the operator, which is `namespace::name`, or a name in `npu`."""
        space, _, name = op_name.rpartition("::")

        def reason() -> str | None:
            known = hasattr(getattr(torch.ops, space or "npu"), name)
            return None if known else f"Needs {op_name}: {message}"

        return _skip_when(reason)


class Baseline:
    """Reference figures by name, kept in a JSON object between runs."""

    _changed: ClassVar[set["Baseline"]] = set()

    def __init__(self, baselineFile: str | os.PathLike[str]) -> None:
        self._path = Path(baselineFile)
        self._figures = _text.read_json(self._path) if self._path.exists() else {}
        if not isinstance(self._figures, dict):
            raise ValueError(f"{self._path} must hold a JSON object")

    def get_baseline(self, resourceId: str) -> Any:
        return self._figures.get(resourceId)

    def set_baseline(self, resourceId: str, baseline: Any) -> None:
        self._figures[resourceId] = baseline
        self._changed.add(self)

    def save_baseline(self) -> None:
        draft = self._path.with_name(f"{self._path.name}.{os.getpid()}")
        draft.write_text(json.dumps(self._figures, indent=2))
        draft.replace(self._path)
        self._changed.discard(self)


def dump_baseline() -> None:
    """Saves every Baseline that has changed."""
    for baseline in list(Baseline._changed):
        baseline.save_baseline()


# PyTorch's fixtures for gradient scaling.
def _create_scaling_case(device: str = "npu", *args: Any, **kwargs: Any) -> Any:
    return common_cuda._create_scaling_case(device, *args, **kwargs)


def _create_scaling_models_optimizers(device: str = "npu", *args: Any, **kwargs: Any) -> Any:
    return common_cuda._create_scaling_models_optimizers(device, *args, **kwargs)
