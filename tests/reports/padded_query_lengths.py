"""In the layout TND, the last query length must equal the rows of the query, padding included."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "A2"
import torch

import torch_npu

warnings.simplefilter("error")
q = torch.randn(8, 2, 128, dtype=torch.bfloat16, device="npu")  # 5 tokens, padded to 8.
cache = torch.randn(2, 128, 256, dtype=torch.bfloat16, device="npu")
blocks = torch.tensor([[0], [1]], dtype=torch.int32, device="npu")


def attend(ends):
    return torch_npu.npu_fused_infer_attention_score(
        q,
        cache,
        cache,
        num_heads=2,
        input_layout="TND",
        block_table=blocks,
        block_size=128,
        actual_seq_lengths=ends,
        actual_seq_lengths_kv=[20, 30],
    )[0]


assert attend([2, 8]).isfinite().all()
with TestCase().assertRaisesRegex((RuntimeError, Warning), "(?i)length|seq"):
    attend([2, 5]).cpu()
