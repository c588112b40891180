"""BERT's self-attention."""

import torch
from torch import Tensor

from torch_npu.contrib._shared import warn_deprecated

_HEAD_SIZE = 64


def npu_fused_attention(
    hidden_states: Tensor,
    attention_mask: Tensor,
    query_kernel: Tensor,
    key_kernel: Tensor,
    value_kernel: Tensor,
    query_bias: Tensor,
    key_bias: Tensor,
    value_bias: Tensor,
    scale: float = 1,
    keep_prob: float = 0,
) -> Tensor:
    """States are `[batch * length, width]`, kernels `[in, out]`, and the mask, which is added to
    the scores, `[batch, 1, length, length]`. The default `keep_prob` drops everything."""
    if hidden_states.dim() != 2 or attention_mask.dim() != 4 or query_kernel.size(1) % _HEAD_SIZE:
        raise RuntimeError(
            f"hidden_states must be [batch * length, width], with heads of {_HEAD_SIZE}, and "
            f"attention_mask 4-D, got {list(hidden_states.shape)} and {list(attention_mask.shape)}"
        )

    def heads(kernel: Tensor, bias: Tensor) -> Tensor:
        rows = torch.addmm(bias, hidden_states, kernel).unflatten(1, (-1, _HEAD_SIZE))
        return torch.unflatten(rows, 0, (-1, attention_mask.size(3))).transpose(1, 2)

    scores = heads(query_kernel, query_bias) @ heads(key_kernel, key_bias).mT
    weights = torch.add(attention_mask, scores, alpha=scale).softmax(3).to(scores.dtype)
    mixed = torch.nn.functional.dropout(weights, 1 - keep_prob) @ heads(value_kernel, value_bias)
    return mixed.transpose(1, 2).flatten(2).flatten(0, 1)


def npu_fused_attention_with_layernorm(
    hidden_states: Tensor,
    attention_mask: Tensor,
    query_kernel: Tensor,
    key_kernel: Tensor,
    value_kernel: Tensor,
    query_bias: Tensor,
    key_bias: Tensor,
    value_bias: Tensor,
    gamma: Tensor,
    beta: Tensor,
    scale: float = 1,
    keep_prob: float = 0,
) -> tuple[Tensor, Tensor]:
    """`npu_fused_attention` of the normalised states, and those states."""
    warn_deprecated("npu_fused_attention_with_layernorm", "npu_fusion_attention and LayerNorm")
    norm = torch.nn.functional.layer_norm(hidden_states, gamma.shape, gamma, beta)
    layers = query_kernel, key_kernel, value_kernel, query_bias, key_bias, value_bias
    return npu_fused_attention(norm, attention_mask, *layers, scale, keep_prob), norm
