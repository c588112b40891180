"""A2 cannot cast float8 weights on the device; casting them on the CPU first works."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "A2"
import torch

import torch_npu  # noqa: F401

warnings.simplefilter("error")
stored = torch.tensor([0.5, 2.0]).to(torch.float8_e4m3fn)
assert stored.to(torch.bfloat16).npu().tolist() == [0.5, 2.0]
with TestCase().assertRaisesRegex((RuntimeError, Warning), "(?i)float8"):
    torch.empty(2, dtype=torch.bfloat16, device="npu").copy_(stored.npu()).cpu()
