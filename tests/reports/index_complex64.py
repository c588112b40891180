"""Indexing a complex64 tensor with a tensor is refused; indexing its real view works."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "A2"
import torch

import torch_npu  # noqa: F401

warnings.simplefilter("error")
table = torch.polar(torch.ones(8, 4), torch.rand(8, 4)).npu()
positions = torch.tensor([5, 1], device="npu")
assert torch.equal(
    torch.view_as_real(table)[positions].cpu()[0], torch.view_as_real(table.cpu())[5]
)
with TestCase().assertRaisesRegex((RuntimeError, Warning), "(?i)complex"):
    table[positions].cpu()
