"""Makes the calls that the operators' records give as examples, for the reference and the tests.

An example is Python arguments for `n` tokens. It may use `torch` and the functions here.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_npu._records import Record, records


def half(*shape: int) -> Tensor:
    return torch.randn(shape).half()


def full(*shape: int) -> Tensor:
    """Positive float32."""
    return torch.rand(shape) + 0.5


def int8(*shape: int) -> Tensor:
    return torch.randint(-8, 8, shape, dtype=torch.int8)


def fp8(*shape: int) -> Tensor:
    return torch.randn(shape).to(torch.float8_e4m3fn)


def powers(*shape: int) -> Tensor:
    """MX scales."""
    return torch.randint(125, 129, shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)


def ints(bound: int, *shape: int) -> Tensor:
    return torch.randint(max(bound, 1), shape, dtype=torch.int32)


def order(count: int) -> Tensor:
    return torch.randperm(count, dtype=torch.int32)


def chosen(tokens: int, topk: int, experts: int) -> Tensor:
    """A routing map."""
    return torch.rand(tokens, experts).argsort(1) < topk


def cpu(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def data(integers: Tensor) -> Tensor:
    """Any other int32 or int64 tensor holds indices, which must be refused when out of range."""
    vars(integers)["is_data"] = True
    return integers


_MAKERS = half, full, int8, fp8, powers, ints, order, chosen, cpu, data, torch.arange, torch.tensor
_NAMES = {maker.__name__: maker for maker in _MAKERS} | {"torch": torch, "hcom": "group"}


class Example(NamedTuple):
    record: Record
    text: str

    def on_cpu(self, tokens: int = 6) -> dict[str, Any]:
        """The arguments by name, the same each time."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            source = f"(lambda *args, **kwargs: (args, kwargs))({self.text})"
            args, kwargs = eval(source, _NAMES | {"n": tokens})
        names = [argument.name for argument in self.record.op._schema.arguments]
        return {**dict(zip(names, args, strict=False)), **kwargs}

    def on(self, device: str, tokens: int = 6) -> dict[str, Any]:
        return {
            name: value
            if name in self.record.on_cpu
            else tree_map_only(Tensor, lambda tensor: tensor.to(device), value)
            for name, value in self.on_cpu(tokens).items()
        }


def examples(record: Record | None = None) -> list[Example]:
    chosen = [record] if record else sorted(records(), key=lambda one: (one.name, one.overload))
    return [Example(one, text) for one in chosen for text in one.examples]
