"""A cast to float64 warns and gives float32, and repeat_interleave refuses real float64."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "A2"
import torch

import torch_npu  # noqa: F401

warnings.simplefilter("error")
angles = torch.arange(6.0, device="npu").view(2, 3)
assert angles.repeat_interleave(2, dim=1).shape == (2, 6)
with TestCase().assertWarnsRegex(Warning, "(?i)double|float64"):
    assert angles.double().dtype == torch.float32
wide = torch.arange(6, dtype=torch.float64, device="npu").view(2, 3)
assert wide.dtype == torch.float64
with TestCase().assertRaisesRegex((RuntimeError, Warning), "(?i)double|float64"):
    wide.repeat_interleave(2, dim=1)
