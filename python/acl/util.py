"""Between Python's bytes and addresses of host memory."""

import ctypes


def bytes_to_ptr(data: bytes) -> int:
    """The address is valid for as long as the caller keeps `data`."""
    if not isinstance(data, bytes):
        raise TypeError(f"bytes_to_ptr: data must be bytes, got {type(data).__name__}")
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0


def ptr_to_bytes(ptr: int, size: int) -> bytes:
    """A copy of the bytes at that address."""
    if ptr <= 0 or size < 0:
        raise ValueError(f"ptr_to_bytes: needs an address and a size, got {ptr} and {size}")
    return bytes((ctypes.c_char * size).from_address(ptr))
