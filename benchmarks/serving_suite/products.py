"""Products with one weight, in 16 bits or quantised."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from moe_suite import timing
from torch import Tensor

from serving_suite.work import Work, any_bytes, normal

GROUP = 128
BITS = {"bfloat16": 16, "float16": 16, "w8a8": 8, "w8a16": 8, "w4a16": 4}


class Linear:
    """A random layer whose outputs are about as large as its inputs. w4a16 has groups."""

    def __init__(self, kind: str, device: str, inputs: int, outputs: int, transposed: bool) -> None:
        self.kind, self.transposed = kind, transposed
        lines, length = (outputs, inputs) if transposed else (inputs, outputs)
        if BITS[kind] == 16:
            stored = normal(device, lines, length, deviation=inputs**-0.5).to(getattr(torch, kind))
        else:
            stored = any_bytes(device, lines, length * BITS[kind] // 8)
            shape = (inputs // GROUP, outputs) if kind == "w4a16" else (outputs,)
            self.scale = normal(device, *shape, deviation=inputs**-0.5 / 2 ** (BITS[kind] - 2))
        if kind == "w4a16":
            stored = stored.view(torch.int32)
        self.weight = stored.T if transposed else stored

    def __call__(self, x: Tensor, token_scale: Tensor | None = None) -> Any:
        if BITS[self.kind] == 16:
            return x @ self.weight
        if self.kind == "w8a8":
            return torch.ops.npu.npu_quant_matmul(
                x, self.weight, self.scale, pertoken_scale=token_scale, output_dtype=torch.bfloat16
            )
        return torch.ops.npu.npu_weight_quant_batchmatmul(
            x, self.weight, self.scale, antiquant_group_size=GROUP if self.kind == "w4a16" else 0
        )

    def first_columns(self, count: int) -> Tensor:
        """Of a quantised weight, in float32 on the CPU."""
        packed = self.kind == "w4a16"
        lines = self.weight[:, : count // 8 if packed and not self.transposed else count].cpu()
        if packed:
            words = (lines.T if self.transposed else lines).unsqueeze(2)
            lines = (words << torch.arange(28, -1, -4, dtype=torch.int32) >> 28).flatten(1)
            lines = lines.T if self.transposed else lines
        scale = self.scale[..., :count].cpu().float()
        return lines * (scale.repeat_interleave(GROUP, 0) if packed else scale)


@dataclass(frozen=True)
class Product:
    kind: str
    rows: int
    inputs: int
    outputs: int
    transposed: bool
    cache_bytes: int  # With few rows, calls take turns among weights that are this large in all.

    def __call__(self, device: str) -> Work:
        size = self.inputs * self.outputs * BITS[self.kind] // 8
        count = -(-self.cache_bytes // size) if self.rows <= 256 else 1
        layers = [
            Linear(self.kind, device, self.inputs, self.outputs, self.transposed)
            for _ in range(count)
        ]
        x, token_scale = normal(device, self.rows, self.inputs), None
        if self.kind == "w8a8":
            x, token_scale = any_bytes(device, *x.shape), torch.ones(self.rows, device=device)
        elif self.kind == "float16":
            x = x.half()
        turns = itertools.cycle(layers)

        def check() -> None:
            exact = x[-1].cpu().float() @ layers[0].first_columns(64)
            timing.check(self.kind, (layers[0](x, token_scale)[-1, :64].cpu(),), (exact,))

        checked: Callable[[], None] | None = check if BITS[self.kind] < 16 else None
        # A graph's own start takes some microseconds, which many calls share.
        repeats = 1 if self.cache_bytes < 2**28 else 4
        return Work(lambda: next(turns)(x, token_scale), count * repeats, check=checked)
