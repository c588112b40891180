"""On the 310P, assigning rows through a bool mask fails; index_copy_ works."""

import os
import warnings
from unittest import TestCase

os.environ["ANYNPU_CHIP"] = "310P"
import torch

import torch_npu

warnings.simplefilter("error")
embeddings = torch.zeros(96, 2048, dtype=torch.float16, device="npu")
image = torch.ones(24, 2048, dtype=torch.float16, device="npu")
is_image = (torch.arange(96) % 4 == 0).npu()
assert embeddings.index_copy_(0, is_image.nonzero()[:, 0], image)[:, 0].sum() == 24
with TestCase().assertRaisesRegex((RuntimeError, Warning), "(?i)index_?put|mask"):
    embeddings[is_image] = image
    torch_npu.npu.synchronize()
