"""The tests of this folder cover every operator, from its record's schema and examples."""

import pytest
import torch
from tools.operator_examples import examples
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_npu._records import records

REFUSED = RuntimeError, ValueError, TypeError, IndexError
NUMBERS = [0, -1, -7, 3, 2**31 - 1, 2**31, 2**63 - 1, -(2**63)]


def spoilt_tensors(tensor):
    if is_narrow(tensor):
        for one in spoilt_tensors(tensor.view(torch.uint8)):
            yield one.view(tensor.dtype) if one is not None and one.dtype == torch.uint8 else one
        return
    bits = tensor.detach().view(torch.uint8) if is_narrow(tensor) else tensor  # For A2's kernels.
    yield from (bits.new_zeros(shape).view(tensor.dtype) for shape in ((), 0))
    yield from (tensor[None], tensor.flatten(), None)
    yield from (tensor.to(dtype) for dtype in (torch.int64, torch.int8, torch.float32, torch.half))
    yield tensor.cpu() if tensor.is_npu else tensor.npu()
    yield tensor.new_ones(()).expand(tensor.shape)
    for axis, size in enumerate(tensor.shape):
        yield from (tensor.narrow(axis, 0, n).clone() for n in {0, 1, size - 1} if 0 <= n < size)
        twice = torch.cat([bits, bits], axis)
        yield twice.view(tensor.dtype) if is_narrow(tensor) else twice
    if tensor.dtype in (torch.int32, torch.int64):
        limits = torch.iinfo(tensor.dtype)
        yield from (torch.full_like(tensor, n) for n in (limits.min, -1, 1000, limits.max))


def spoilt(value, kind):
    """`kind` is the argument's type in the schema."""
    if torch.is_tensor(value):
        yield from spoilt_tensors(value)
    elif isinstance(value, list | tuple) and value:
        yield from ([], [*value, *value])
        for first in spoilt(value[0], "int"):
            yield from ([first, *value[1:]], [*value[:-1], first])
    elif kind in ("int", "Optional[int]"):
        yield from NUMBERS
    elif "List[int]" in kind:
        yield from ([n] * count for n in NUMBERS for count in (1, 2))
    elif kind == "Optional[Tensor]":
        for dtype in (torch.float16, torch.float32, torch.int32):
            yield from (torch.ones(shape, dtype=dtype).npu() for shape in [(), (0,), (1,), (4, 2)])
    elif "float" in kind:
        yield from (0.0, -1.0, torch.inf, torch.nan)
    elif "bool" in kind:
        yield not value
    elif "str" in kind:
        yield from ("", "?")
    elif "Device" in kind:
        yield torch.device("npu", 99)


def name_of(record):
    return ".".join(filter(None, [record.name.partition("::")[2], record.overload]))


def runs_alone(record):
    """The others need a process group: tests/distributed has them."""
    return all(one.name not in ("hcom", "group_ep") for one in record.op._schema.arguments)


def each_example(wanted=lambda example: True):
    cases = [one for one in examples() if runs_alone(one.record) and wanted(one)]
    ids = [f"{name_of(one.record)}-{one.record.examples.index(one.text)}" for one in cases]
    return pytest.mark.parametrize("example", cases, ids=ids)


def each_record():
    cases = [one for one in records() if any(map(computes, examples(one))) and runs_alone(one)]
    return pytest.mark.parametrize("record", cases, ids=name_of)


def computes(example):
    return example.record.form != "label" and example.record.family != "core"


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]


def each_tensor(change, value):
    return tree_map_only(torch.Tensor, change, value)


def outcome(record, arguments):
    """The results, then the arguments that are written, on the CPU."""
    torch.manual_seed(0)
    results = record.op(**arguments)
    torch.npu.synchronize()
    written = [arguments.get(name) for name in record.writes]
    return each_tensor(comparable, tree_leaves([results, written]))


def is_narrow(tensor):
    """A float that PyTorch stores, and hardly computes on."""
    return tensor.is_floating_point() and tensor.element_size() == 1


def comparable(tensor):
    return (tensor.detach().view(torch.uint8) if is_narrow(tensor) else tensor.detach()).cpu()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
