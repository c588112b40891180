"""A graph cannot be replayed while another is captured (vllm-project/vllm-omni#4519)."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "A2"
import torch

import torch_npu

warnings.simplefilter("error")
x, inner = torch.zeros(8, device="npu"), torch_npu.npu.NPUGraph()
with torch.npu.graph(inner):
    x.add_(1)
inner.replay()
assert x[0] == 1
with (
    TestCase().assertRaisesRegex(RuntimeError, "(?i)captur"),
    torch.npu.graph(torch_npu.npu.NPUGraph()),
):
    inner.replay()
