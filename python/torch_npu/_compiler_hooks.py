"""Sets torch.compile and Triton up for npu when a program imports them, and no sooner."""

import importlib
import sys

from torch_npu import _flex_attention
from torch_npu._import_hooks import after_import
from torch_npu._patches import Patch


def install() -> None:
    after_import("torch._dynamo", _teach_dynamo)
    after_import("triton", _adapt_triton)
    after_import("torch._inductor.config", _add_options)
    after_import("torch.nn.attention.flex_attention", _flex_attention.install)
    # That module installs itself, since it may be the one that is importing Inductor.
    after_import(
        "torch._inductor.compile_fx", lambda: importlib.import_module("torch_npu._compile.inductor")
    )


def _teach_dynamo() -> None:
    from torch_npu._compile import tracing

    tracing.install()


def _adapt_triton() -> None:
    from torch_npu._triton import install

    install.install()


def _add_options() -> None:
    from torch_npu import _inductor_options

    Patch("torch.compile refuses an option that the config lacks, and has no way to add one.").add(
        sys.modules["torch._inductor.config"]._config,
        _inductor_options._config,  # type: ignore[attr-defined]
    )


def npugraph_mark_step_begin() -> None:
    """On Ascend, lets replays overwrite earlier results. Here those are copies, and stay valid."""
