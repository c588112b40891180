"""torch.cat refuses uint64, and takes int64."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "A2"
import torch

import torch_npu  # noqa: F401

warnings.simplefilter("error")
addresses = torch.tensor([4096, 8192], dtype=torch.int64).npu()
assert torch.cat([addresses, addresses]).tolist() == [4096, 8192] * 2
addresses = torch.tensor([4096, 8192], dtype=torch.uint64).npu()
with TestCase().assertRaisesRegex((RuntimeError, Warning), "(?i)uint64"):
    torch.cat([addresses, addresses]).cpu()
