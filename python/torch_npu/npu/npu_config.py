"""Options. Most choose among Ascend's kernels: they are checked and stored, and change no value."""

import enum
from collections.abc import Mapping

import torch

from torch_npu import _C, _warnings
from torch_npu.npu._dump import finalize_dump, init_dump, set_dump  # noqa: F401
from torch_npu.npu._hardware import (
    get_device_limit,  # noqa: F401
    get_stream_limit,  # noqa: F401
    reset_stream_limit,  # noqa: F401
    set_aoe,  # noqa: F401
    set_device_limit,  # noqa: F401
    set_stream_limit,  # noqa: F401
)
from torch_npu.npu._state import _lazy_init
from torch_npu.utils._error_code import ErrCode, pta_error

_SWITCH = ("enable", "disable")

# The valid values of each key; None takes any.
_OPTIONS: dict[str, tuple[str, ...] | None] = {
    "ACL_PRECISION_MODE": ("allow_fp32_to_fp16", "must_keep_origin_dtype"),
    "ACL_OP_SELECT_IMPL_MODE": ("high_performance", "high_precision"),
    "ACL_AICORE_NUM": tuple(map(str, range(1, 33))),
    "ACL_OP_DEBUG_LEVEL": tuple(map(str, range(5))),
    "ACL_OP_COMPILER_CACHE_MODE": ("disable", "enable", "force"),
    "ACL_DEBUG_DIR": None,
    "ACL_OP_COMPILER_CACHE_DIR": None,
    "ACL_OP_DEBUG_OPTION": None,
    "ACL_OPTYPELIST_FOR_IMPLMODE": None,
    "NPU_FUZZY_COMPILE_BLACKLIST": None,
    "FORCE_ACLNN_OP_LIST": None,
    "MM_BMM_ND_ENABLE": None,
    "jitCompile": None,
    "ALLOW_INTERNAL_FORMAT": None,
    "ALLOW_CONV_HF32": None,
    "ALLOW_MATMUL_HF32": None,
}

# HF32 is Ascend's TF32. The host computes in full precision either way.
_TF32_FLAGS = {
    "ALLOW_MATMUL_HF32": torch._C._set_cublas_allow_tf32,
    "ALLOW_CONV_HF32": torch._C._set_cudnn_allow_tf32,
}


def set_option(option: Mapping[str, object]) -> None:
    if not isinstance(option, dict):
        raise TypeError(f"npu option must be a dict, got {option!r}" + pta_error(ErrCode.PARAM))
    values = {key: str(value) for key, value in option.items()}
    for key, value in values.items():
        if key not in _OPTIONS:
            raise RuntimeError(
                f"invalid npu option name: {key}. Use one of: {', '.join(_OPTIONS)}"
                + pta_error(ErrCode.PARAM)
            )
        valid = _OPTIONS[key]
        if valid is not None and value not in valid:
            raise ValueError(
                f"value of {key} should be one of {', '.join(valid)}, got {value!r}"
                + pta_error(ErrCode.PARAM)
            )
    for key, value in values.items():
        if key.startswith(("ACL_", "NPU_", "FORCE_")):
            _warnings.warn_no_effect(f"The option {key}")
        if key in _TF32_FLAGS and _C._engine_name() == "cuda":
            _TF32_FLAGS[key](value == "enable")
    _C._npu_setOption(values)


def _is_on(key: str, default: bool) -> bool:
    value = _C._npu_getOption(key)
    return default if value is None else value == b"enable"


def _switch(key: str, on: object) -> None:
    set_option({key: _SWITCH[not on]})


def set_compile_mode(jit_compile: bool = False) -> None:
    if jit_compile and _C._chip().family == "950":
        _warnings.warn(f"{_C._chip().name} cannot compile operators: jit_compile stays False.")
    else:
        _switch("jitCompile", jit_compile)


def is_jit_compile_false() -> bool:
    _lazy_init()
    return not _C._jit_compile_is_on()


def set_mm_bmm_format_nd(is_nd: bool = True) -> None:
    _switch("MM_BMM_ND_ENABLE", is_nd)


def get_mm_bmm_format_nd() -> bool:
    return _is_on("MM_BMM_ND_ENABLE", True)


def use_compatible_impl(is_enable: bool) -> None:
    _C._npu_setOption({"COMPATIBLE_IMPL": _SWITCH[not is_enable]})


def are_compatible_impl_enabled() -> bool:
    return _C._compatible_impl_is_asked()


class CubeMathType(enum.IntEnum):
    KEEP_DTYPE = 0
    ALLOW_FP32_DOWN_PRECISION = 1
    USE_FP16 = 2
    USE_HF32 = 3
    FORCE_GRP_ACC_FOR_FP32 = 4
    USE_FP32_ADD = 4


class _Config:
    """`torch.npu.config`."""

    def _set_allow_internal_format(self, allowed: bool) -> None:
        _switch("ALLOW_INTERNAL_FORMAT", allowed)

    allow_internal_format = property(fset=_set_allow_internal_format)


class _Hf32:
    """`torch.npu.conv` and `torch.npu.aclnn`."""

    _key, _default = "ALLOW_CONV_HF32", True

    @property
    def allow_hf32(self) -> bool:
        return _is_on(self._key, self._default)

    @allow_hf32.setter
    def allow_hf32(self, allowed: bool) -> None:
        if not isinstance(allowed, bool):
            raise TypeError(f"allow_hf32 must be a bool, got {allowed!r}" + pta_error(ErrCode.TYPE))
        _switch(self._key, allowed)


class _Matmul(_Hf32):
    """`torch.npu.matmul`."""

    _key, _default = "ALLOW_MATMUL_HF32", False
    _cube_math_type: CubeMathType | None = None

    @property
    def cube_math_type(self) -> CubeMathType | None:
        return self._cube_math_type

    @cube_math_type.setter
    def cube_math_type(self, kind: CubeMathType) -> None:
        if not isinstance(kind, CubeMathType):
            raise TypeError(
                f"cube_math_type must be a CubeMathType, got {kind!r}" + pta_error(ErrCode.TYPE)
            )
        _warnings.warn_no_effect("cube_math_type")
        self._cube_math_type = kind


config = _Config()
conv = _Hf32()
matmul = _Matmul()
