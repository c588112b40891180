"""The installed C API through ctypes. Prototypes and constants are read from its own headers."""

import ctypes
import functools
import os
import re
from pathlib import Path

_SCALARS = {
    "aclFloat16": ctypes.c_uint16,
    "bool": ctypes.c_bool,
    "const char*": ctypes.c_char_p,
    "double": ctypes.c_double,
    "float": ctypes.c_float,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "uint64_t": ctypes.c_uint64,
}
_LIBRARY_OF_FOLDER = {"acl": "ascendcl", "aclnn": "nnopbase", "aclnnop": "opapi"}


@functools.cache
def cann_home():
    """The tree under test: the package's, or a `cmake --install` prefix in ANYNPU_TEST_PREFIX."""
    if prefix := os.environ.get("ANYNPU_TEST_PREFIX"):
        return Path(prefix).resolve()
    from anynpu import _cann

    return _cann.home()


def _c_type(text):
    is_pointer = text.endswith("*") or text in ("aclrtContext", "aclrtEvent", "aclrtStream")
    return _SCALARS.get(text, ctypes.c_void_p if is_pointer else ctypes.c_int32)


class Library:
    """Has each C function and constant as an attribute."""

    def __init__(self):
        self.parameters = {}  # A function's parameter names.
        self.exports = {library: set() for library in _LIBRARY_OF_FOLDER.values()}
        for header in sorted((cann_home() / "include").glob("*/*.h")):
            text = re.sub(r"//.*|#define ACL_API.*", "", header.read_text())
            for name, value in re.findall(r"(ACL\w+) (?:= )?(-?(?:0x)?\d+)", text):
                setattr(self, name, int(value, 0))
            for prototype in re.findall(r"ACL_API ([^;(]*) (\w+)\(([^)]*)\);", text):
                self._bind(_LIBRARY_OF_FOLDER[header.parent.name], *prototype)

    def _bind(self, library, result, name, parameters):
        declared = [p.strip().rsplit(" ", 1) for p in parameters.split(",") if p != "void"]
        function = ctypes.CDLL(str(cann_home() / "lib64" / f"lib{library}.so"))[name]
        function.restype = _c_type(result)
        function.argtypes = [_c_type(c_type) for c_type, _ in declared]
        self.parameters[name] = [parameter for _, parameter in declared]
        self.exports[library].add(name)
        setattr(self, name, function)

    @property
    def operators(self):
        """Such as "MoeTokenPermute"."""
        names = (re.fullmatch(r"aclnn(\w+)GetWorkspaceSize", name) for name in self.parameters)
        return sorted(match[1] for match in names if match)

    def message(self):
        return self.aclGetRecentErrMsg().decode()

    def ok(self, status):
        assert status == 0, f"status {status}: {self.message()}"

    def get(self, function, *arguments, c_type=ctypes.c_void_p):
        """Call a function whose first parameter is its result."""
        result = c_type()
        self.ok(function(ctypes.byref(result), *arguments))
        return result.value

    def refuses(self, status, expected, text):
        assert (status, text in self.message()) == (expected, True), (status, self.message())


@functools.cache
def library():
    return Library()


def int64s(values):
    return None if values is None else (ctypes.c_int64 * len(values))(*values)
