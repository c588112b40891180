"""A linear layer refuses a FRACTAL_NZ weight with one output; the same weight in ND works."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "A2"
import torch

import torch_npu

warnings.simplefilter("error")
torch.npu.config.allow_internal_format = True
x, gate, wide = (torch.ones(n, 256, dtype=torch.bfloat16, device="npu") for n in (4, 1, 32))
linear = torch.nn.functional.linear
assert (linear(x, gate) == 256).all()
assert (linear(x, torch_npu.npu_format_cast(wide, torch_npu.Format.FRACTAL_NZ)) == 256).all()
gate = torch_npu.npu_format_cast(gate, torch_npu.Format.FRACTAL_NZ)
assert torch_npu.get_npu_format(gate) == torch_npu.Format.FRACTAL_NZ
with TestCase().assertRaisesRegex((RuntimeError, Warning), "NZ"):
    linear(x, gate).cpu()
