"""Checkpoints. PyTorch's own `save` and `load` handle npu tensors."""

import os
import pickle
from typing import Any

import torch
from torch.serialization import load, save

from torch_npu._patches import Patch
from torch_npu.utils import _background_writer, _sparse
from torch_npu.utils._error_code import ErrCode, pta_error
from torch_npu.utils._snapshot import Snapshot

__all__ = ["load", "save", "save_async"]


def save_async(
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    model: torch.nn.Module | None = None,
) -> None:
    """Like `torch.save`, but returns once `obj` is copied to the host, and writes it later.

    A path gets the whole checkpoint or stays as it was, and a later save to it wins. A write that
    fails raises in a later call or load, or else fails the process. A file object is written at
    once. `model` is not needed: training may change the weights at once.
    """
    if not _use_new_zipfile_serialization:
        raise RuntimeError(
            "save_async: _use_new_zipfile_serialization must be True" + pta_error(ErrCode.PARAM)
        )
    _background_writer.submit(
        f,
        lambda: Snapshot(obj, pickle_module, pickle_protocol, not _disable_byteorder_record).write,
    )


def _install() -> None:
    _sparse.install()
    _reduce_every_tensor()
    _load_after_writes()
    _explain_truncation()


def _reduce_every_tensor() -> None:
    stock = torch.Tensor._reduce_ex_internal

    def reduce(self: torch.Tensor, protocol: int) -> Any:
        if (
            type(self).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            and self.device.type == "npu"
        ):
            if self.layout != torch.strided:
                return _sparse.reduce(self)
            if self._is_zerotensor():
                self = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return stock(self, protocol)

    Patch(
        "PyTorch saves a sparse npu tensor in a form that loads as zeros from a non-zip file, and "
        "reads the bytes that a zero tensor does not have."
    ).set(torch.Tensor, _reduce_ex_internal=reduce)


def _load_after_writes() -> None:
    stock = torch.serialization._open_file_like

    def open_file(name: Any, mode: str) -> Any:
        if "r" in mode and isinstance(name, str | os.PathLike):
            _background_writer.wait(name)
        return stock(name, mode)

    Patch("torch.load would read the earlier checkpoint while save_async is writing the path.").set(
        torch.serialization, _open_file_like=open_file
    )


def _explain_truncation() -> None:
    reader = torch.serialization._open_zipfile_reader
    stock = reader.__init__

    def open_archive(self: Any, name_or_buffer: Any) -> None:
        try:
            stock(self, name_or_buffer)
        except (OSError, RuntimeError, ValueError) as error:
            if not _is_about_the_directory(error):
                raise
            name = getattr(name_or_buffer, "name", name_or_buffer)
            raise RuntimeError(
                f"The checkpoint {name} is truncated or damaged: failed finding central directory, "
                "with which a zip archive ends" + pta_error(ErrCode.VALUE)
            ) from error

    Patch("PyTorch reports some archives that are cut short as `[Errno 22] Invalid argument`.").set(
        reader, __init__=open_archive
    )


def _is_about_the_directory(error: Exception) -> bool:
    signs = ("central directory", "not a ZIP archive", "[Errno 22]", "negative seek")
    return any(sign in str(error) for sign in signs)
