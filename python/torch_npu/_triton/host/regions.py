"""The memory that a launch may touch, in place."""

import bisect
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from torch_npu import _C
from torch_npu._triton.host import formats
from torch_npu._triton.host.formats import Array
from torch_npu.npu import _memory_reports

_ON_HOST = _C._engine_name() == "host"


class _OnGpu:
    """Indexed like an array. Only the elements that are named cross the bus."""

    def __init__(self, elements: torch.Tensor) -> None:
        self._elements = elements

    def _moved(self, array: Array) -> torch.Tensor:
        return formats.as_tensor(array).to(self._elements.device)

    def __getitem__(self, index: Array) -> Array:
        return self._elements[self._moved(index)].cpu().numpy()

    def __setitem__(self, index: Array, values: Array) -> None:
        self._elements[self._moved(index)] = self._moved(values)


class Region:
    """The bytes of a storage. `origin` is where the kernel's pointer to it points."""

    def __init__(self, name: str, start: int, size: int, origin: int, gpu: int | None) -> None:
        self.name, self.start, self.size, self.origin = name, start, size, origin
        self.gpu = gpu
        self._views: dict[int, Any] = {}

    @staticmethod
    def of(name: str, tensor: torch.Tensor) -> "Region":
        storage = tensor.untyped_storage()
        start = storage.data_ptr()
        origin = start + int(tensor.storage_offset()) * tensor.element_size()
        if tensor.is_cpu and not _ON_HOST:  # Any other access waits for the GPU by itself.
            torch.cuda.current_stream().synchronize()
        gpu = None if tensor.is_cpu else _gpu_of(tensor.get_device())
        return Region(f"`{name}`", start, storage.nbytes() if start else 0, origin, gpu)

    def elements(self, dtype: Any) -> Any:
        """All of it, as integers of that size."""
        itemsize = dtype.itemsize
        if itemsize not in self._views:
            self._views[itemsize] = self._view(dtype, self.size // itemsize)
        return self._views[itemsize]

    def _view(self, dtype: Any, count: int) -> Any:
        if self.gpu is None:
            layout = {"data": (self.start, False), "shape": (count,), "typestr": dtype.str}
            exposed = SimpleNamespace(__array_interface__={**layout, "version": 3})
            return np.asarray(exposed) if count else np.empty(0, dtype)
        device = torch.device("cuda", self.gpu)
        storage = torch._C._construct_storage_from_data_pointer(self.start, device, self.size)
        empty = torch.empty(0, dtype=formats.INTEGERS[dtype.itemsize], device=device)
        return _OnGpu(empty.set_(storage, 0, (count,), (1,)))


def _gpu_of(device: int) -> int | None:
    return None if _ON_HOST else _C._physical_device(device)


class Allocations:
    """Every npu tensor's memory, for pointers that a kernel makes from integers."""

    def __init__(self) -> None:
        self._regions = sorted(
            (
                Region("a tensor", at, block["requested_size"], at, _gpu_of(segment["device"]))
                for segment in _memory_reports._snapshot()["segments"]
                for block in segment["blocks"]
                if block["state"] != "inactive"
                for at in [block["address"]]
            ),
            key=lambda region: region.start,
        )

    def nearest(self, address: int) -> list[Region]:
        """The last one that starts at or before it, if any does."""
        count = bisect.bisect(self._regions, address, key=lambda region: region.start)
        return self._regions[max(count - 1, 0) : count]
