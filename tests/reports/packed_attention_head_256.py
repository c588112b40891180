"""Inference attention in the layout TND refuses heads of size 256; SDPA takes them."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "A2"
import torch

import torch_npu

warnings.simplefilter("error")


def attend(q):
    return torch_npu.npu_fused_infer_attention_score(
        q, q, q, num_heads=2, input_layout="TND", actual_seq_lengths=[8], actual_seq_lengths_kv=[8]
    )[0]


q = torch.randn(8, 2, 256, dtype=torch.bfloat16, device="npu")
assert attend(q[..., :128].contiguous()).isfinite().all()
assert torch.nn.functional.scaled_dot_product_attention(*[q.transpose(0, 1)] * 3).isfinite().all()
with TestCase().assertRaisesRegex((RuntimeError, Warning), "256|head"):
    attend(q).cpu()
