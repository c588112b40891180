"""Private memory pools, for graphs and for `use_mem_pool`."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator

import torch

from torch_npu import _C
from torch_npu.npu._custom_allocator import Functions
from torch_npu.npu._devices import Device, _existing_index
from torch_npu.npu._state import _lazy_init
from torch_npu.utils._error_code import ErrCode, pta_error

PoolHandle = tuple[int, int]

_serials = itertools.count(1)


def graph_pool_handle() -> PoolHandle:
    """A token that lets the graphs captured with it share their memory."""
    return 0, next(_serials)


class CudaPool:
    """A private pool of PyTorch's CUDA allocator."""

    def __init__(self, device: int) -> None:
        self.gpu = _C._physical_device(device)
        # A new id each time: the allocator cannot revive a pool whose last user is gone.
        self.id = torch._C._graph_pool_handle()
        with self._routing():
            release = weakref.finalize(self, torch._C._cuda_releasePool, self.gpu, self.id)
            release.atexit = False

    @contextlib.contextmanager
    def _routing(self) -> Iterator[None]:
        """Takes a reference to the pool, which the caller must release."""
        torch._C._cuda_beginAllocateCurrentThreadToPool(self.gpu, self.id)
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(self.gpu, self.id)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self._routing():
            torch._C._cuda_releasePool(self.gpu, self.id)
            yield


class Pool:
    """What a handle stands for on one device. It lives as long as its users."""

    def __init__(self, handle: PoolHandle, device: int) -> None:
        self.handle = handle
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self.engine = CudaPool(device) if _C._engine_name() == "cuda" else _C._HostPool(device)

    @classmethod
    def of(cls, handle: PoolHandle, device: int) -> "Pool":
        if not (isinstance(handle, tuple) and [type(part) for part in handle] == [int, int]):
            raise TypeError(
                "pool must come from graph_pool_handle(), NPUGraph.pool() or MemPool.id, got "
                f"{handle!r}" + pta_error(ErrCode.TYPE)
            )
        _lazy_init()
        pool = _alive.get((handle, device)) or cls(handle, device)
        return _alive.setdefault((handle, device), pool)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        if isinstance(self.engine, CudaPool):
            with self.engine.in_use():
                yield
            return
        outer = _C._HostPool.exchange_current(self.engine)
        try:
            yield
        finally:
            _C._HostPool.exchange_current(outer)


_alive = weakref.WeakValueDictionary[tuple[PoolHandle, int], Pool]()


def _release_pool(device: int, handle: PoolHandle) -> None:
    """Ascend counts a pool's users by hand. Here it goes with the last of them."""
    _existing_index(device)


_C._npu_releasePool = _release_pool


class MemPool:
    """Memory that only its own allocations reuse, and that stays reserved while the pool lives."""

    def __init__(self, allocator: Functions | None = None) -> None:
        if not isinstance(allocator, Functions | None):
            raise TypeError(
                f"allocator must come from NPUPluggableAllocator.allocator(), got {allocator!r}"
                + pta_error(ErrCode.TYPE)
            )
        self.allocator = allocator
        _lazy_init()
        self._id = graph_pool_handle()
        self._pools: dict[int, Pool] = {}

    def __del__(self) -> None:
        if getattr(self, "_pools", None):
            self._pools.clear()
            if not _C._npu_isCurrentStreamCapturing():
                torch._C._accelerator_emptyCache()

    @property
    def id(self) -> PoolHandle:
        return self._id

    def use_count(self) -> int:
        """1 for this object, and 1 for each graph and `use_mem_pool` block that uses the pool."""
        pools = [pool for (handle, _), pool in _alive.items() if handle == self._id]
        return 1 + sum(len(pool.users) for pool in pools)


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: Device = None) -> Iterator[None]:
    """Takes this thread's allocations on the device from the pool."""
    index = _existing_index(device)
    on_device = pool._pools.setdefault(index, Pool.of(pool.id, index))
    block = on_device.in_use()
    on_device.users.add(block)
    try:
        with block, (pool.allocator or Functions(0, 0)).in_use(index):
            yield
    finally:
        on_device.users.discard(block)
