"""`torch.ops._C_ascend`, composed of our operators. The schemas follow the client's calls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_npu import _C, _warnings
from torch_npu.npu._host_functions import call_in_order

_Function = TypeVar("_Function", bound=Callable[..., Any])
_npu = torch.ops.npu
_stand_ins: dict[str, Callable[..., Any]] = {}


@functools.cache
def register() -> torch.library.Library:
    """The operators last as long as the result, which is kept."""
    library = torch.library.Library("_C_ascend", "FRAGMENT")
    for schema, function in _stand_ins.items():
        # One operator in a trace, as the client's patterns expect, and its own fake kernel.
        library.impl(library.define(schema), function, "CompositeExplicitAutograd")
    _warnings.warn(
        "vllm-ascend's own Ascend C kernels (torch.ops._C_ascend) are not being tested: anynpu "
        "runs stand-ins for those of dense and MoE models, and lacks the others."
    )
    return library


def _stand_in(signature: str) -> Callable[[_Function], _Function]:
    def add(function: _Function) -> _Function:
        _stand_ins[function.__name__ + signature] = function
        return function

    return add


def _refuse_given(op: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"{op}: anynpu's stand-in does not support {name}")


@_stand_in(
    "(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta=None, float epsilon=1e-06) "
    "-> (Tensor, Tensor, Tensor)"
)
def npu_add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    y, rstd, total = _npu.npu_add_rms_norm(x1, x2, gamma, epsilon)
    return y if beta is None else y.add_(beta), rstd, total


@_stand_in("(Tensor x, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def npu_gemma_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Any:
    return _npu.npu_gemma_rms_norm(x, gamma, epsilon)


@_stand_in(
    "(Tensor x, int k, *, int k_group, int group_count, int group_select_mode, int renorm, "
    "int norm_type, bool out_flag, float routed_scaling_factor, float eps, Tensor? bias_opt=None) "
    "-> (Tensor, Tensor, Tensor)"
)
def moe_gating_top_k(x: Tensor, k: int, *, bias_opt: Tensor | None = None, **settings: Any) -> Any:
    return _npu.npu_moe_gating_top_k(x, k, bias=bias_opt, **settings)


@_stand_in(
    "(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None, "
    "int active_num=-1, int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, "
    "int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, int quant_mode=-1, "
    "int[2] active_expert_range=[], int row_idx_type=0) -> (Tensor, Tensor, Tensor, Tensor)"
)
def npu_moe_init_routing_custom(x: Tensor, expert_idx: Tensor, **settings: Any) -> Any:
    return _npu.npu_moe_init_routing_v2(x, expert_idx, **settings)


def _swiglu_quant(
    values: Tensor, limit: float, alpha: float = 1.0, shift: float = 0.0
) -> tuple[Tensor, Tensor]:
    """int8 rows and their scales. The gate is the left half, and a limit of 0 is none."""
    gate, up = values.chunk(2, -1)
    if limit > 0:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    y = gate * torch.sigmoid(alpha * gate) * (up + shift)
    scale = y.abs().amax(-1, keepdim=True) / 127
    return (y / scale).nan_to_num(0).round().to(torch.int8), scale.squeeze(-1)


def _dequantized(sums: Tensor, weight_scale: Tensor, x_scale: Tensor, ends: Tensor) -> Tensor:
    """`weight_scale` has a row for each expert, whose tokens end at `ends`."""
    rows = torch.arange(sums.shape[0], device=sums.device)
    experts = torch.searchsorted(ends, rows, right=True).clamp(max=ends.shape[0] - 1)
    scales = weight_scale.float().reshape(ends.shape[0], sums.shape[1])
    return sums.float() * scales[experts] * x_scale.reshape(-1, 1)


@_stand_in(
    "(Tensor x, *, Tensor? weight_scale=None, Tensor? activation_scale=None, Tensor? bias=None, "
    "Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? group_index=None, "
    "bool activate_left=False, int quant_mode=0, int swiglu_mode=0, float clamp_limit=0.0, "
    "float glu_alpha=1.0, float glu_bias=0.0) -> (Tensor, Tensor)"
)
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    swiglu_mode: int = 0,
    clamp_limit: float = 0.0,
    glu_alpha: float = 1.0,
    glu_bias: float = 0.0,
    **given: Any,
) -> Any:
    """Unlike Ascend's operator of this name, mode 1 splits a row in halves."""
    if swiglu_mode == 0:
        return _npu.npu_dequant_swiglu_quant(x, **given)
    op = "npu_dequant_swiglu_quant with swiglu_mode=1"
    _refuse_given(op, **{name: given.get(name) for name in ("bias", "quant_scale", "quant_offset")})
    scales = given.get("weight_scale"), given.get("activation_scale")
    if scales[0] is None or scales[1] is None:
        raise ValueError(f"{op}: weight_scale and activation_scale are required")
    if (swiglu_mode, given.get("activate_left"), given.get("quant_mode")) != (1, True, 1):
        raise NotImplementedError(f"{op}: anynpu's stand-in needs activate_left and quant_mode=1")
    if (counts := given.get("group_index")) is not None:
        values = _dequantized(x, scales[0], scales[1], counts.cumsum(0))
    else:
        values = x.float() * scales[0].reshape(-1) * scales[1].reshape(*x.shape[:-1], 1)
    return _swiglu_quant(values, clamp_limit, glu_alpha, glu_bias)


_EXPERT_ARGUMENTS = (
    "Tensor x_scale, Tensor group_list, *, Tensor? bias=None, Tensor? offset=None, "
    "float swiglu_limit=0.0) -> (Tensor, Tensor, Tensor)"
)


@_stand_in(f"(Tensor x, Tensor[] weight, Tensor[] weight_scale, {_EXPERT_ARGUMENTS}")
def grouped_matmul_swiglu_quant_weight_nz_tensor_list(
    x: Tensor,
    weight: Sequence[Tensor],
    weight_scale: Sequence[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    swiglu_limit: float = 0.0,
    **for_int4: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    op = "grouped_matmul_swiglu_quant_weight_nz"
    _refuse_given(op, **for_int4)
    if weight[0].dtype != torch.int8:
        raise NotImplementedError(f"{op}: anynpu's stand-in needs int8, got {weight[0].dtype}")
    (sums,) = _npu.npu_grouped_matmul(
        [x], weight, group_list=group_list, split_item=2, group_type=0, output_dtype=torch.int32
    )
    values = _dequantized(sums, torch.stack(list(weight_scale)), x_scale, group_list)
    y, scale = _swiglu_quant(values, swiglu_limit)
    return y, scale, torch.zeros_like(scale)


@_stand_in(f"(Tensor x, Tensor weight, Tensor weight_scale, {_EXPERT_ARGUMENTS}")
def grouped_matmul_swiglu_quant_weight_nz(
    x: Tensor, weight: Tensor, weight_scale: Tensor, *others: Tensor, **settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return grouped_matmul_swiglu_quant_weight_nz_tensor_list(
        x, [weight], [weight_scale], *others, **settings
    )


@_stand_in(
    "(Tensor input, int org_vocab_start_index, int org_vocab_end_index, "
    "int num_org_vocab_padding, int added_vocab_start_index, int added_vocab_end_index) "
    "-> (Tensor, Tensor)"
)
def get_masked_input_and_mask(
    ids: Tensor, start: int, end: int, padding: int, added_start: int, added_end: int
) -> tuple[Tensor, Tensor]:
    """Each token's row in this rank's part of an embedding, and whether it has none."""
    is_own, is_added = (ids >= start) & (ids < end), (ids >= added_start) & (ids < added_end)
    rows = torch.where(is_own, ids - start, ids - added_start + (end - start + padding))
    is_missing = ~(is_own | is_added)
    return rows.masked_fill(is_missing, 0), is_missing


def _adapted(x: Tensor, weights: Tensor, adapters: Tensor) -> Tensor:
    """Each row of `x` through the matrix of its LoRA adapter. -1 stands for none."""
    total = x.new_zeros((x.shape[0], weights.shape[-2]), dtype=torch.float32)
    for index, weight in enumerate(weights.reshape(-1, *weights.shape[-2:])):
        total = torch.where(adapters[:, None] == index, x.float() @ weight.float().T, total)
    return total


def _for_each_row(adapters: Tensor, lengths: Tensor, x: Tensor) -> Tensor:
    rows = torch.arange(x.shape[0], device=x.device)
    sequences = torch.searchsorted(lengths.cumsum(0), rows, right=True)
    return torch.cat([adapters, adapters.new_full((1,), -1)])[sequences]


@_stand_in("(Tensor x, Tensor weight, Tensor indices, Tensor(a!) y, float scale) -> ()")
def bgmv_shrink(x: Tensor, weight: Tensor, indices: Tensor, y: Tensor, scale: float) -> None:
    y.add_(_adapted(x, weight, indices), alpha=scale)


@_stand_in(
    "(Tensor x, Tensor weight, Tensor indices, Tensor(a!) y, int slice_offset, int slice_size) "
    "-> Tensor"
)
def bgmv_expand(x: Tensor, weight: Tensor, indices: Tensor, y: Tensor, *columns: int) -> Tensor:
    y.narrow(1, *columns).add_(_adapted(x, weight, indices))
    return y.clone()


_SEQUENCES = "Tensor x, Tensor weight, Tensor lora_indices, Tensor seq_len, Tensor(a!) y"


@_stand_in(f"({_SEQUENCES}, float scale) -> ()")
def sgmv_shrink(x: Tensor, weight: Tensor, indices: Tensor, lengths: Tensor, *others: Any) -> None:
    bgmv_shrink(x, weight, _for_each_row(indices, lengths, x), *others)


@_stand_in(f"({_SEQUENCES}, int slice_offset, int slice_size) -> Tensor")
def sgmv_expand(
    x: Tensor, weight: Tensor, indices: Tensor, lengths: Tensor, *others: Any
) -> Tensor:
    return bgmv_expand(x, weight, _for_each_row(indices, lengths, x), *others)


@_stand_in("(str msg) -> ()")
def device_print(msg: str) -> None:
    if torch._guards.active_fake_mode() is None:
        call_in_order(lambda: print(msg, flush=True))


@_stand_in("(Tensor tensor) -> ()")
def device_print_tensor(tensor: Tensor) -> None:
    if not tensor.is_meta:
        call_in_order(lambda: print(tensor.cpu(), flush=True))


@_stand_in("(int device_id) -> int")
def get_physical_device_id(device_id: int) -> int:
    return _C._installed_id(device_id)
