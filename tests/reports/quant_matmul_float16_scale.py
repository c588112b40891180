"""npu_quant_matmul refuses a float16 scale (vllm-project/vllm-ascend#6636)."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "A2"
import torch

import torch_npu

warnings.simplefilter("error")
x, weight = (torch.ones(n, 64, dtype=torch.int8, device="npu") for n in (16, 64))


def product(dtype):
    scale = torch.ones(64, dtype=dtype, device="npu")
    rows = torch.ones(16, device="npu")
    return torch_npu.npu_quant_matmul(
        x, weight, scale, pertoken_scale=rows, output_dtype=torch.float16
    )


assert (product(torch.float32) == 64).all()
with TestCase().assertRaisesRegex((RuntimeError, Warning), "scale"):
    product(torch.float16).cpu()
