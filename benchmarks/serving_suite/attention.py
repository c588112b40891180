"""Attention to a paged cache, and attention with dropout or a bias. All in bfloat16."""

from dataclasses import dataclass
from typing import Any

import torch
from moe_suite import timing
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from serving_suite.work import Work, any_bytes, normal

BLOCK, SIZE, LATENT, ROPE = 128, 128, 512, 64
INT8_SCALE = 2**-6


def triangle(device: str) -> Tensor:
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


@dataclass(frozen=True)
class Paged:
    """Our lengths go evenly from 0.4 to 1.6 times `keys`. Native PyTorch's are all `keys`."""

    form: str  # atb, score, int8 or latent.
    sequences: int
    keys: int
    heads: int = 32
    kv_heads: int = 8
    rows: int = 1  # With more than one it is causal.

    def lengths(self) -> list[int]:
        if self.sequences == 1 or self.rows > 1:
            return [self.keys] * self.sequences
        shares = torch.randperm(self.sequences, generator=torch.Generator().manual_seed(0))
        return [round(self.keys * (0.4 + 1.2 * i / (self.sequences - 1))) for i in shares.tolist()]

    def native(self, device: str, folded: bool = False) -> Work:
        """If `folded`, the heads that share a key head are rows. Some kernels are faster so."""
        size = LATENT + ROPE if self.form == "latent" else SIZE
        key = normal(device, self.sequences, self.kv_heads, self.keys, size)
        value = key[..., :LATENT] if self.form == "latent" else key.clone()
        query = normal(device, self.sequences, self.heads, self.rows, size)
        if folded:
            query = query.view(self.sequences, self.kv_heads, -1, size)
        options: dict[str, Any] = {"is_causal": self.rows > 1, "enable_gqa": not folded}
        return Work(lambda: scaled_dot_product_attention(query, key, value, **options), turn=4)

    def ours(self, device: str) -> Work:
        lengths, latent = self.lengths(), self.form == "latent"
        counts = [-(-length // BLOCK) for length in lengths]
        places = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
        table = torch.nn.utils.rnn.pad_sequence(list(places), batch_first=True).to(device)
        size = LATENT if latent else SIZE
        make = any_bytes if self.form == "int8" else normal
        key = make(device, sum(counts), BLOCK, self.kv_heads, size)
        value = key if latent else make(device, *key.shape)
        query = normal(device, self.sequences, self.rows, self.heads, size)
        options: dict[str, Any] = {
            "actual_seq_lengths_kv": lengths,
            "block_table": table,
            "block_size": BLOCK,
            "input_layout": "BSND",
            "num_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "scale": size**-0.5,
        }
        if self.rows > 1:
            options |= {"atten_mask": triangle(device), "sparse_mode": 3}
        if self.form == "int8":
            options["antiquant_scale"] = query.new_full((2, self.kv_heads * size), INT8_SCALE)
        if latent:
            options["query_rope"] = normal(device, *query.shape[:3], ROPE)
            options["key_rope"] = normal(device, sum(counts), BLOCK, ROPE)
        caches = key.flatten(2), value.flatten(2)
        tokens, out = query[:, 0], torch.empty_like(query[:, 0])
        on_cpu = torch.tensor(lengths, dtype=torch.int32)

        def call() -> Any:
            if self.form != "atb":
                return torch.ops.npu.npu_fused_infer_attention_score(query, *caches, **options)[0]
            torch.ops.atb._npu_paged_attention(
                tokens, key, value, self.kv_heads, self.heads, size**-0.5, table, on_cpu, out
            )
            return out

        def first_head(cache: Tensor) -> Tensor:
            rows = cache.index_select(0, table[-1, : counts[-1]]).flatten(0, 1)[: lengths[-1]]
            values = (rows if cache.dim() == 3 else rows[:, 0]).float()
            return values * INT8_SCALE if cache.dtype == torch.int8 else values

        def check() -> None:
            """The last row of the last sequence, in the first head."""
            scores = first_head(key) @ query[-1, -1, 0].float()
            if latent:
                scores += first_head(options["key_rope"]) @ options["query_rope"][-1, -1, 0].float()
            exact = (scores * size**-0.5).softmax(0) @ first_head(value)
            timing.check("attention", (call().view_as(query)[-1, -1, 0],), (exact,))

        return Work(call, turn=4, check=check)


@dataclass(frozen=True)
class Training:
    """Both passes of causal attention. Native PyTorch has the triangle in its bias."""

    shape: tuple[int, int, int]  # Items, heads and tokens.
    dropout: float = 0.0
    has_bias: bool = False

    def _bias(self, device: str) -> Tensor | None:
        _, heads, tokens = self.shape
        return normal(device, 1, heads, tokens, tokens) if self.has_bias else None

    def _both_passes(self, device: str, attend: Any) -> Work:
        *inputs, grad = (normal(device, *self.shape, SIZE).requires_grad_(i < 3) for i in range(4))
        turn = 1 if device == "cpu" or self.shape[2] < 4096 else 4
        return Work(lambda: torch.autograd.grad(attend(*inputs), inputs, grad), turn, trains=True)

    def native(self, device: str) -> Work:
        bias = self._bias(device)
        if bias is not None:
            bias += torch.full_like(bias[0, 0], -torch.inf).triu(1)
        options: dict[str, Any] = {"dropout_p": self.dropout, "is_causal": bias is None}
        return self._both_passes(
            device, lambda q, k, v: scaled_dot_product_attention(q, k, v, bias, **options)
        )

    def ours(self, device: str) -> Work:
        options = {"head_num": self.shape[1], "input_layout": "BNSD", "scale": SIZE**-0.5}
        options |= {"atten_mask": triangle(device), "sparse_mode": 3}
        options |= {"pse": self._bias(device), "keep_prob": 1 - self.dropout}
        return self._both_passes(
            device, lambda *xs: torch.ops.npu.npu_fusion_attention(*xs, **options)[0]
        )
