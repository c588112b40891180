"""What the fused optimizers share. A step reads all that it needs from the groups and the state."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from torch_npu import _warnings
from torch_npu.utils._error_code import ErrCode, pta_error
from torch_npu.utils.combine_tensors import (
    _whole_storage,
    is_combined_tensor_valid,
    npu_combine_tensors,
)

__all__ = ["NpuFusedOptimizerBase"]

_DTYPES = (torch.float32, torch.float16)


def _check(name: str, value: Any, valid: bool) -> None:
    if not valid:
        raise ValueError(f"Invalid {name}: {value}" + pta_error(ErrCode.VALUE))


def _check_not_negative(**values: float) -> None:
    for name, value in values.items():
        _check(name, value, value >= 0)


def _by_storage(tensors: Sequence[Tensor]) -> list[Tensor]:
    """One of the tensors for each storage."""
    return list({tensor.untyped_storage()._cdata: tensor for tensor in tensors}.values())


def _overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether the stretches of memory that any two of them span do."""
    if len(_by_storage(tensors)) == len(tensors):
        return False

    def span(one: Tensor) -> tuple[int, int, int]:
        last = sum((size - 1) * step for size, step in zip(one.shape, one.stride(), strict=True))
        start = int(one.storage_offset()) * one.itemsize
        return one.untyped_storage()._cdata, start, start + (last + 1) * one.itemsize

    spans = sorted(span(tensor) for tensor in tensors if tensor.numel() > 0)
    return any(a[0] == b[0] and b[1] < a[2] for a, b in itertools.pairwise(spans))


def _combined(tensors: list[Tensor], last: Tensor | None) -> Tensor | None:
    """The buffer that holds just these tensors' storages, which move to a new one if need be."""
    parts = [_whole_storage(tensor) for tensor in _by_storage(tensors) if tensor.numel() > 0]
    if not parts:
        return None
    fills_last = last is not None and sum(map(len, parts)) == len(last)
    if fills_last and is_combined_tensor_valid(last, parts):
        return last
    with torch.get_device_module("npu").device(parts[0].device):
        return npu_combine_tensors(parts)


def _clip(grads: list[Tensor], max_norm: float, norm_type: float) -> Tensor:
    norms = torch._foreach_norm(grads, float(norm_type), dtype=torch.float32)
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
    factor = (max_norm / (total + 1e-6)).clamp_(max=1)
    for batch in [[grad] for grad in grads] if _overlap(grads) else [grads]:
        torch._foreach_mul_(batch, factor)
    return total


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    """Updates many parameters with each kernel. Clear gradients with this class's `zero_grad`."""

    def __init__(self, params: Any, default: dict[str, Any]) -> None:
        super().__init__(params, default)
        self._forget()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_places"):  # A copy. load_state_dict() ends here too.
            self._forget()

    def _forget(self) -> None:
        self._buffers: dict[tuple[str, torch.dtype], Tensor | None] = {}
        # The storages of each parameter and its gradient, which outlast a move to a buffer.
        self._places: dict[Tensor, tuple[StorageWeakRef, StorageWeakRef]] = {}

    def _begin_step(self, members: list[Any]) -> None:
        """For what concerns several groups or batches. `members` have gradients."""

    def _update(self, group: dict[str, Any], params: list[Tensor]) -> None:
        """The parameters have gradients, and no two of them overlap."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        self._note_places(members := self._members())
        batches = [(group, batch) for group in self.param_groups for batch in self._batches(group)]
        self._begin_step(members)
        for group, batch in batches:
            self._update(group, batch)
            torch.autograd.graph.increment_version(batch)
        return loss

    def zero_grad(self, set_to_none: bool = False) -> None:
        _check("set_to_none (a fused optimizer keeps its gradients)", set_to_none, not set_to_none)
        grads: list[Any] = [param.grad for param in self._members()]
        for grad in grads:
            grad.detach_() if grad.grad_fn is not None else grad.requires_grad_(False)
        if grads:
            torch._foreach_zero_(grads)

    def get_combined_params(self) -> list[Tensor | None]:
        """Moves the parameters that have gradients into a float32 buffer and a float16 one.

        None stands for a dtype that no parameter has.
        """
        return self._combine("params", self._members())

    def get_combined_grads(self) -> list[Tensor | None]:
        return self._combine("grads", [param.grad for param in self._members()])

    @torch.no_grad()
    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        """Like `torch.nn.utils.clip_grad_norm_`, in float32. Returns the norm before clipping."""
        grads = [param.grad for param in self._members() if param.numel() > 0]
        if not grads:
            return torch.zeros((), device="npu")
        return _clip(grads, max_norm, norm_type)

    def _batches(self, group: dict[str, Any]) -> list[list[Tensor]]:
        """A kernel that got two tied parameters would lose the update of one."""
        _check("differentiable", True, not group.get("differentiable"))
        params = [param for param in group["params"] if param.grad is not None]
        if not _overlap(params):
            return [params] if params else []
        if decay := group.get("weight_decay"):  # PyTorch's own forms disagree on the result.
            raise RuntimeError(
                f"{type(self).__name__}: parameters of one group that share memory cannot have a "
                f"weight_decay, got {decay}. Tie weights by using one Parameter, listed once"
                + pta_error(ErrCode.VALUE)
            )
        return [[param] for param in params]

    def _members(self) -> list[Any]:
        members = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        for param in members:
            self._check_parameter(param, members[0].device)
        return members

    @torch.no_grad()
    def _combine(self, kind: str, tensors: list[Tensor]) -> list[Tensor | None]:
        for dtype in _DTYPES:
            chosen = [tensor for tensor in tensors if tensor.dtype == dtype]
            self._buffers[kind, dtype] = _combined(chosen, self._buffers.get((kind, dtype)))
        return [self._buffers[kind, dtype] for dtype in _DTYPES]

    def _note_places(self, members: list[Any]) -> None:
        before = self._places
        self._places = {
            p: (StorageWeakRef(p.untyped_storage()), StorageWeakRef(p.grad.untyped_storage()))
            for p in members
        }
        if not before.items() <= self._places.items():
            _warnings.warn(
                f"{type(self).__name__}: a parameter or a gradient was replaced, as by "
                "model.zero_grad(). anynpu follows that, but on Ascend they must stay in the "
                "optimizer's buffers. Use the optimizer's zero_grad()."
            )

    def _check_parameter(self, param: Any, device: torch.device) -> None:
        name = type(self).__name__
        if param.dtype not in _DTYPES or param.grad.dtype != param.dtype:
            raise TypeError(
                f"{name} takes float32 or float16 parameters with gradients of their dtype, got "
                f"{param.dtype} and {param.grad.dtype}" + pta_error(ErrCode.TYPE)
            )
        if param.grad.layout != torch.strided:
            raise RuntimeError(
                f"{name} does not support sparse gradients" + pta_error(ErrCode.NOT_SUPPORT)
            )
        if device.type != "npu" or param.device != device:
            raise RuntimeError(
                f"{name} takes parameters on one npu device, got {device} and {param.device}"
                + pta_error(ErrCode.VALUE)
            )
