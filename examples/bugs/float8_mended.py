"""float8 is only used for storage, and cast on the CPU."""

import torch

import torch_npu  # noqa: F401

weights = torch.ones(4).to(torch.float8_e4m3fn)
print((weights.half().to("npu") != 0).sum().item())
