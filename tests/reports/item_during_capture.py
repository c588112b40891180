"""A tensor cannot steer Python code during a capture (vllm-project/vllm-ascend#16736)."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "A2"
import torch

import torch_npu

warnings.simplefilter("error")
lengths, graph = torch.tensor([3, 5], device="npu"), torch_npu.npu.NPUGraph()
with torch.npu.graph(graph):
    longest = lengths.max()
graph.replay()
assert longest.item() == 5
with (
    TestCase().assertRaisesRegex(RuntimeError, "(?i)captur"),
    torch.npu.graph(torch_npu.npu.NPUGraph()),
):
    lengths.max().item()
