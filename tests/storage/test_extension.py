import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import ROOT, held_back


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = shutil.copytree(ROOT / "examples/extension", tmp_path_factory.mktemp("out") / "source")
    done = subprocess.run(
        [
            "env",
            "CFLAGS=-O0 -g0",
            "CXXFLAGS=-O0 -g0",
            sys.executable,
            "setup.py",
            "build_ext",
            "-i",
        ],
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    torch.ops.load_library(folder / "example.so")
    return torch.ops.example


def swiglu(x):
    gate, value = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * value


# One test, since each test worker would build the extension again.
def test_an_extension_built_elsewhere_calls_aclnn(example):
    x = torch.randn(64, 96)
    for operator in (example.swiglu, example.swiglu_aside):
        for device in ("npu:0", "npu:1"):
            torch.testing.assert_close(operator(x.to(device)).cpu(), swiglu(x))
            torch.testing.assert_close(operator(x.to(device).t()).cpu(), swiglu(x.t()))
    with pytest.raises(RuntimeError, match="aclnnSwiGlu"):
        example.swiglu(torch.ones(2, 3, device="npu"))

    # The call is queued on the current stream, and other streams keep off what it has freed.
    with torch.npu.stream(stream := torch.npu.Stream()):
        on_device = x.npu()
        doubled = on_device * 2
        torch.full_like(on_device, 7.0)  # Loads the kernel.
    with held_back(stream):
        results = example.swiglu(on_device.t()), example.swiglu(doubled)
        del doubled
        with torch.npu.stream(torch.npu.default_stream()):
            others = [torch.full_like(on_device, 7.0) for _ in range(20)]
    torch.testing.assert_close(results[0].cpu(), swiglu(x.t()))
    torch.testing.assert_close(results[1].cpu(), swiglu(x * 2))
    assert all((other == 7).all() for other in others)


def test_an_extension_keeps_its_own_settings_and_finds_ours():
    from torch_npu.utils.cpp_extension import NpuExtension

    extension = NpuExtension("name", ["a.cpp"], libraries=["opapi"], include_dirs=["mine"])
    assert {"opapi", "torch_npu", "torch"} <= set(extension.libraries)
    assert extension.include_dirs[0] == "mine"
    for folders, file in [
        (extension.include_dirs, "acl/acl.h"),
        (extension.library_dirs, "libtorch_npu.so"),
    ]:
        assert any(Path(folder, file).exists() for folder in folders)
