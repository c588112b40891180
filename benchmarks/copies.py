"""Times a 256 MB non-blocking copy between pinned float16 and device float32, both ways.

Native PyTorch runs in a process of its own: on `cuda` for the cuda engine, else on the CPU.
"""

import json
import os
import statistics
import subprocess
import sys
import time

import torch

ELEMENTS = 128_000_000
REPEATS = 15


def measure(device: str) -> dict[str, float]:
    def wait() -> None:
        if device != "cpu":
            torch.accelerator.synchronize()

    host = torch.empty(ELEMENTS, dtype=torch.float16, pin_memory=device != "cpu").uniform_()
    expected = host.clone()
    on_device = torch.empty(ELEMENTS, device=device)
    seconds = {}
    for name, (target, source) in {"up": (on_device, host), "down": (host, on_device)}.items():
        target.zero_()
        times = []
        for _ in range(REPEATS):
            wait()
            start = time.perf_counter()
            target.copy_(source, non_blocking=True)
            wait()
            times.append(time.perf_counter() - start)
        assert target.cpu().half().equal(expected), f"{name} on {device} gave wrong values"
        seconds[name] = statistics.median(times)
    return seconds


def main() -> None:
    if len(sys.argv) > 1:
        print(json.dumps(measure(sys.argv[1])))
        return

    import torch_npu

    peer = "cuda" if torch_npu._C._engine_name() == "cuda" else "cpu"
    environment = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    native = json.loads(subprocess.check_output([sys.executable, __file__, peer], env=environment))
    print(f"{'copy':6}{'npu, ms':>10}{peer + ', ms':>10}{'ratio':>8}")
    for name, ours in measure("npu").items():
        print(f"{name:6}{ours * 1e3:10.2f}{native[name] * 1e3:10.2f}{ours / native[name]:8.3f}")


if __name__ == "__main__":
    main()
