"""Lazily negated, conjugated and zero tensors in collectives.

Their schemas declare no writes, so PyTorch would hand each a copy, and drop what it wrote there.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_npu.utils._error_code import ErrCode, dist_error

_library = torch.library.Library("c10d", "IMPL")


def _is_lazy(tensor: Tensor) -> bool:
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def _resolved(tensor: Tensor) -> Tensor:
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_conj().resolve_neg()


def _collective(name: str, *args: Any, **kwargs: Any) -> Any:
    if any(tensor.device.type == "npu" and _is_lazy(tensor) for tensor in tree_leaves(args[0])):
        raise RuntimeError(
            f"c10d::{name}: cannot write to a lazily negated, conjugated or zero tensor. Pass a "
            "clone" + dist_error(ErrCode.NOT_SUPPORT)
        )
    args, kwargs = tree_map_only(Tensor, _resolved, (args, kwargs))
    return getattr(torch.ops.c10d, name).default(*args, **kwargs)


def _install() -> None:
    # All but send and barrier write to their first argument, and are named for that.
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
        space, _, name = qualified.partition("::")
        if space == "c10d" and name.endswith("_"):
            for key in ("Negative", "Conjugate", "ZeroTensor"):
                _library.impl(name, functools.partial(_collective, name), key)
