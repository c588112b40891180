"""What checking costs in time and memory, on the demo's training loop and on one tiny operator."""

import contextlib
import functools
import io
import os
import runpy
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import torch_npu
from anynpu._check.collector import Collector
from torch_npu import _C

ROUNDS = 5
STEPS = 10
CALLS = 20_000


@contextlib.contextmanager
def checking() -> Iterator[None]:
    """All that `anynpu check` does inside a process."""
    with tempfile.TemporaryDirectory() as directory:
        collector = Collector(Path(directory))
        collector.start()
        yield
        collector.stop()


def seconds(work: Callable[[], object]) -> float:
    torch_npu.npu.synchronize()
    start = time.perf_counter()
    work()
    torch_npu.npu.synchronize()
    return time.perf_counter() - start


def compare(name: str, work: Callable[[], object], count: int) -> None:
    plain, checked = [], []
    work()
    for _ in range(ROUNDS):
        plain.append(seconds(work))
        with checking():
            checked.append(seconds(work))
    off, on = (min(times) / count * 1e6 for times in (plain, checked))
    print(f"| {name} | {off:,.1f} us | {on:,.1f} us | {on / off:.2f} |")


def growth(name: str, work: Callable[[int], object]) -> None:
    times = []
    for steps in (CALLS // 20, CALLS // 2):
        with checking():
            times.append(seconds(functools.partial(work, steps)) / steps * 1e6)
    print(f"| {name} | {times[0]:,.1f} us | {times[1]:,.1f} us |")


def resident_mib() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def main() -> None:
    demo = runpy.run_path(str(Path(__file__).parents[1] / "examples/train_moe.py"))
    model, text = demo["LanguageModel"]().to("npu"), torch.randint(256, (10_000,))
    x, staging, side = (
        torch.ones(8, device="npu"),
        torch.ones(8).pin_memory(),
        torch_npu.npu.Stream(),
    )

    def train() -> None:
        with contextlib.redirect_stderr(io.StringIO()):
            demo["train"](model, text, STEPS)

    def add() -> None:
        for _ in range(CALLS):
            torch.add(x, x)

    def pipeline(steps: int) -> None:
        """Never waits, so nothing that the sanitizer remembers is ever known to be done."""
        for _ in range(steps):
            side.wait_stream(torch_npu.npu.current_stream())
            with torch_npu.npu.stream(side):
                batch = staging.to("npu", non_blocking=True)
            torch_npu.npu.current_stream().wait_stream(side)
            x.add_(batch)

    def keep_downloads(steps: int) -> None:
        kept = []
        for _ in range(steps):
            result = x.to("cpu", non_blocking=True)
            torch_npu.npu.synchronize()
            kept.append(result.numpy())

    def keep_uploads_and_events(steps: int) -> None:
        kept = []
        for _ in range(steps):
            batch = torch.empty(8, pin_memory=True)
            batch.numpy().fill(1)
            kept.append((batch, batch.to("npu", non_blocking=True), side.record_event()))
            side.synchronize()

    def find_on_every_line(steps: int) -> None:
        exec("torch.hypot(x, x)\n" * steps, {"torch": torch, "x": x})

    print(f"The {_C._engine_name()} engine, best of {ROUNDS}\n")
    print("| Work | Plain | Checked | Ratio |\n|---|---|---|---|")
    compare("a step of the demo", train, STEPS)
    compare("an addition of 8 values", add, CALLS)

    print(f"\n| A checked step | Among {CALLS // 20:,} | Among {CALLS // 2:,} |\n|---|---|---|")
    growth("keeps a download as an array", keep_downloads)
    growth("keeps a pending upload and an event", keep_uploads_and_events)
    growth("makes a new finding", find_on_every_line)

    with checking():
        pipeline(CALLS // 4)
        before = resident_mib()
        pipeline(CALLS)
        grown = resident_mib() - before
    print(f"\nResident memory grew by {grown:.1f} MiB in {CALLS:,} checked steps on two streams")


if __name__ == "__main__":
    main()
