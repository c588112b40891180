"""What is timed, and how. Each piece of work is built on a device, where it makes its inputs."""

import gc
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from moe_suite import timing
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


@dataclass
class Work:
    call: Callable[[], object]
    turn: int = 1  # The calls of a turn. In them it goes once through its copies of the inputs.
    trains: bool = False  # No graph can capture it.
    check: Callable[[], None] | None = None


Build = Callable[[str], Work]


@dataclass
class Figures:
    microseconds: float
    peak_mib: float  # Beyond the inputs, and with the outputs. 0 on the CPU, which does not count.
    kernels: list[str] = field(default_factory=list)


def repeated(fill: Callable[[int], Tensor], shape: tuple[int, ...]) -> Tensor:
    """A CPU draws random numbers slowly, so they repeat after a large prime."""
    count = math.prod(shape)
    period = min(count, 1_000_003)
    return fill(period).repeat(-(-count // period))[:count].view(shape)


def normal(device: str, *shape: int, deviation: float = 1.0) -> Tensor:
    return repeated(lambda n: (torch.randn(n, device=device) * deviation).bfloat16(), shape)


def any_bytes(device: str, *shape: int) -> Tensor:
    return repeated(
        lambda n: torch.randint(-128, 128, (n,), dtype=torch.int8, device=device), shape
    )


def kernels_of(work: Work, device: str, on_gpu: bool) -> list[str]:
    synchronize = torch.get_device_module(device).synchronize
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with profile(activities=activities, acc_events=True) as profiler:
        for _ in range(work.turn):
            work.call()
        synchronize()
    times: dict[str, float] = {}
    counts: Counter[str] = Counter()
    for event in profiler.events() or []:
        if on_gpu and event.device_type == DeviceType.CPU:
            continue
        spent = event.time_range.elapsed_us() if on_gpu else event.self_cpu_time_total
        name = event.name.replace("(anonymous namespace)::", "").removeprefix("void ")[:100]
        times[name] = times.get(name, 0) + spent / work.turn
        counts[name] += 1
    longest = sorted(times, key=lambda name: -times[name])[:16]
    return [f"{times[name]:10.1f} us {counts[name] / work.turn:6.0f} x  {name}" for name in longest]


def time_of(work: Work, device: str, on_gpu: bool) -> float:
    def turn() -> None:
        for _ in range(work.turn):
            work.call()

    if on_gpu and not work.trains:
        return timing.replay_time(turn, device, calls=1, repeats=7) / work.turn
    return timing.wall_time(turn, device, repeats=3 if work.trains else 7) / work.turn


def figures_of(work: Work, device: str, on_gpu: bool, timed: bool, profiled: bool) -> Figures:
    module: Any = torch.get_device_module(device)
    work.call()
    if work.check is not None:
        work.check()
    figures = Figures(0, 0)
    if device != "cpu":
        module.synchronize()
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        work.call()
        figures.peak_mib = (module.max_memory_allocated() - before) / 2**20
    if timed:
        figures.microseconds = time_of(work, device, on_gpu)
    if profiled:
        try:
            figures.kernels = kernels_of(work, device, on_gpu)
        except RuntimeError as error:
            figures.kernels = [f"The profiler failed: {error}"]
    return figures


def measure(
    build: Build, device: str, on_gpu: bool, timed: bool = True, profiled: bool = False
) -> Figures:
    """Leaves the device idle and its memory free, for the other process."""
    gc.freeze()  # A capture collects garbage, which takes long among PyTorch's own objects.
    module: Any = torch.get_device_module(device)
    try:
        return figures_of(build(device), device, on_gpu, timed, profiled)
    finally:
        module.synchronize()
        if device != "cpu":
            module.empty_cache()
