"""Dumps operators' inputs and outputs, to find where two runs part or where values overflow."""

import os

from torch_npu.npu._dump.config import Config
from torch_npu.npu._dump.mode import DumpMode
from torch_npu.npu._state import _lazy_init
from torch_npu.utils._error_code import ErrCode, pta_error


class _State:
    initialized = False
    mode: DumpMode | None = None


def _require_init(call: str) -> None:
    _lazy_init()
    if not _State.initialized:
        raise RuntimeError(f"{call}: call init_dump first" + pta_error(ErrCode.PARAM))


def _replace_mode(mode: DumpMode | None) -> None:
    if _State.mode is not None:
        _State.mode.stop()
    _State.mode = mode
    if mode is not None:
        mode.start()


def init_dump() -> None:
    _lazy_init()
    _State.initialized = True


def set_dump(cfg_file: str | os.PathLike[str]) -> None:
    """Dumps this thread's operators, and their backward passes, as the JSON file says."""
    _require_init("set_dump")
    config = Config.read(cfg_file)
    _replace_mode(DumpMode(config) if config.enabled else None)


def finalize_dump() -> None:
    _require_init("finalize_dump")
    _replace_mode(None)
    _State.initialized = False
