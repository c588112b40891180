"""Whether Inductor is set up for npu. Importing this imports neither Dynamo nor Inductor."""

import importlib
import sys

_state = {"enabled": True}


def is_inductor_npu_initialized() -> bool:
    return "torch_npu._inductor" in sys.modules


def disable_register_inductor_npu() -> None:
    """Unless Inductor is set up already, it then refuses npu graphs."""
    _state["enabled"] = False


def enable_register_inductor_npu() -> None:
    _state["enabled"] = True


def register_inductor_npu() -> None:
    """Sets Inductor up, once. Its first use does that too."""
    if _state["enabled"]:
        importlib.import_module("torch_npu._inductor")
