"""reduce fails if the ranks' dtypes differ (vllm-project/speculators#1116)."""

import os
import tempfile
from unittest import TestCase

os.environ["ANYNPU_DEVICES"] = "2"
import torch
import torch.distributed as dist

import torch_npu


def main(rank, folder):
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{folder}/store", rank=rank, world_size=2)
    total = torch.tensor(1.0 if rank == 0 else 0, dtype=torch.float32, device="npu")
    dist.reduce(total, 0)
    assert total.item() == 1 - rank
    with TestCase().assertRaisesRegex(RuntimeError, "(?i)reduce"):
        dist.reduce(torch.tensor(1.0 if rank == 0 else 0, device="npu"), 0)
        torch_npu.npu.synchronize()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (folder,), nprocs=2)
