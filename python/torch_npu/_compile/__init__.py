"""torch.compile on npu. docs/compile.md says how the parts fit.

Most of these modules import Dynamo or Inductor, so they are loaded only once those are.
"""

import importlib
from typing import Any

from torch_npu._import_hooks import after_import


def install() -> None:
    for theirs, ours in (
        ("torch._dynamo", "tracing"),
        ("torch._inductor.config", "options"),
        ("torch._inductor.compile_fx", "inductor"),
    ):
        after_import(theirs, lambda name=ours: _load(name).install())  # type: ignore[misc]


def _load(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def npugraph_mark_step_begin() -> None:
    """On Ascend, lets replays overwrite earlier results. Here those are copies, and stay valid."""
