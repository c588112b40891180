import re

from anynpu import _cann

_TOOLKIT_MODULES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL")


def get_cann_version(module: str = "CANN") -> str:
    """The release of a part of CANN, or of the `DRIVER`, that anynpu follows. Else empty."""
    if module == "DRIVER":
        return _cann.driver_version()
    return _cann.version() if module in _TOOLKIT_MODULES else ""


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    def numbers(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\b\d+", text)]

    return numbers(get_cann_version(module)) >= numbers(version)
