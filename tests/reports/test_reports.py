"""Each script in this folder is a public bug report from Ascend: the fault, and its remedy.

A script exits with status 0 if anynpu behaves as the chip did, and can be run by itself.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = sorted(path for path in Path(__file__).parent.glob("*.py") if path.stem[:5] != "test_")

# Scripts choose their chip before they import torch_npu, so they can share only PyTorch's import.
FORKER = """
import os, runpy, sys
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
import torch
del os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"]
while line := sys.stdin.readline():
    script, log = line.rstrip().split("\\t")
    if (child := os.fork()) == 0:
        with open(log, "w") as file:
            os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
        sys.argv = [script]
        runpy.run_path(script, run_name="__main__")
        break
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture(scope="module")
def forker():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", FORKER], **pipes) as process:
        yield process


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_report(forker, script, tmp_path):
    log = tmp_path / "log"
    forker.stdin.write(f"{os.fspath(script)}\t{log}\n")
    assert forker.stdout.readline().strip() == "0", log.read_text()
