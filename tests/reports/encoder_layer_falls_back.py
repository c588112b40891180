"""The fast path of TransformerEncoderLayer runs on the CPU (Ascend/pytorch#51)."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "A2"
import torch

import torch_npu  # noqa: F401

warnings.simplefilter("error")
layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().npu()
x = torch.randn(2, 5, 16, device="npu")
assert layer(x).isfinite().all()  # Weights that need gradients keep it off that path.
with torch.no_grad(), TestCase().assertWarnsRegex(Warning, "_transformer_encoder_layer_fwd"):
    layer(x)
