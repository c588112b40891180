"""What the files in tests/vectors/release-66cbf90 hold. That release ran this script to write them.

Files that users have must keep opening: never write these again.
"""

import sys
from pathlib import Path

import torch

import torch_npu
from torch_npu import Format, HiFloat8Tensor, npu_format_cast

OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1},
    "Adam": {"lr": 0.1, "amsgrad": True},
    "AdamW": {"lr": 0.1},
}


def sparse_forms(dense):
    return {
        "coo": dense.to_sparse(),
        "hybrid": dense.to_sparse(1),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((1, 2)),
        "bsc": dense.to_sparse_bsc((1, 2)),
    }


def in_format(tensor, wanted):
    before = torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"enable"
    torch.npu.config.allow_internal_format = True
    try:
        return npu_format_cast(tensor, wanted)
    finally:
        torch.npu.config.allow_internal_format = before


def tensors():
    base = torch.arange(12.0, device="npu").view(3, 4)
    image = base.half().view(1, 3, 2, 2)
    return {
        "base": base,
        "column": base[:, 1],
        "parameter": torch.nn.Parameter(base.bfloat16()),
        "image": image.clone(),
        "fractal": in_format(base.half(), Format.FRACTAL_NZ),
        "channels": in_format(image, Format.NC1HWC0),
        "conjugate": torch.complex(base, base + 1).conj(),
        "empty": torch.empty(0, 2, device="npu"),
        "host": torch.tensor([True, False]),
        **{name: sparse.npu() for name, sparse in sparse_forms(base.cpu()).items()},
    }


def hifloat8():
    return HiFloat8Tensor.to_hifloat8(torch.tensor([[0.1, 17.0], [-3.0, 1000.0]]).half())


def train(optimizer, steps):
    for step in steps:
        for param in optimizer.param_groups[0]["params"]:
            param.grad = (param.detach() * (step + 1)).cos()
        optimizer.step()


def parameters(device):
    return [torch.linspace(-1, 1, size).to(device).requires_grad_() for size in (3, 4)]


def write(folder):
    for name, zipped in (("zip", True), ("legacy", False)):
        torch.save(tensors(), folder / f"{name}.pt", _use_new_zipfile_serialization=zipped)
        torch.save(
            hifloat8(), folder / f"hifloat8-{name}.pt", _use_new_zipfile_serialization=zipped
        )
    torch_npu.utils.save_async(tensors(), folder / "async.pt")
    states = {}
    for name, options in OPTIMIZERS.items():
        optimizer = getattr(torch_npu.optim, f"NpuFused{name}")(
            params := parameters("npu"), **options
        )
        train(optimizer, range(2))
        states[name] = params, optimizer.state_dict()
    torch.save(states, folder / "optimizers.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
