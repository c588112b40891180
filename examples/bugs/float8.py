"""A float8 tensor is computed on, which needs a 950. This is a warning."""

import torch

import torch_npu  # noqa: F401

weights = torch.ones(4).to(torch.float8_e4m3fn).to("npu")
print((weights != 0).sum().item())
