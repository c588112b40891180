"""References for the narrow floats, in float64. They search each format's table of values."""

import numpy as np
import pytest
import torch

import torch_npu

ml_dtypes = pytest.importorskip("ml_dtypes")

E4M3, E5M2 = torch_npu.float8_e4m3fn, torch_npu.float8_e5m2
E2M1, E1M2 = torch_npu.float4_e2m1fn_x2, torch_npu.float4_e1m2fn_x2
E8M0, HIF8 = torch_npu.float8_e8m0fnu, torch_npu.hifloat8
ML_DTYPES = {
    E4M3: ml_dtypes.float8_e4m3fn,
    E5M2: ml_dtypes.float8_e5m2,
    E2M1: ml_dtypes.float4_e2m1fn,
    E8M0: ml_dtypes.float8_e8m0fnu,
}


def is_float4(dtype):
    return dtype in (E2M1, E1M2)


def table(dtype):
    """The value of each code."""
    if dtype == E1M2:
        return np.concatenate([np.arange(8) / 4, -(np.arange(8) / 4)])
    codes = np.arange(16 if dtype == E2M1 else 256, dtype=np.uint8)
    if dtype == HIF8:  # tests/storage checks this cast against published vectors.
        values = torch_npu.npu_dtype_cast(torch.from_numpy(codes).npu(), torch.float32, HIF8)
        return values.cpu().double().numpy()
    with np.errstate(invalid="ignore"):
        return codes.view(ML_DTYPES[dtype]).astype(np.float64)


def largest(dtype):
    values = table(dtype)
    return values[np.isfinite(values)].max()


def encode(values, dtype, mode="rint"):
    """Saturates, and NaN gives 0. Float4 codes of the last axis are packed."""
    values = np.nan_to_num(np.asarray(values, np.float64), nan=0)
    sign = len(table(dtype)) // 2
    positive = table(dtype)[:sign]
    order = np.argsort(positive)[: np.isfinite(positive).sum()]
    grid, sizes = positive[order], np.minimum(np.abs(values), largest(dtype))
    above = np.searchsorted(grid, sizes)
    below = np.where(grid[above] == sizes, above, above - 1)
    excess = 2 * sizes - grid[below] - grid[above]
    up = {
        "rint": (excess > 0) | (excess == 0) & (above % 2 == 0),
        "round": excess >= 0,
        "floor": values < 0,
    }[mode]
    codes = order[np.where(up, above, below)]
    negative = np.signbit(values) & ((codes != 0) | (dtype != HIF8))
    codes = (codes + sign * negative).astype(np.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4 if is_float4(dtype) else codes


def raw(codes):
    return codes.view(torch.uint8).cpu().numpy()


def decode(codes, dtype):
    codes = raw(codes)
    if is_float4(dtype):
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
    return torch.from_numpy(table(dtype)[codes])


def peaks(values, axis, block, count=None):
    """The largest size in each block. There may be empty ones, up to `count`."""
    sizes = np.moveaxis(np.abs(values), axis, -1)
    count = count or -(-sizes.shape[-1] // block)
    sizes = np.pad(sizes, [(0, 0)] * (sizes.ndim - 1) + [(0, count * block - sizes.shape[-1])])
    return np.moveaxis(sizes.reshape(*sizes.shape[:-1], count, block).max(-1), -1, axis)


def spread(scales, axis, block, length):
    return np.take(scales, np.arange(length) // block, axis)


def mx_scales(sizes, dtype, scale_alg=0):
    with np.errstate(divide="ignore", invalid="ignore"):
        if scale_alg == 0:  # The rule of the OCP Microscaling Formats specification.
            exponents = np.floor(np.log2(sizes)) - np.floor(np.log2(largest(dtype)))
        else:
            exponents = np.ceil(np.log2(sizes / largest(dtype)))
    return np.where(np.isfinite(sizes), exponents.clip(-127, 127) + 127, 255).astype(np.uint8)


def in_pairs(scales, axis):
    axis %= scales.ndim
    shape = (*scales.shape[:axis], scales.shape[axis] // 2, 2, *scales.shape[axis + 1 :])
    return np.moveaxis(scales.reshape(shape), axis + 1, -1)


def mx(x, dtype, axis=-1, block=32, mode="rint", scale_alg=0):
    """The codes and the scales."""
    values, length = x.double().numpy(), x.shape[axis]
    scales = mx_scales(peaks(values, axis, block, -(-length // (2 * block)) * 2), dtype, scale_alg)
    scaled = values / table(E8M0)[spread(scales, axis, block, length)]
    return encode(scaled, dtype, mode), in_pairs(scales, axis)


def from_mx(codes, scales, dtype, axis=-1):
    values = decode(codes, dtype)
    axis %= values.dim()
    factors = decode(scales, E8M0).movedim(-1, axis + 1).flatten(axis, axis + 1)
    return values * factors.repeat_interleave(32, axis).narrow(axis, 0, values.shape[axis])


def assert_bits(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        found = raw(result) if result.element_size() == 1 else result.cpu().numpy()
        np.testing.assert_array_equal(found, wanted, strict=True)
