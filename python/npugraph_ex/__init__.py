"""Ascend's `npugraph_ex` package, on anynpu's backend of that name."""

from npugraph_ex import core, inference, npu_fx_compiler, scope
from npugraph_ex.configs.compiler_config import CompilerConfig
from npugraph_ex.core.utils import logger
from npugraph_ex.npu_fx_compiler import get_compiler, get_npu_backend
from torch_npu.npu.npugraph_ex import compile_fx, register_replacement

__all__ = [
    "CompilerConfig",
    "compile_fx",
    "core",
    "get_compiler",
    "get_npu_backend",
    "inference",
    "logger",
    "npu_fx_compiler",
    "register_replacement",
    "scope",
]
