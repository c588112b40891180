"""Attention with fairseq's parameters, for tokens `[batch * length, width]`."""

import torch
from torch import Tensor, nn


class _MHAConfig:
    use_fussion_mha = False

    @classmethod
    def set_fussion(cls) -> None:
        """From now on, layers give no weights, as Ascend's fused operator does not."""
        cls.use_fussion_mha = True


def _as_added(mask: Tensor, scores: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask
    return scores.new_zeros(mask.shape).masked_fill_(mask.bool(), -torch.inf)


class MultiheadAttention(nn.Module):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        kdim: int | None = None,
        vdim: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        self_attention: bool = False,
        encoder_decoder_attention: bool = False,
        q_noise: float = 0.0,
        qn_block_size: int = 8,
    ) -> None:
        super().__init__()
        widths = embed_dim, kdim or embed_dim, vdim or embed_dim
        if embed_dim % num_heads:
            raise ValueError(f"num_heads must divide embed_dim, got {num_heads} and {embed_dim}")
        if self_attention and len(set(widths)) > 1:
            raise ValueError(f"self_attention needs equal embed_dim, kdim and vdim, got {widths}")
        if q_noise and any(width % qn_block_size for width in widths):
            raise ValueError(f"qn_block_size must divide the widths {widths}, got {qn_block_size}")
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, dropout
        self.self_attention, self.encoder_decoder_attention = (
            self_attention,
            encoder_decoder_attention,
        )
        self.add_zero_attn, self.q_noise, self.qn_block_size = add_zero_attn, q_noise, qn_block_size
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(width, embed_dim, bias) for width in (*widths, embed_dim)
        )
        self.bias_k, self.bias_v = (
            nn.Parameter(torch.empty(1, 1, embed_dim)) if add_bias_kv else None for _ in "kv"
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As if the three projections were one matrix, where they have one width."""
        inner = self.q_proj, self.k_proj, self.v_proj
        gain = 0.5**0.5 if len({layer.in_features for layer in inner}) == 1 else 1
        for layer in inner:
            nn.init.xavier_uniform_(layer.weight, gain)
        nn.init.xavier_uniform_(self.out_proj.weight)
        if self.out_proj.bias is not None:
            nn.init.zeros_(self.out_proj.bias)
        for token in (self.bias_k, self.bias_v):
            if token is not None:
                nn.init.xavier_normal_(token)

    def _project(self, layer: nn.Linear, x: Tensor) -> Tensor:
        weight: Tensor = layer.weight.to(x.dtype)
        if self.training and self.q_noise:  # Fan et al., arXiv 2004.07320.
            blocks = weight.unflatten(1, (-1, self.qn_block_size))
            kept = nn.functional.dropout(torch.ones_like(blocks[..., :1]), self.q_noise)
            weight = (blocks * kept).flatten(1)
        return nn.functional.linear(
            x, weight, None if layer.bias is None else layer.bias.to(x.dtype)
        )

    def _heads(self, rows: Tensor, bsz: int, length: int, extra: list[Tensor]) -> Tensor:
        rows = rows.reshape(bsz, length, self.embed_dim)
        if extra:
            rows = torch.cat([rows, *(one.to(rows.dtype).expand(bsz, 1, -1) for one in extra)], 1)
        return torch.unflatten(rows, 2, (self.num_heads, -1)).transpose(1, 2)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        bsz: int,
        tgt_len: int,
        s_len: int,
        key_padding_mask: Tensor | None = None,
        incremental_state: object = None,
        need_weights: bool = True,
        static_kv: bool = False,
        attn_mask: Tensor | None = None,
        before_softmax: bool = False,
        need_head_weights: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result, and the mean of the heads' weights. `need_head_weights` gives each head's.

        A mask of floats is added to the scores, and another hides where it is true.
        `key_padding_mask` is `[bsz, s_len]`, or has a value for each score.
        """
        if incremental_state is not None or static_kv:
            raise NotImplementedError("incremental_state and static_kv are not supported")
        key = query if key is None and self.self_attention else key
        value = (
            key
            if value is None and (self.self_attention or self.encoder_decoder_attention)
            else value
        )
        if key is None or value is None:
            raise ValueError("key and value are needed, unless the layer is for self_attention")

        zeros = [query.new_zeros(1, 1, self.embed_dim)] if self.add_zero_attn else []
        keys, values = (
            self._heads(
                self._project(layer, x), bsz, s_len, zeros if token is None else [token, *zeros]
            )
            for layer, x, token in (
                (self.k_proj, key, self.bias_k),
                (self.v_proj, value, self.bias_v),
            )
        )
        queries = self._heads(self._project(self.q_proj, query), bsz, tgt_len, [])
        scores = (queries * queries.size(3) ** -0.5) @ keys.mT
        if key_padding_mask is not None and key_padding_mask.shape == (bsz, s_len):
            key_padding_mask = key_padding_mask[:, None, None]
        elif key_padding_mask is not None and key_padding_mask.dim() != 4:
            key_padding_mask = key_padding_mask.reshape(bsz, self.num_heads, tgt_len, s_len)
        for mask in (attn_mask, key_padding_mask):
            if mask is not None:
                added = nn.functional.pad(_as_added(mask, scores), (0, keys.size(2) - s_len))
                scores = scores.float() + added
        if before_softmax:
            return scores.to(query.dtype).flatten(0, 1), values.flatten(0, 1)

        weights = scores.float().softmax(3)
        mixed = (
            nn.functional.dropout(weights.to(values.dtype), self.dropout, self.training) @ values
        )
        result = self._project(self.out_proj, mixed.transpose(1, 2).reshape(query.shape))
        if _MHAConfig.use_fussion_mha or not (need_weights or need_head_weights):
            return result, None
        return result, weights.transpose(0, 1) if need_head_weights else weights.mean(1)
