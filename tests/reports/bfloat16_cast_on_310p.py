"""The 310P cannot cast bfloat16 on the device; casting on the CPU first works."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "310P"
import torch

import torch_npu  # noqa: F401

warnings.simplefilter("error")
stored = torch.tensor([0.5, 2.0], dtype=torch.bfloat16)
assert stored.half().npu().tolist() == [0.5, 2.0]
with TestCase().assertRaisesRegex((RuntimeError, Warning), "(?i)bfloat16"):
    stored.npu().to(torch.float16).cpu()
