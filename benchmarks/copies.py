"""Times a 256 MB non-blocking copy between pinned float16 and device float32, both ways.

The peer is native PyTorch on the engine's device. Both take turns on one pinned buffer, because
where a buffer lies in the machine moves the time by more than any difference between them.
"""

import statistics
import time

import torch

import torch_npu

ELEMENTS = 128_000_000
REPEATS = 21


def milliseconds(target: torch.Tensor, source: torch.Tensor) -> float:
    start = time.perf_counter()
    target.copy_(source, non_blocking=True)
    on_device = source if target.is_cpu else target
    torch.get_device_module(on_device.device).synchronize()
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    peer = "cuda" if torch_npu._C._engine_name() == "cuda" else "cpu"
    ours, theirs = (torch.zeros(ELEMENTS, device=device) for device in ("npu", peer))
    expected = torch.rand(ELEMENTS, dtype=torch.float16)
    host = expected.pin_memory()

    milliseconds(ours, host)
    milliseconds(host.zero_(), ours)
    assert host.equal(expected), "the round trip changed the values"

    print(f"{'copy':6}{'npu, ms':>10}{peer + ', ms':>10}{'ratio':>8}")
    for name, copies in {
        "up": [(ours, host), (theirs, host)],
        "down": [(host, ours), (host, theirs)],
    }.items():
        rounds = [[milliseconds(*copy) for copy in copies] for _ in range(REPEATS)]
        npu, native = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:6}{npu:10.2f}{native:10.2f}{npu / native:8.3f}")


if __name__ == "__main__":
    main()
