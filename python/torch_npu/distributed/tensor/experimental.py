"""Context parallelism: attention over a sequence that is spread over the ranks."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torch_npu._patches import Patch

__all__ = ["context_parallel"]


@contextlib.contextmanager
def context_parallel(
    mesh: DeviceMesh,
    *,
    buffers: list[Tensor] | None = None,
    buffer_seq_dims: list[int] | None = None,
    no_restore_buffers: set[Tensor] | None = None,
) -> Iterator[None]:
    """Shards `buffers` in place, and has scaled_dot_product_attention see every rank's keys.

    PyTorch shards and restores the buffers. Its ring attention needs CUDA's kernels, so keys and
    values are gathered instead.
    """
    from torch.distributed.tensor import experimental

    if not buffers or not buffer_seq_dims:
        raise ValueError("context_parallel needs buffers and their buffer_seq_dims")
    length = buffers[0].shape[buffer_seq_dims[0]]
    if length % mesh.size() != 0:
        raise ValueError(f"a sequence of {length} does not divide among {mesh.size()} ranks")
    # Sharded along with the rest, this tells which tokens a rank has, however they are dealt.
    positions = torch.arange(length, device=buffers[0].device)[None].clone()
    attend = F.scaled_dot_product_attention
    sharding = experimental.context_parallel(
        mesh,
        buffers=[*buffers, positions],
        buffer_seq_dims=[*buffer_seq_dims, 1],
        no_restore_buffers=no_restore_buffers,
    )
    sharding.__enter__()
    try:
        across = functools.partial(
            _attend_across_ranks, attend, mesh.get_group(), positions[0].clone()
        )
        patch = Patch("PyTorch has just put its ring attention there, which needs CUDA's kernels.")
        with patch.set(F, scaled_dot_product_attention=across):
            yield
    finally:
        sharding.__exit__(None, None, None)  # It restores nothing if it hears of an exception.


def _attend_across_ranks(
    attend: Callable[..., Tensor],
    group: dist.ProcessGroup,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if attn_mask is not None:
        raise NotImplementedError("context_parallel: attn_mask is not supported; use is_causal")
    key, value = (_Gather.apply(part.movedim(-2, 0), group).movedim(0, -2) for part in (key, value))
    visible = positions[:, None] >= _Gather.apply(positions, group) if is_causal else None
    return attend(query, key, value, visible, dropout_p, **options)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        context.group, context.shape = group, part.shape
        whole = part.new_empty((group.size() * len(part), *part.shape[1:]))
        dist.all_gather_into_tensor(whole, part.contiguous(), group)
        return whole

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        part = grad.new_empty(context.shape)
        dist.reduce_scatter_tensor(part, grad.contiguous(), group=context.group)
        return part, None
