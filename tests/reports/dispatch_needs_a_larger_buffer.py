"""On A3, MoE dispatch refuses more than HCCL_BUFFSIZE holds (vllm-project/vllm-ascend#5287)."""

import os
import tempfile
from unittest import TestCase

os.environ |= {"ANYNPU_CHIP": "A3", "ANYNPU_DEVICES": "2"}
os.environ.pop("HCCL_BUFFSIZE", None)
import torch
import torch.distributed as dist

import torch_npu


def main(rank, folder):
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{folder}/store", rank=rank, world_size=2)
    name = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)

    def dispatch(tokens):
        x = torch.ones(tokens, 2048, dtype=torch.bfloat16, device="npu")
        experts = torch.arange(0, 128, 16, dtype=torch.int32).repeat(tokens, 1).npu()
        return torch_npu.npu_moe_distribute_dispatch_v2(x, experts, name, 2, rank, 128)

    assert dispatch(8)[3].sum() == 64
    with TestCase().assertRaisesRegex(RuntimeError, "HCCL_BUFFSIZE.*609MB"):
        dispatch(512)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (folder,), nprocs=2)
