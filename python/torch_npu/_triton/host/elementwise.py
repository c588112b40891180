"""The operations that work on each element by itself."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_npu._triton.host import formats
from torch_npu._triton.host.formats import Array, unsigned
from torch_npu._triton.program import Op, Type

Function = Callable[..., Any]


def _on_unsigned(function: Function) -> Function:
    return lambda a, b: function(unsigned(a), unsigned(b)).view(a.dtype)


def _by_torch(function: Function) -> Function:
    return lambda x: function(formats.as_tensor(x)).numpy()


def _quotient(a: Array, b: Array) -> Any:
    """Rounded towards zero."""
    return a // b if a.min() >= 0 and b.min() >= 0 else (a - np.fmod(a, b)) // b


def _high_product(a: Array, b: Array) -> Array:
    wide = np.uint64 if a.itemsize < 8 else object
    product: Array = a.astype(wide) * b.astype(wide)
    return (product >> 8 * a.itemsize).astype(a.dtype)


def _round(x: Array) -> Any:
    """Halves go away from zero."""
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _gamma(x: Array) -> Any:
    size = np.exp(_by_torch(torch.lgamma)(x.astype(np.float64)))
    sign = np.where(
        x < 0, np.where(x % 1 == 0, np.nan, 1 - 2 * (np.floor(x) % 2)), np.copysign(1, x)
    )
    return (sign * size).astype(x.dtype)


def _logb(x: Array) -> Any:
    exponent = (np.frexp(x)[1] - 1).astype(x.dtype)
    return np.where(np.isfinite(x) & (x != 0), exponent, np.log2(np.abs(x)))


def _select(condition: Array, a: Array, b: Array) -> Any:
    if condition.all():  # As most masks are.
        return a
    return np.where(condition, a, b)


# Those whose result, on a narrow float, needs no rounding.
EXACT: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "sdiv": _quotient,
    "udiv": _on_unsigned(np.floor_divide),
    "srem": np.fmod,
    "urem": _on_unsigned(np.fmod),
    "umulhi": _on_unsigned(_high_product),
    "shl": np.left_shift,
    "ashr": np.right_shift,
    "lshr": _on_unsigned(np.right_shift),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "minsi": np.minimum,
    "maxsi": np.maximum,
    "minui": _on_unsigned(np.minimum),
    "maxui": _on_unsigned(np.maximum),
    "iabs": np.abs,
    "fneg": np.negative,
    "fabs": np.abs,
    "frem": np.fmod,
    "minimumf": np.minimum,
    "maximumf": np.maximum,
    "minnumf": np.fmin,
    "maxnumf": np.fmax,
    "select": _select,
}
INEXACT: dict[str, Function] = {
    "fadd": np.add,
    "fsub": np.subtract,
    "fmul": np.multiply,
    "fdiv": np.divide,
    "precise_divf": np.divide,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(c.dtype),
    "precise_sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": _by_torch(torch.erf),
    **{n: getattr(np, n) for n in ("exp", "exp2", "log", "log2", "sin", "cos", "sqrt")},
    "floor": np.floor,
    "ceil": np.ceil,
}
_ON_BOOLEANS: dict[str, Function] = {
    "add": np.bitwise_xor,
    "sub": np.bitwise_xor,
    "udiv": lambda a, _: a,
    "urem": lambda a, _: np.zeros_like(a),
    "shl": lambda a, b: a & ~b,
    "lshr": lambda a, b: a & ~b,
}
_COMPARISONS: dict[str, Function] = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
# Any other has its name in numpy, after `arc` for an inverse.
_LIBDEVICE: dict[str, Function] = {
    "pow": np.power,
    "round": _round,
    "nearbyint": np.rint,
    "logb": _logb,
    "tgamma": _gamma,
    "lgamma": _by_torch(torch.lgamma),
    "erfinv": _by_torch(torch.erfinv),
    "cyl_bessel_i0": _by_torch(torch.i0),
    "div_rz": lambda a, b: formats.rounded_towards_zero(a.astype(np.float64) / b, Type("fp32")),
}


def _to_integer(x: Array, type_: Type, signed: bool) -> Array:
    """Saturates at 32 or 64 bits, as devices do. Narrower types then wrap around."""
    limits = np.iinfo(f"{'i' if signed or type_.itemsize < 4 else 'u'}{max(type_.itemsize, 4)}")
    wide = x.astype(limits.dtype)
    if not (x.min() >= limits.min and x.max() < float(limits.max + 1)):
        wide[x <= limits.min], wide[x >= float(limits.max + 1)] = limits.min, limits.max
        wide[np.isnan(x)] = 0
    return wide.astype(formats.dtype_of(type_), copy=False)


def _cast(op: Op) -> Function | None:
    source, target = op.operands[0].type, op.results[0].type
    dtype, how = formats.dtype_of(target), op.attributes[0] if op.attributes else None
    match op.name:
        case "int_cast" if how:
            return lambda x: x.astype(dtype, copy=False)
        case "int_cast":
            return lambda x: unsigned(x).astype(dtype)
        case "si_to_fp" | "ui_to_fp":
            view = unsigned if op.name == "ui_to_fp" else np.asarray
            return lambda x: formats.rounded(view(x).astype(dtype), target)
        case "fp_to_si" | "fp_to_ui":
            return lambda x: _to_integer(x, target, op.name == "fp_to_si")
        case "fp_to_fp" if how is not None and how.name == "RTZ":
            return lambda x: formats.rounded_towards_zero(x, target)
        case "fp_ext":
            return lambda x: x.astype(dtype, copy=False)
        case "fp_trunc" | "fp_to_fp":
            return lambda x: formats.rounded(x, target)
        case "bitcast" | "ptr_to_int" | "int_to_ptr":
            return lambda x: formats.decoded(formats.encoded(x, source), target)
    return None


def function_of(op: Op) -> Function | None:
    """None if the operation is of another kind."""
    if not (op.operands and op.results):
        return None
    name, type_ = op.name, op.results[0].type
    if type_.element == "int1" and name in _ON_BOOLEANS:
        return _ON_BOOLEANS[name]
    if name in INEXACT and formats.is_narrow(type_):
        return lambda *operands: formats.rounded(INEXACT[name](*operands), type_)
    if name.startswith(("icmp", "fcmp")):
        compare = _COMPARISONS[name[-2:]]
        return (lambda a, b: compare(unsigned(a), unsigned(b))) if "icmpU" in name else compare
    if name == "addptr":
        size = np.int64(type_.pointee.itemsize)
        return lambda pointer, offset: pointer + offset.astype(np.int64, copy=False) * size
    if name == "clampf":
        keeps_nan = op.attributes[0].name == "ALL"
        low, high = (np.maximum, np.minimum) if keeps_nan else (np.fmax, np.fmin)
        return lambda x, a, b: high(low(x, a), b)
    if name == "libdevice":
        (c_name,) = op.attributes
        in_numpy = "arc" + c_name[1:] if c_name[0] == "a" else c_name
        return _LIBDEVICE.get(c_name) or getattr(np, in_numpy)
    return EXACT.get(name) or INEXACT.get(name) or _cast(op)
