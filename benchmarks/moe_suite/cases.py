"""The shapes, their inputs, and the least that each operator must move."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

OPERATORS = ("permute", "permute_grad", "unpermute", "unpermute_grad")


@dataclass(frozen=True)
class Case:
    name: str
    tokens: int
    width: int
    topk: int
    experts: int
    local_experts: int | None = None  # If set, the WithEp operators run, on these experts' rows.
    dtype: torch.dtype = torch.bfloat16
    skewed: bool = False  # Half the tokens choose the first expert.

    @property
    def small(self) -> bool:
        return self.tokens <= 64


GPU_CASES = (
    Case("mixtral", 8192, 4096, 2, 8),
    Case("qwen3", 8192, 2048, 8, 128),
    Case("deepseek", 4096, 7168, 8, 256),
    Case("ep8", 16384, 7168, 8, 256, local_experts=32),
    Case("skewed", 8192, 2048, 8, 128, skewed=True),
    Case("odd", 8192, 2047, 8, 128),
    Case("decode", 64, 7168, 8, 256),
    Case("decode-ep8", 64, 7168, 8, 256, local_experts=32),
)
HOST_CASES = (
    Case("float32", 2048, 2048, 8, 64, dtype=torch.float32),
    Case("float16", 2048, 2048, 8, 64, dtype=torch.float16),
    Case("bfloat16", 2048, 2048, 8, 64),
    Case("ep8", 8192, 2048, 8, 64, local_experts=8),
    Case("skewed", 2048, 2048, 8, 64, skewed=True),
    Case("odd", 2048, 2047, 8, 64),
)


class Routing(NamedTuple):
    experts: Tensor
    dst: Tensor  # The row of each slot.
    rows: int  # How many of them, from the first on, are held here.
    live_tokens: int


@functools.cache
def route(case: Case) -> Routing:
    scores = torch.rand(case.tokens, case.experts, generator=torch.Generator().manual_seed(0))
    if case.skewed:
        scores[::2, 0] = 2
    experts = scores.topk(case.topk).indices.int()
    dst = experts.flatten().argsort(stable=True).argsort().int()
    live = experts < (case.local_experts or case.experts)
    return Routing(experts, dst, int(live.sum()), int(live.any(1).sum()))


class Inputs(NamedTuple):
    """Tokens and rows stand for their gradients too."""

    tokens: Tensor
    rows: Tensor
    probs: Tensor
    experts: Tensor
    dst: Tensor


def make_inputs(case: Case, device: str) -> Inputs:
    routing = route(case)
    tokens, rows, probs = (
        torch.empty(shape, dtype=case.dtype, device=device).uniform_(-1, 1)
        for shape in ((case.tokens, case.width), (routing.rows, case.width), routing.experts.shape)
    )
    return Inputs(tokens, rows, probs, routing.experts.to(device), routing.dst.to(device))


class Cell(NamedTuple):
    op: str
    case: Case

    @property
    def least_bytes(self) -> int:
        """Each row that is needed, read or written once."""
        routing = route(self.case)
        rows = {
            "permute": routing.live_tokens + routing.rows,
            "unpermute_grad": routing.live_tokens + 2 * routing.rows,
        }.get(self.op, self.case.tokens + routing.rows)
        return rows * self.case.width * self.case.dtype.itemsize
