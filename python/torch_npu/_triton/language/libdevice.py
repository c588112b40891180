"""`triton.language.extra.cann.libdevice`: mathematical functions, on every floating-point dtype."""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.language.core import _unwrap_if_constexpr as plain
from triton.language.core import builtin
from triton.language.math import (  # noqa: F401
    abs,
    ceil,
    cos,
    div_rn,
    erf,
    exp,
    exp2,
    fdiv,
    floor,
    fma,
    log,
    log2,
    rsqrt,
    sin,
    sqrt,
    sqrt_rn,
    umulhi,
)

from torch_npu._triton.program import Type


def _floats(name: str, values: Any, semantic: Any) -> list[Any]:
    """In one shape and dtype."""
    first = plain(values[0])
    if len(values) == 1:
        blocks = [semantic.to_tensor(first)]
    else:
        pair = [x if isinstance(x, tl.tensor) else float(x) for x in map(plain, values)]
        blocks = list(semantic.binary_op_type_checking_impl(*pair))
    if not blocks[0].dtype.is_floating():
        raise ValueError(f"{name} takes a floating-point dtype, got {blocks[0].dtype}")
    return blocks


def _function(name: str, count: int = 1) -> Callable[..., Any]:
    """One that has the name of C's, on both engines."""

    def function(*values: Any, _semantic: Any = None) -> Any:
        if len(values) != count:
            raise TypeError(f"{name} takes {count} arguments, got {len(values)}")
        blocks = _floats(name, values, _semantic)
        handle = _semantic.builder.widened("libdevice", [x.handle for x in blocks], name)
        return tl.tensor(handle, blocks[0].type)

    function.__name__ = name
    wrapped: Callable[..., Any] = builtin(function)
    return wrapped


acos, acosh = _function("acos"), _function("acosh")
asin, asinh = _function("asin"), _function("asinh")
atan, atanh, atan2 = _function("atan"), _function("atanh"), _function("atan2", 2)
tan, tanh, sinh, cosh = _function("tan"), _function("tanh"), _function("sinh"), _function("cosh")
expm1, log1p, log10 = _function("expm1"), _function("log1p"), _function("log10")
erfinv, gamma, lgamma = _function("erfinv"), _function("tgamma"), _function("lgamma")
cyl_bessel_i0 = _function("cyl_bessel_i0")
round, trunc = _function("round"), _function("trunc")
rint, nearbyint = _function("rint"), _function("nearbyint")
copysign, fmod, hypot = _function("copysign", 2), _function("fmod", 2), _function("hypot", 2)
_pow, _logb, _nextafter = _function("pow", 2), _function("logb"), _function("nextafter", 2)


@builtin
def pow(arg0: Any, arg1: Any, _semantic: Any = None) -> Any:
    base, exponent = _semantic.binary_op_type_checking_impl(plain(arg0), plain(arg1))
    if base.dtype.is_floating():
        return _pow(base, exponent, _semantic=_semantic)
    wide = [_semantic.cast(x, tl.float64) for x in (base, exponent)]
    exact = rint(_pow(*wide, _semantic=_semantic), _semantic=_semantic)
    return _semantic.cast(_semantic.cast(exact, tl.int64), base.dtype)


@builtin
def nextafter(arg0: Any, arg1: Any, _semantic: Any = None) -> Any:
    x, to = _floats("nextafter", (arg0, arg1), _semantic)
    if x.dtype.primitive_bitwidth >= 32:
        return _nextafter(x, to, _semantic=_semantic)
    outwards = _semantic.equal(_semantic.less_than(x, to), _semantic.greater_than(x, 0))
    step = _semantic.cast(_semantic.where(outwards, 1, -1), _bits(x, _semantic).dtype)
    moved = _semantic.bitcast(_semantic.add(_bits(x, _semantic), step, False), x.dtype)
    least = _semantic.bitcast(_semantic.scalar_constant(1, step.dtype), x.dtype)
    moved = _semantic.where(_semantic.equal(x, 0), copysign(least, to, _semantic=_semantic), moved)
    differ = _semantic.or_(_semantic.less_than(x, to), _semantic.greater_than(x, to))
    return _semantic.where(differ, moved, _semantic.where(_semantic.not_equal(x, x), x, to))


def _bits(x: Any, semantic: Any) -> Any:
    return semantic.bitcast(x, tl.core.get_int_dtype(x.dtype.primitive_bitwidth, signed=True))


@builtin
def ilogb(arg0: Any, _semantic: Any = None) -> Any:
    return _logb(arg0, _semantic=_semantic)


@builtin
def ldexp(arg0: Any, arg1: Any, _semantic: Any = None) -> Any:
    (x,) = _floats("ldexp", (arg0,), _semantic)
    exponent = _semantic.cast(_semantic.to_tensor(arg1), tl.float64)
    power = exp2(exponent, _semantic=_semantic)
    return _semantic.cast(_semantic.mul(_semantic.cast(x, tl.float64), power, False), x.dtype)


@builtin
def relu(arg0: Any, _semantic: Any = None) -> Any:
    return _semantic.maximum(_semantic.to_tensor(arg0), 0, tl.PropagateNan.ALL)


@builtin
def reciprocal(arg0: Any, _semantic: Any = None) -> Any:
    (x,) = _floats("reciprocal", (arg0,), _semantic)
    return _semantic.cast(_semantic.truediv(1.0, x), x.dtype)


@builtin
def fast_dividef(arg0: Any, arg1: Any, _semantic: Any = None) -> Any:
    return _semantic.truediv(plain(arg0), plain(arg1))


@builtin
def div_rz(arg0: Any, arg1: Any, _semantic: Any = None) -> Any:
    x, y = _floats("div_rz", (arg0, arg1), _semantic)
    if not x.dtype.is_fp32():
        raise ValueError(f"div_rz takes float32, got {x.dtype}")
    type_ = Type("fp32", x.handle.type.shape)
    handle = _semantic.builder.make("libdevice", [x.handle, y.handle], type_, "div_rz")
    return tl.tensor(handle, x.type)


fast_expf = exp


@builtin
def float_as_int(arg0: Any, _semantic: Any = None) -> Any:
    (x,) = _floats("float_as_int", (arg0,), _semantic)
    return _bits(x, _semantic)


@builtin
def signbit(arg0: Any, _semantic: Any = None) -> Any:
    return _semantic.less_than(float_as_int(arg0, _semantic=_semantic), 0)


@builtin
def isnan(arg0: Any, _semantic: Any = None) -> Any:
    (x,) = _floats("isnan", (arg0,), _semantic)
    return _semantic.not_equal(x, x)


@builtin
def isinf(arg0: Any, _semantic: Any = None) -> Any:
    (x,) = _floats("isinf", (arg0,), _semantic)
    return _semantic.equal(abs(x, _semantic=_semantic), float("inf"))


@builtin
def isfinited(arg0: Any, _semantic: Any = None) -> Any:
    (x,) = _floats("isfinited", (arg0,), _semantic)
    return _semantic.less_than(abs(x, _semantic=_semantic), float("inf"))


finitef = isfinited
