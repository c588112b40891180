"""Arrays on the device, and operator calls over them."""

import contextlib
import ctypes
import dataclasses

import numpy as np
from acl_library import int64s, library

# The aclDataType, and how numpy holds the bits.
DTYPES = {
    "bool": ("ACL_BOOL", "u1"),
    "int8": ("ACL_INT8", "i1"),
    "uint8": ("ACL_UINT8", "u1"),
    "int16": ("ACL_INT16", "i2"),
    "uint16": ("ACL_UINT16", "u2"),
    "int32": ("ACL_INT32", "i4"),
    "uint32": ("ACL_UINT32", "u4"),
    "int64": ("ACL_INT64", "i8"),
    "uint64": ("ACL_UINT64", "u8"),
    "float16": ("ACL_FLOAT16", "f2"),
    "bfloat16": ("ACL_BF16", "u2"),
    "float32": ("ACL_FLOAT", "f4"),
    "float64": ("ACL_DOUBLE", "f8"),
    "complex32": ("ACL_COMPLEX32", "u4"),
    "complex64": ("ACL_COMPLEX64", "c8"),
    "complex128": ("ACL_COMPLEX128", "c16"),
}
FLOATS = ("float32", "float16", "bfloat16")
LAYOUTS = ("contiguous", "offset", "pitched", "transposed")
UNWRITTEN = 0xA5


def acl_type(dtype):
    return getattr(library(), DTYPES[dtype][0])


@dataclasses.dataclass
class Array:
    dtype: str
    bits: np.ndarray

    @classmethod
    def of(cls, dtype, values):
        """bfloat16 is truncated."""
        if dtype == "bfloat16":
            return cls(dtype, (np.asarray(values, "f4").view("u4") >> 16).astype("u2"))
        return cls(dtype, np.asarray(values).astype(DTYPES[dtype][1]))

    def values(self):
        return (self.bits.astype("u4") << 16).view("f4") if self.dtype == "bfloat16" else self.bits


@dataclasses.dataclass
class Output:
    """An output argument, which starts as UNWRITTEN bytes."""

    dtype: str
    shape: tuple
    exact: bool = True  # Whether all engines must give the same bits.

    def blank(self):
        bits = np.empty(self.shape, DTYPES[self.dtype][1])
        bits.reshape(-1).view("u1").fill(UNWRITTEN)
        return Array(self.dtype, bits)


def _geometry(shape, layout):
    """Return strides, an offset and the elements of storage, which end where the view does."""
    axes = range(len(shape)) if layout == "transposed" else reversed(range(len(shape)))
    strides = [0] * len(shape)
    step = 2 if layout == "transposed" else 1
    for axis in axes:
        strides[axis] = step
        step *= shape[axis] + (8 if layout == "pitched" else 0)
    offset = {"offset": 1, "transposed": 3}.get(layout, 0)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return strides, offset, last + 1 if all(shape) else offset


class Tensor:
    def __init__(self, device, array, layout):
        self._device, self._dtype, self._shape = device, array.dtype, array.bits.shape
        self._strides, self._offset, elements = _geometry(self._shape, layout)
        self._storage = Output(array.dtype, (elements,)).blank().bits
        self._view(self._storage)[...] = array.bits
        self.address = device.upload(self._storage)
        self.handle = device.describe(
            array.dtype, self._shape, self.address, self._strides, self._offset, (elements,)
        )

    def _view(self, storage):
        strides = [stride * storage.itemsize for stride in self._strides]
        return np.lib.stride_tricks.as_strided(storage[self._offset :], self._shape, strides)

    def read(self):
        """Also checks that nothing between the elements has changed."""
        storage = self._device.download(self.address, self._storage)
        self._view(self._storage)[...] = self._view(storage)
        assert storage.tobytes() == self._storage.tobytes(), "written outside the view"
        return Array(self._dtype, self._view(storage).copy())


@dataclasses.dataclass
class Plan:
    """What a first phase returned."""

    op: str
    status: int
    executor: int | None
    workspace_size: int


class Device(contextlib.ExitStack):
    """Device 0 and a stream. Releases all that it made when it is closed."""

    def __init__(self):
        super().__init__()
        self.acl = acl = library()
        acl.ok(acl.aclrtSetDevice(0))
        self.later(acl.aclrtResetDevice, 0)
        self.stream = self.make(acl.aclrtCreateStream, acl.aclrtDestroyStream)

    def later(self, destroy, handle):
        self.callback(lambda: self.acl.ok(destroy(handle)))
        return handle

    def make(self, create, destroy, *arguments):
        return self.later(destroy, self.acl.get(create, *arguments))

    def allocate(self, size):
        """The bytes end where the allocation's padding does, so that tools see an overrun."""
        block = self.make(self.acl.aclrtMalloc, self.acl.aclrtFree, size or 1, 0)
        return block + -size % 32 + 32

    def upload(self, array):
        address, size = self.allocate(array.nbytes), array.nbytes
        kind = self.acl.ACL_MEMCPY_HOST_TO_DEVICE
        self.acl.ok(self.acl.aclrtMemcpy(address, size, array.ctypes.data, size, kind))
        return address

    def download(self, address, like):
        array, size = np.empty_like(like), like.nbytes
        kind = self.acl.ACL_MEMCPY_DEVICE_TO_HOST
        self.acl.ok(self.acl.aclrtMemcpy(array.ctypes.data, size, address, size, kind))
        return array

    def describe(self, dtype, shape, address, strides=None, offset=0, storage=(), form="ND"):
        handle = self.acl.aclCreateTensor(
            int64s(shape),
            len(shape),
            acl_type(dtype) if isinstance(dtype, str) else dtype,
            int64s(strides),
            offset,
            getattr(self.acl, f"ACL_FORMAT_{form}"),
            int64s(storage),
            len(storage),
            address,
        )
        assert handle, self.acl.message()
        return self.later(self.acl.aclDestroyTensor, handle)

    def place(self, argument, layout="contiguous"):
        """Put an Array or an Output on the device. Anything else is returned as it is."""
        array = argument.blank() if isinstance(argument, Output) else argument
        return Tensor(self, array, layout) if isinstance(array, Array) else argument

    def _c_value(self, argument):
        if isinstance(argument, list):
            array = self.acl.aclCreateIntArray(int64s(argument), len(argument))
            return self.later(self.acl.aclDestroyIntArray, array)
        return argument.handle if isinstance(argument, Tensor) else argument

    def plan(self, op, *arguments):
        size, executor = ctypes.c_uint64(), ctypes.c_void_p()
        status = getattr(self.acl, f"aclnn{op}GetWorkspaceSize")(
            *map(self._c_value, arguments), ctypes.byref(size), ctypes.byref(executor)
        )
        return Plan(op, status, executor.value, size.value)

    def launch(self, plan):
        """Run the second phase over a dirty workspace, wait, and return its status."""
        self.acl.ok(plan.status)
        size = plan.workspace_size
        workspace = self.allocate(size) if size else None
        self.acl.ok(self.acl.aclrtMemset(workspace, size, UNWRITTEN, size))
        status = getattr(self.acl, f"aclnn{plan.op}")(workspace, size, plan.executor, self.stream)
        self.acl.ok(self.acl.aclrtSynchronizeStream(self.stream))
        return status

    def run(self, op, *arguments, layout="contiguous"):
        """Return an Array for each Output among the arguments."""
        placed = [self.place(argument, layout) for argument in arguments]
        self.acl.ok(self.launch(self.plan(op, *placed)))
        return [t.read() for t, a in zip(placed, arguments, strict=True) if isinstance(a, Output)]
