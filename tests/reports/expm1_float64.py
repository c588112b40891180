"""expm1 refuses float64, and takes float32 (sgl-project/sglang#29011)."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "A2"
import torch

import torch_npu  # noqa: F401

warnings.simplefilter("error")
steps = torch.tensor([0.0, 1.0], dtype=torch.float64)
assert steps.float().npu().expm1()[0] == 0
steps = steps.npu()
with TestCase().assertRaisesRegex((RuntimeError, Warning), "(?i)double|float64"):
    steps.expm1().cpu()
