"""Test helpers. Importing this points PyTorch's device-generic tests at the npu device."""

import os
import unicodedata
import unittest
from collections.abc import Callable
from typing import Any

os.environ["PYTORCH_TESTING_DEVICE_FOR_CUSTOM"] = "privateuse1"
os.environ["PYTORCH_TESTING_DEVICE_EXCEPT_FOR"] = "cuda,cpu"

import torch

from torch_npu import _text
from torch_npu._patches import Patch

_PATCH = Patch("PyTorch's tests for an accelerator name CUDA, and only its own can be disabled.")

# PyTorch would read the file too, and fail on a byte order mark without naming it.
_disabled_file = os.environ.pop("DISABLED_TESTS_FILE", None)
try:
    from torch.testing._internal import common_cuda, common_device_type
    from torch.testing._internal import common_utils as _pytorch
finally:
    if _disabled_file is not None:
        os.environ["DISABLED_TESTS_FILE"] = _disabled_file


def _skip_disabled_tests(path: str) -> None:
    """The file is a JSON object or list of names such as `test_add (__main__.TestMath)`."""
    try:
        names = _text.read_json(path)
    except (OSError, ValueError) as error:
        raise ValueError(f"DISABLED_TESTS_FILE cannot be read: {error}") from None
    if not (isinstance(names, dict | list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"DISABLED_TESTS_FILE: {path} must hold a JSON object or list of names")
    if isinstance(names, dict):
        _PATCH.set(_pytorch, disabled_tests_dict=names)
    # As Python normalises identifiers.
    disabled = {" ".join(unicodedata.normalize("NFKC", name).split()) for name in names}
    run: Callable[..., Any] = unittest.TestCase.run

    def run_unless_disabled(test: unittest.TestCase, *args: Any, **kwargs: Any) -> Any:
        name, kind = test._testMethodName, type(test)
        if {
            f"{name} ({module}.{kind.__name__})" for module in ("__main__", kind.__module__)
        } & disabled:
            setattr(test, name, unittest.skip(f"disabled in {path}")(lambda: None))
        return run(test, *args, **kwargs)

    _PATCH.set(unittest.TestCase, run=run_unless_disabled)


_PATCH.set(common_device_type, onlyCUDA=common_device_type.onlyPRIVATEUSE1)
for _module in (_pytorch, common_cuda):
    _PATCH.set(_module, TEST_CUDA=torch.accelerator.is_available())
if _disabled_file:
    _skip_disabled_tests(_disabled_file)
