"""What tests in several folders need."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import torch_npu

ROOT = Path(__file__).parents[1]
ENGINE = torch_npu._C._engine_name()
# Nanoseconds that outlast a few calls, even while the other workers take their turns on a GPU.
LONG_SLEEP = 2_500_000_000 if ENGINE == "cuda" else 400_000_000

host_only = pytest.mark.skipif(ENGINE != "host", reason="concerns the host engine")
cuda_only = pytest.mark.skipif(ENGINE != "cuda", reason="concerns the cuda engine")
# For tests that make Inductor generate many kernels: C++ takes far longer to compile than Triton.
large_on_host = pytest.mark.large if ENGINE == "host" else pytest.mark.skipif(False, reason="")


def run_process(*arguments, check=True, **variables):
    """Runs Python with these arguments and environment variables; None unsets one."""
    environment = {k: str(v) for k, v in {**os.environ, **variables}.items() if v is not None}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=500,
        check=False,
    )
    assert not check or done.returncode == 0, (
        f"status {done.returncode}\n{done.stdout}{done.stderr}"
    )
    return done


def run_python(code, check=True, **variables):
    """Runs code in a new process, for settings that are read once. It has torch and torch_npu."""
    return run_process(
        "-c", "import torch, torch_npu\n" + textwrap.dedent(code), check=check, **variables
    )


@contextlib.contextmanager
def held_back(stream=None):
    """Runs the block on a stream that is asleep, and checks that the block did not wait for it."""
    stream = stream or torch.npu.Stream()
    torch.npu.synchronize()
    with torch.npu.stream(stream):
        torch.npu._sleep(LONG_SLEEP)
        awake = stream.record_event()
        yield stream
        assert not awake.query(), "the host waited for the stream"
    stream.synchronize()
