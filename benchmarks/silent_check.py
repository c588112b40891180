"""Times a transformer's training step without and with silent data corruption detection.

Equal models take turns in one process, each with one detector attached or none.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

import torch_npu
from torch_npu._silent_check import norms, settings, spikes

ROUNDS = 15
STEPS = 4

# Width, layers, sequences and their length.
SIZES = {
    "cuda": {"large": (2048, 12, 4, 1024), "launch-bound": (256, 12, 4, 128)},
    "host": {"small": (128, 4, 4, 64)},
}
DETECTORS: dict[str, Callable[[], object]] = {
    "none": lambda: None,
    "NPU_ASD_CONFIG": lambda: spikes.SpikeDetector(settings.Config(enable=True)),
    "NPU_ASD_ENABLE": lambda: norms.NormDetector(1),
}


def make_step(width: int, layers: int, sequences: int, length: int) -> Callable[[], None]:
    dtype = torch.bfloat16 if torch_npu._C._engine_name() == "cuda" else torch.float32
    torch.manual_seed(0)
    with torch.device("npu"):
        blocks = [
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0, batch_first=True)
            for _ in range(layers)
        ]
        model = nn.Sequential(*blocks).to(dtype)
        x, target = torch.randn(2, sequences, length, width, dtype=dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()

    return step


def milliseconds(step: Callable[[], None]) -> float:
    torch_npu.npu.synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    torch_npu.npu.synchronize()
    return (time.perf_counter() - start) * 1e3 / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    rounds = parser.parse_args().rounds

    print(f"{'model':14}{'detector':16}{'step, ms':>10}{'added':>8}")
    for size, shape in SIZES[torch_npu._C._engine_name()].items():
        steps = {}
        for name, attach in DETECTORS.items():
            steps[name] = make_step(*shape)
            attach()  # It takes the models that are called before the next backward pass ends.
            milliseconds(steps[name])
        times = [{name: milliseconds(step) for name, step in steps.items()} for _ in range(rounds)]
        for name in steps:
            own = statistics.median(turn[name] for turn in times)
            added = statistics.median(turn[name] / turn["none"] - 1 for turn in times)
            print(f"{size:14}{name:16}{own:10.2f}{added:8.1%}")


if __name__ == "__main__":
    main()
