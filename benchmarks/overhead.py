"""Times standard PyTorch code on npu and on the engine's native device.

Each runs in a new process, and the two take turns, so that the machine's drift hits both alike.
"""

import functools
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import peer
import torch
from torch import nn

Step = Callable[[], object]


class Case(NamedTuple):
    make: Callable[[str], Step]
    calls: int  # In one turn.
    turns: int


def small_add(device: str) -> Step:
    a, b = torch.rand(16, 16, device=device), torch.rand(16, 16, device=device)
    return functools.partial(torch.add, a, b)


def training_step(device: str, width: int, length: int, dtype: torch.dtype) -> Step:
    """Of four transformer layers, on a batch of four."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout=0, batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).to(device, dtype)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    batch = torch.randn(4, length, width).to(device, dtype)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def cases(on_gpu: bool) -> dict[str, Case]:
    def training(width: int, length: int) -> Callable[[str], Step]:
        dtype = torch.bfloat16 if on_gpu else torch.float32
        return lambda device: training_step(device, width, length, dtype)

    large = training(2048, 4096) if on_gpu else training(512, 256)
    return {
        "16x16 add": Case(small_add, calls=1000, turns=101),
        "launch-bound step": Case(training(64, 16), calls=3, turns=41),
        "compute-bound step": Case(large, calls=1, turns=15),
    }


@functools.lru_cache(maxsize=1)
def warm_step(name: str, device: str, on_gpu: bool) -> Step:
    if device == "npu":
        peer.engine_device()
    step = cases(on_gpu)[name].make(device)
    for _ in range(3):
        step()
    return step


def microseconds(name: str, device: str, on_gpu: bool) -> float:
    step, calls = warm_step(name, device, on_gpu), cases(on_gpu)[name].calls
    return peer.microseconds(step, calls, torch.get_device_module(device).synchronize)


def peak_megabytes(device: str, on_gpu: bool) -> float:
    """The host has no allocator to ask, so there it is the whole process's resident memory."""
    if on_gpu:
        return float(torch.get_device_module(device).max_memory_allocated() / 1e6)
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 1e3


def import_milliseconds() -> float:
    code = "import time, torch; t = time.time(); import torch_npu; print(time.time() - t)"
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    runs = [subprocess.check_output([sys.executable, "-c", code], env=environment) for _ in "123"]
    return statistics.median(map(float, runs)) * 1e3


def main() -> None:
    native = peer.engine_device()
    on_gpu = native == "cuda"
    print(f"{'':24}{'npu':>12}{native:>12}{'ratio':>8}")
    with peer.Process() as ours, peer.Process() as theirs:
        sides = (ours, "npu"), (theirs, native)
        for name, case in cases(on_gpu).items():
            turns = [
                [side.call(microseconds, name, device, on_gpu) for side, device in sides]
                for _ in range(case.turns)
            ]
            a, b = map(statistics.median, zip(*turns, strict=True))
            ratio = statistics.median(npu / other for npu, other in turns)
            print(f"{name + ', us':24}{a:12.2f}{b:12.2f}{ratio:8.3f}", flush=True)
        a, b = (side.call(peak_megabytes, device, on_gpu) for side, device in sides)
        print(f"{'peak memory, MB':24}{a:12.0f}{b:12.0f}{a / b:8.3f}")
    print(f"import torch_npu adds {import_milliseconds():.0f} ms to import torch")


if __name__ == "__main__":
    main()
