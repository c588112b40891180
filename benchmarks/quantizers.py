"""Times the quantisers beside the copy limit, a plain copy that moves as many bytes.

Three are also written in PyTorch's operators, and compiled by torch.compile without npu.
"""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

os.environ["ANYNPU_CHIP"] = "950"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Starting a pool takes longer than it saves.

import peer
import torch
from moe_suite import timing
from torch import Tensor

FLOAT8 = torch.float8_e4m3fn
COLUMNS = 8192


def mx_in_pytorch(blocks: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    peaks = blocks.abs().amax(axis, keepdim=True).float()
    scales = ((peaks.view(torch.int32) >> 23) - 8).clamp_min(0)
    factors = ((254 - scales) << 23).view(torch.float32)
    return (blocks * factors).clamp(-448, 448).to(FLOAT8), scales.to(torch.uint8)


def ratio_in_pytorch(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales = blocks.abs().amax(-1, keepdim=True).float() / 448
    return (blocks / scales).clamp(-448, 448).to(FLOAT8), scales


IN_PYTORCH: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "MXFP8 along rows": lambda x: mx_in_pytorch(x.view(len(x), -1, 32), 2),
    "MXFP8 along columns": lambda x: mx_in_pytorch(x.view(-1, 32, COLUMNS), 1),
    "FP8 in 1 x 128": lambda x: ratio_in_pytorch(x.view(len(x), -1, 128)),
}


def make_input(engine: str, device: str) -> Tensor:
    """Far beyond the caches."""
    rows = 32768 if engine == "cuda" else 4096
    return torch.randn(rows, COLUMNS, device=device, dtype=torch.bfloat16)


def microseconds(call: Callable[[], object], engine: str, device: str) -> float:
    def run() -> None:
        call()

    run()
    if engine == "cuda":
        return timing.device_time(run, device, calls=8)
    return timing.wall_time(run, device, 5)


def time_compiled(label: str, engine: str) -> float:
    compiled = torch.compile(IN_PYTORCH[label])
    return microseconds(functools.partial(compiled, make_input(engine, engine)), engine, engine)


def quantizers(x: Tensor) -> dict[str, Callable[[], Any]]:
    import torch_npu

    ops, ends = torch.ops.npu, torch.linspace(0, len(x), 24)[1:].int().to(x.device)
    mx = functools.partial(ops.npu_dynamic_mx_quant, x)
    blocks = functools.partial(ops.npu_dynamic_block_quant, x, dst_type=FLOAT8)
    return {
        "MXFP8 along rows": lambda: mx(dst_type=FLOAT8),
        "MXFP8 along columns": lambda: mx(dst_type=FLOAT8, axis=0),
        "MXFP8 along both": lambda: ops.npu_dynamic_mx_quant_with_dual_axis(x, dst_type=FLOAT8),
        "MXFP8 in 32 x 32": lambda: ops.npu_dynamic_block_mx_quant(x, dst_type=FLOAT8),
        "MXFP8 in 23 groups": lambda: ops.npu_grouped_dynamic_mx_quant(x, ends, dst_type=FLOAT8),
        "MXFP4 along rows": mx,
        "MXFP4 along columns": lambda: mx(axis=0),
        "MXFP4 in two levels": lambda: ops.npu_dynamic_dual_level_mx_quant(x),
        "FP8 in 1 x 128": blocks,
        "FP8 in 128 x 128": lambda: blocks(row_block_size=128),
        "FP8 by row": lambda: ops.npu_dynamic_quant(x, dst_type=FLOAT8),
        "HiFloat8 by row": lambda: ops.npu_dynamic_quant(x, dst_type=torch_npu.hifloat8),
        "int8 by row": lambda: ops.npu_dynamic_quant(x),
    }


def load_compiler() -> None:
    importlib.import_module("torch._inductor.compile_fx")


def time_quantizers(engine: str) -> dict[str, float]:
    x = make_input(engine, "npu")
    calls, times = quantizers(x), {}
    for label, function in IN_PYTORCH.items():
        codes, expected = calls[label]()[0][:64], function(x[:64].cpu())[0].view(64, -1)
        assert torch.equal(codes.cpu().float(), expected.float()), f"{label} is wrong"

    print(f"bfloat16 {list(x.shape)}")
    print(f"{'':22}{'us':>9}{'GB/s':>8}{'copy, us':>10}{'of the limit':>14}")
    for label, call in calls.items():
        moved = x.nbytes + sum(result.nbytes for result in call())
        source = torch.ones(moved // 32 * 16, dtype=torch.uint8, device="npu")
        copy = microseconds(functools.partial(torch.clone, source), engine, "npu")
        time = times[label] = microseconds(call, engine, "npu")
        rate = moved / time / 1e3
        print(f"{label:22}{time:9.0f}{rate:8.1f}{copy:10.0f}{copy / time:14.0%}", flush=True)
    return times


def main() -> None:
    with peer.Process() as native:
        native.submit(load_compiler)
        engine = peer.engine_device()
        ours = time_quantizers(engine)
        print(f"\n{'torch.compile':22}{'us':>9}{'times ours':>12}")
        for label in IN_PYTORCH:
            time = native.call(time_compiled, label, engine)
            print(f"{label:22}{time:9.0f}{time / ours[label]:12.2f}", flush=True)


if __name__ == "__main__":
    main()
