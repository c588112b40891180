"""Finds the PyTorch to build against: the user's, which pip's build isolation hides.

Run as a script, it prints that PyTorch's folder and version for CMake.
"""

import functools
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

OLDEST = (2, 10)

# Does not import torch, which is slow and would load the plug-in that is being replaced.
_PROBE = """
import importlib.metadata, importlib.util, sys
print(importlib.util.find_spec("torch").submodule_search_locations[0])
print(importlib.metadata.version("torch"))
print(sys.implementation.cache_tag)
"""


class Torch(NamedTuple):
    folder: str
    version: str  # Without a local part such as +cu130.


def _interpreters() -> Iterator[tuple[str, dict[str, str]]]:
    isolation = ("PYTHONPATH", "PYTHONNOUSERSITE", "PYTHONHOME")
    plain = {name: value for name, value in os.environ.items() if name not in isolation}
    yield sys.executable, plain
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        python = os.path.join(os.environ.get(variable, ""), "bin", "python")
        if variable in os.environ and os.path.exists(python):
            yield python, plain
    yield sys.executable, dict(os.environ)  # One that was installed as a build requirement.


@functools.cache
def find_torch() -> Torch | None:
    for python, environment in _interpreters():
        probe = subprocess.run(
            [python, "-c", _PROBE], env=environment, capture_output=True, text=True, check=False
        )
        if probe.returncode != 0:
            continue
        folder, version, cache_tag = probe.stdout.splitlines()[-3:]
        if cache_tag == sys.implementation.cache_tag:
            return Torch(folder, version.partition("+")[0])
    return None


def require_torch() -> Torch:
    wanted = "anynpu needs torch {}.{} or later".format(*OLDEST)
    torch = find_torch()
    if torch is None:
        sys.exit(f"{wanted}, and found none. Run: pip install torch")
    if tuple(map(int, re.findall(r"\d+", torch.version)[:2])) < OLDEST:
        sys.exit(f"{wanted}, and found {torch.version}. Run: pip install --upgrade torch")
    return torch


if __name__ == "__main__":
    print(*require_torch(), sep=";")
