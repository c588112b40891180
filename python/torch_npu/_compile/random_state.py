"""Recomputed random operators."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.utils import _pytree as pytree

from torch_npu import npu
from torch_npu._compile import bridges
from torch_npu._compile.engine import ON_HOST
from torch_npu._patches import Patch

_STATE_BYTES = 16


def install() -> None:
    patch = Patch("PyTorch restores the generators of its own devices only.")
    for op, kernel in ((run_and_save_rng_state, _run_and_save), (run_with_rng_state, _run_with)):
        stock = patch.remove(op.py_kernels, torch.DispatchKey.BackendSelect)
        op.py_impl(torch.DispatchKey.BackendSelect)(functools.partial(kernel, stock))


def example(fake_state: Tensor) -> Tensor:
    """The state of a bridge, which has the size that Inductor expects of the engine's."""
    with fake_state.fake_mode:  # type: ignore[attr-defined]
        return torch.empty(_engine_state_bytes(), dtype=torch.uint8, device="cpu")


@functools.cache
def _engine_state_bytes() -> int:
    return torch.default_generator.get_state().numel() if ON_HOST else _STATE_BYTES


def _device_of(op: object, args: Any, kwargs: Any) -> int | torch.device | None:
    if (index := bridges.device_of(op)) is not None:
        return index
    if kwargs.get("device") is not None:
        devices = [torch.device(kwargs["device"])]
    else:
        leaves = pytree.tree_leaves(args)
        devices = [leaf.device if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return next((one for one in devices if type(one) is torch.device and one.type == "npu"), None)


def _run_and_save(stock: Callable[..., Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
    device = _device_of(op, args, kwargs)
    if device is None:
        return stock(op, *args, **kwargs)
    state = npu.get_rng_state(device)
    if bridges.device_of(op) is not None:
        state = torch.constant_pad_nd(state, (0, _engine_state_bytes() - _STATE_BYTES))
    return state, op(*args, **kwargs)


def _run_with(
    stock: Callable[..., Any], state: Tensor, op: Any, /, *args: Any, **kwargs: Any
) -> Any:
    device = _device_of(op, args, kwargs)
    if device is None:
        return stock(state, op, *args, **kwargs)
    with _generator_at(state[:_STATE_BYTES], device):
        return op(*args, **kwargs)


@contextlib.contextmanager
def _generator_at(state: Tensor, device: int | torch.device) -> Iterator[None]:
    outer = npu.get_rng_state(device)
    npu.set_rng_state(state, device)
    try:
        yield
    finally:
        npu.set_rng_state(outer, device)
