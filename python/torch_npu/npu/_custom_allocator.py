"""Device memory from a program's own C functions."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import NamedTuple

from torch_npu import _C


class Functions(NamedTuple):
    allocate: int
    free: int

    @contextlib.contextmanager
    def in_use(self, device: int) -> Iterator[None]:
        outer = _C._exchange_thread_allocator(device, *self)
        try:
            yield
        finally:
            _C._exchange_thread_allocator(device, *outer)


class NPUPluggableAllocator:
    """Two functions of a shared library, which hand out memory from `aclrtMalloc`:

    void* allocate(ssize_t bytes, int device, aclrtStream stream);
    void free(void* block, ssize_t bytes, int device, aclrtStream stream);
    """

    def __init__(self, path_to_so_file: str, alloc_fn_name: str, free_fn_name: str) -> None:
        library = ctypes.CDLL(path_to_so_file)
        found = (
            ctypes.cast(library[name], ctypes.c_void_p) for name in (alloc_fn_name, free_fn_name)
        )
        self._allocator = Functions(*(function.value or 0 for function in found))

    def allocator(self) -> Functions:
        """What `MemPool` takes."""
        return self._allocator


def change_current_allocator(allocator: NPUPluggableAllocator) -> None:
    """Only before the device's first use."""
    _C._set_custom_allocator(*allocator.allocator())
