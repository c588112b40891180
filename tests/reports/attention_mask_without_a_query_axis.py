"""Training attention refuses a mask of shape [B, 1, 1, S] (vllm-project/vllm-ascend#6573)."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "A2"
import torch

import torch_npu

warnings.simplefilter("error")
q = torch.randn(2, 4, 32, 64, dtype=torch.float16, device="npu")
padding = (torch.arange(32) >= 30).expand(2, 1, 1, 32).npu()


def attend(mask):
    return torch_npu.npu_fusion_attention(q, q, q, 4, "BNSD", atten_mask=mask, scale=0.125)[0]


assert attend(padding.expand(2, 1, 32, 32).contiguous()).isfinite().all()
with TestCase().assertRaisesRegex((RuntimeError, Warning), "(?i)mask"):
    attend(padding).cpu()
