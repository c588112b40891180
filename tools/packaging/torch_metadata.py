"""A scikit-build-core plug-in: names and pins the wheel after the torch it is built for."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from find_torch import OLDEST, find_torch, require_torch


def _own_version() -> str:
    project = (Path(__file__).parents[2] / "CMakeLists.txt").read_text()
    return str(re.findall(r"project\(anynpu VERSION (\S+)", project)[0])


def get_requires_for_dynamic_metadata(_settings: Mapping[str, object]) -> list[str]:
    wanted = [] if find_torch() else ["torch>={}.{}".format(*OLDEST)]
    if shutil.which("nvcc") or "CUDACXX" in os.environ:
        wanted += (Path(__file__).parents[2] / "requirements-cuda.txt").read_text().split()[-1:]
    return wanted


def dynamic_metadata(
    field: str, _settings: Mapping[str, object], _project: Mapping[str, object]
) -> str | list[str]:
    torch = require_torch().version
    if field == "version":
        return f"{torch}+anynpu.{_own_version()}"
    return [f"torch=={torch}", "numpy", "tomli; python_version < '3.11'"]
