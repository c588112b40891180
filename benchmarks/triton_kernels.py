"""Times kernels like vllm-ascend's beside stock Triton: its interpreter on the host engine, and its
CUDA back end on the cuda engine. They keep to float16 and powers of two, which both can run."""

import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import peer
import torch
import triton
import triton.language as tl
from moe_suite import timing

CORES, HIDDEN, HEADS, HEAD = 40, 1024, 16, 128
TOKENS = (8, 1024)  # A decoding step, and a prompt.


@triton.jit
def slot_mapping(
    out: tl.tensor, starts: tl.tensor, positions: tl.tensor, table: tl.tensor, width: tl.tensor
) -> None:
    request = tl.program_id(0)
    end = tl.load(starts + request + 1)
    for first in range(tl.load(starts + request), end, 1024):
        at = first + tl.arange(0, 1024)
        position = tl.load(positions + at, at < end, other=0)
        block = tl.load(table + request * width + position // 128)
        tl.store(out + at, block * 128 + position % 128, at < end)


@triton.jit
def rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    M: tl.constexpr,
) -> None:
    columns = tl.arange(0, N)[None, :]
    gain = tl.load(weight + columns).to(tl.float32)
    for first in range(tl.program_id(0) * M, rows, tl.num_programs(0) * M):
        row = first + tl.arange(0, M)[:, None]
        block = tl.load(x + row * N + columns, row < rows, other=0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(block * block, 1) / N + 1e-6)
        tl.store(out + row * N + columns, block * scale[:, None] * gain, row < rows)


@triton.jit
def swiglu(out: tl.tensor, x: tl.tensor, rows: tl.tensor, N: tl.constexpr) -> None:
    columns = tl.arange(0, N)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        gate = tl.load(x + row * 2 * N + columns).to(tl.float32)
        up = tl.load(x + row * 2 * N + N + columns).to(tl.float32)
        tl.store(out + row * N + columns, gate * tl.sigmoid(gate) * up)


@triton.jit
def rope(
    out: tl.tensor,
    x: tl.tensor,
    angles: tl.tensor,
    rows: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
) -> None:
    half = tl.arange(0, D // 2)[None, :]
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        cos, sin = tl.load(angles + row * D + half), tl.load(angles + row * D + D // 2 + half)
        at = (row * H + tl.arange(0, H)[:, None]) * D + half
        a, b = tl.load(x + at).to(tl.float32), tl.load(x + at + D // 2).to(tl.float32)
        tl.store(out + at, a * cos - b * sin)
        tl.store(out + at + D // 2, b * cos + a * sin)


@functools.cache
def case(name: str, tokens: int, device: str) -> tuple[Callable[[], None], torch.Tensor]:
    """The launch, and the tensor that it fills."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).half()

    grid, arguments = CORES, list[Any]()
    if name == "slot_mapping":
        grid, out = 8, torch.zeros(tokens, dtype=torch.int64)
        starts = torch.arange(0, tokens + 1, tokens // 8)
        arguments = [starts, torch.arange(tokens), torch.arange(8 * 16).flip(0), 16]
    elif name == "rms_norm":
        out = random(tokens, HIDDEN)
        arguments = [random(tokens, HIDDEN), random(HIDDEN), tokens, HIDDEN, 4]
    elif name == "swiglu":
        out, arguments = random(tokens, HIDDEN), [random(tokens, 2 * HIDDEN), tokens, HIDDEN]
    else:
        out = random(tokens, HEADS, HEAD)
        arguments = [random(*out.shape), random(tokens, HEAD).float(), tokens, HEADS, HEAD]
    moved = [x.to(device) if torch.is_tensor(x) else x for x in (out, *arguments)]
    kernel = globals()[name]

    def launch() -> None:
        kernel[(grid,)](*moved)

    launch()
    return launch, moved[0]


def result(name: str, tokens: int, device: str) -> list[float]:
    """A sample of it. Lists cross between processes without shared memory."""
    return case(name, tokens, device)[1].flatten()[::97].tolist()


def processor_time(name: str, tokens: int, device: str) -> float:
    launch, _ = case(name, tokens, device)
    start = time.process_time()
    launch()
    return (time.process_time() - start) * 1e6


def kernel_time(name: str, tokens: int, device: str) -> float:
    return timing.device_time(case(name, tokens, device)[0], device, repeats=1)


def launch_time(name: str, tokens: int, device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    return peer.microseconds(case(name, tokens, device)[0], 200, synchronize)


def mend_stock_interpreter() -> None:
    """With numpy 2.4, it cannot take a loop's bound from a tensor."""
    from triton.runtime import interpreter

    stock = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        stock(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch


def main() -> None:
    device = peer.engine_device()
    with mock.patch.dict(os.environ, TRITON_INTERPRET=str(int(device == "cpu"))):
        stock = peer.Process()
    clocks = [processor_time] if device == "cpu" else [kernel_time, launch_time]
    ratio = "stock / npu" if device == "cpu" else "npu / stock"
    print(f"{'kernel':14}{'tokens':>7}{'clock':>16}{'npu, us':>10}{'stock, us':>11}{ratio:>13}")
    with stock:
        if device == "cpu":
            stock.call(mend_stock_interpreter)
        for name in ("slot_mapping", "rms_norm", "swiglu", "rope"):
            for tokens in TOKENS:
                expected = stock.submit(result, name, tokens, device)
                actual = result(name, tokens, "npu")
                torch.testing.assert_close(actual, expected.result(), rtol=2e-3, atol=2e-3)
                for clock in clocks:
                    turns = [
                        (clock(name, tokens, "npu"), stock.call(clock, name, tokens, device))
                        for _ in range(5)
                    ]
                    ours, theirs = map(statistics.median, zip(*turns, strict=True))
                    factor = theirs / ours if device == "cpu" else ours / theirs
                    times = f"{ours:10.1f}{theirs:11.1f}{factor:13.2f}"
                    print(f"{name:14}{tokens:7}{clock.__name__:>16}{times}", flush=True)


if __name__ == "__main__":
    main()
