"""Times compiled steps on npu and on the engine's native device.

Each runs in a new process, and the two take turns, so that the machine's drift hits both alike.
"""

import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import peer
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Case(NamedTuple):
    tokens: int
    width: int
    trains: bool
    calls: int  # In one turn.
    mode: str | None = None


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        mixed: Tensor = self.down(F.silu(gate) * value)
        return x + mixed


def cases(on_gpu: bool) -> dict[str, Case]:
    found = {
        "training": Case(8192, 2048, True, 2) if on_gpu else Case(512, 256, True, 1),
        "launch-bound inference": Case(8, 64, False, 50),
    }
    if on_gpu:
        found["the same, reduce-overhead"] = Case(8, 64, False, 50, "reduce-overhead")
    return found


@functools.cache
def warm_step(case: Case, device: str, on_gpu: bool) -> Callable[[], None]:
    if device == "npu":
        peer.engine_device()
    torch.manual_seed(0)
    dtype = torch.bfloat16 if on_gpu else torch.float32
    model = nn.Sequential(*(Block(case.width) for _ in range(4))).to(device, dtype)
    compiled = torch.compile(model, mode=case.mode, fullgraph=True, dynamic=False)
    x = torch.randn(case.tokens, case.width).to(device, dtype)

    def step() -> None:
        with torch.set_grad_enabled(case.trains):
            out = compiled(x)
        if case.trains:
            out.backward(x)
            model.zero_grad()

    for _ in range(4):
        step()
    return step


def microseconds(case: Case, device: str, on_gpu: bool) -> float:
    step = warm_step(case, device, on_gpu)
    return peer.microseconds(step, case.calls, torch.get_device_module(device).synchronize)


def main() -> None:
    native = peer.engine_device()
    on_gpu = native == "cuda"
    print(f"{'compiled step, us':28}{'npu':>12}{native:>12}{'ratio':>8}")
    with peer.Process() as ours, peer.Process() as theirs:
        sides = (ours, "npu"), (theirs, native)
        for name, case in cases(on_gpu).items():
            # Both compile at once.
            for first in [
                side.submit(microseconds, case, device, on_gpu) for side, device in sides
            ]:
                first.result()
            turns = [
                [side.call(microseconds, case, device, on_gpu) for side, device in sides]
                for _ in range(41)
            ]
            a, b = map(statistics.median, zip(*turns, strict=True))
            ratio = statistics.median(npu / other for npu, other in turns)
            print(f"{name:28}{a:12.1f}{b:12.1f}{ratio:8.3f}", flush=True)


if __name__ == "__main__":
    main()
