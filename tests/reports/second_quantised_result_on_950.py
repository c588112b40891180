"""The 950 quantises twice only with two smoothing scales (vllm-project/vllm-ascend#9334)."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "950"
import torch

import torch_npu

warnings.simplefilter("error")
x = torch.randn(8, 128, dtype=torch.bfloat16, device="npu")


def quantised(mask):
    return torch_npu.npu_add_rms_norm_dynamic_quant(x, x, x[0], output_mask=mask)[0]


assert quantised([True, False]).shape == x.shape
with TestCase().assertRaisesRegex((RuntimeError, Warning), "(?i)mask|shape|smooth"):
    quantised([True, True]).cpu()
