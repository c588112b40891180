"""One step of decoding with a dense model, from tokens to the next ones."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, rms_norm, scaled_dot_product_attention, silu

from serving_suite.attention import BLOCK, SIZE
from serving_suite.products import Linear
from serving_suite.work import Work, normal

EPSILON = 1e-6


@dataclass(frozen=True)
class Model:
    """By default, Qwen3-8B's shape."""

    layers: int = 36
    hidden: int = 4096
    width: int = 12288
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 151936


@dataclass(frozen=True)
class Decode:
    """Each sequence has `keys` tokens, with the new one. The vocabulary's layer stays bfloat16."""

    model: Model
    batch: int
    keys: int
    kind: str = "bfloat16"

    def __call__(self, device: str) -> Work:
        return Work((PagedStep if device == "npu" else PlainStep)(self, device))


class Step:
    def __init__(self, case: Decode, device: str, cache_shape: tuple[int, ...]) -> None:
        self.case, self.model = case, case.model
        hidden, width = case.model.hidden, case.model.width
        self.parts = [case.model.heads * SIZE, *[case.model.kv_heads * SIZE] * 2]
        sizes = (
            (hidden, sum(self.parts)),
            (self.parts[0], hidden),
            (hidden, 2 * width),
            (width, hidden),
        )
        # Each weight lies as vllm-ascend keeps it.
        transposed = case.kind != "w4a16"
        self.layers = [
            [Linear(case.kind, device, *size, transposed) for size in sizes]
            for _ in range(case.model.layers)
        ]
        self.caches = [normal(device, 2, *cache_shape).unbind() for _ in self.layers]
        self.head = Linear("bfloat16", device, hidden, case.model.vocabulary, transposed=True)
        self.gain, self.head_gain = (normal(device, size) * 0.1 + 1 for size in (hidden, SIZE))
        self.tokens = torch.arange(case.batch, device=device)
        self.positions = torch.full_like(self.tokens, case.keys - 1)
        self.angles = normal(device, case.keys, SIZE, deviation=0.7)

    def embedded(self) -> Tensor:
        return embedding(self.tokens, self.head.weight.T)

    def heads_of(self, qkv: Tensor) -> list[Tensor]:
        return [part.unflatten(1, (-1, SIZE)) for part in qkv.split(self.parts, 1)]


class PlainStep(Step):
    """In eager PyTorch, with a cache that is not paged."""

    def __init__(self, case: Decode, device: str) -> None:
        super().__init__(case, device, (case.batch, case.model.kv_heads, case.keys, SIZE))

    def __call__(self) -> Any:
        cos, sin = self.angles[self.positions].unsqueeze(1).chunk(2, -1)
        cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

        def rotated(heads: Tensor) -> Tensor:
            heads = rms_norm(heads, [SIZE], self.head_gain, EPSILON)
            return torch.addcmul(heads * cos, heads.roll(SIZE // 2, -1), sin)

        def normalized(x: Tensor) -> Tensor:
            return rms_norm(x, [self.model.hidden], self.gain, EPSILON)

        x = self.embedded()
        for (qkv, out, gate_up, down), (keys, values) in zip(self.layers, self.caches, strict=True):
            query, key, value = self.heads_of(qkv(normalized(x)))
            keys[:, :, -1], values[:, :, -1] = rotated(key), value
            query = rotated(query).unsqueeze(2)
            mixed = scaled_dot_product_attention(query, keys, values, enable_gqa=True)
            x = x + out(mixed.flatten(1))
            gate, up = gate_up(normalized(x)).chunk(2, 1)
            x = x + down(silu(gate) * up)
        return self.head(normalized(x)).argmax(1)


class PagedStep(Step):
    """With the operators that vllm-ascend calls."""

    def __init__(self, case: Decode, device: str) -> None:
        blocks = -(-case.keys // BLOCK)
        super().__init__(case, device, (case.batch * blocks, BLOCK, case.model.kv_heads, SIZE))
        table = torch.randperm(case.batch * blocks, dtype=torch.int32).view(case.batch, blocks)
        self.table = table.to(device)
        self.slots = (table[:, -1] * BLOCK + (case.keys - 1) % BLOCK).to(device)
        self.lengths = torch.full((case.batch,), case.keys, dtype=torch.int32)

    def attend(self, qkv: Tensor, caches: tuple[Tensor, ...]) -> Tensor:
        npu, atb = torch.ops.npu, torch.ops.atb
        query, key, value = self.heads_of(qkv)
        query, key = (npu.npu_rms_norm(x, self.head_gain, EPSILON)[0] for x in (query, key))
        flat = query.flatten(1), key.flatten(1)
        atb._npu_rotary_embedding(self.positions, *flat, SIZE, self.angles, True)
        atb._npu_reshape_and_cache(key, value, *caches, self.slots)
        mixed: Tensor = torch.empty_like(query)
        heads = self.model.kv_heads, self.model.heads
        atb._npu_paged_attention(
            query, *caches, *heads, SIZE**-0.5, self.table, self.lengths, mixed
        )
        return mixed.flatten(1)

    def __call__(self) -> Any:
        npu = torch.ops.npu

        def through(layer: Linear, x: Tensor) -> Any:
            return layer(*npu.npu_dynamic_quant(x)) if layer.kind == "w8a8" else layer(x)

        residual = self.embedded()
        x = npu.npu_rms_norm(residual, self.gain, EPSILON)[0]
        for (qkv, out, gate_up, down), caches in zip(self.layers, self.caches, strict=True):
            x = through(out, self.attend(through(qkv, x), caches))
            x, _, residual = npu.npu_add_rms_norm(x, residual, self.gain, EPSILON)
            x = through(down, npu.npu_swiglu(through(gate_up, x)))
            x, _, residual = npu.npu_add_rms_norm(x, residual, self.gain, EPSILON)
        return self.head(x).argmax(1)
