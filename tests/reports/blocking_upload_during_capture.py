"""A capture refuses a blocking copy from the host (vllm-project/vllm-ascend#12983)."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "310P"
import torch

import torch_npu

warnings.simplefilter("error")
on_host = torch.arange(8, dtype=torch.int32)
pinned, graph = on_host.pin_memory(), torch_npu.npu.NPUGraph()
with torch.npu.graph(graph):
    uploaded = pinned.to("npu", non_blocking=True)
graph.replay()
assert uploaded.tolist() == list(range(8))
with (
    TestCase().assertRaisesRegex((RuntimeError, Warning), "(?i)captur"),
    torch.npu.graph(torch_npu.npu.NPUGraph()),
):
    on_host.to("npu")
