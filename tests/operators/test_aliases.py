"""Arguments that overlap, lazy views and tensor subclasses give the plain values, or raise."""

import itertools

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import torch_npu
from operators.sweep import (
    REFUSED,
    assert_same,
    comparable,
    computes,
    each_example,
    each_tensor,
    is_narrow,
    outcome,
    tensors_in,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def first_tensors(arguments):
    return {
        name: found[0]
        for name, value in arguments.items()
        if (found := tensors_in(value)) and found[0].is_npu
    }


def replaced(arguments, name, tensor):
    value = arguments[name]
    return arguments | {name: [tensor, *value[1:]] if isinstance(value, list) else tensor}


def overlapping(example, written, other):
    """With both arguments in one buffer, the second a little further on."""
    arguments = example.on("npu")
    first, second = (first_tensors(arguments)[name] for name in (written, other))
    buffer = torch.rand(first.numel() + second.numel()).to(first)
    buffer[4 : 4 + second.numel()] = second.flatten()
    arguments = replaced(arguments, written, buffer[: first.numel()].view(first.shape))
    return replaced(arguments, other, buffer[4 : 4 + second.numel()].view(second.shape))


@each_example(lambda example: computes(example) and example.record.writes)
def test_arguments_that_overlap(example):
    record, tensors = example.record, first_tensors(example.on("npu"))
    for written, other in itertools.product(record.writes, tensors):
        if written == other or tensors[written].dtype != tensors[other].dtype:
            continue
        arguments = overlapping(example, written, other)
        if other in record.writes:
            with pytest.raises(RuntimeError, match="must not overlap"):
                record.op(**arguments)
        else:
            expected = outcome(record, each_tensor(torch.clone, arguments))
            assert_same(outcome(record, arguments), expected)
    for name in (one for one in record.writes if tensors[one].dim() > 1):
        shape = tensors[name].shape
        windows = (
            torch.zeros(999).to(tensors[name]).as_strided(shape, [int(len(shape) > 1)] * len(shape))
        )
        with pytest.raises(RuntimeError, match=f"{name} is written in place"):
            record.op(**replaced(example.on("npu"), name, windows))


def test_interleaved_parts_of_one_buffer_do_not_overlap():
    both, (cos, sin) = torch.randn(1, 4, 5, 64).npu(), torch.randn(2, 1, 4, 1, 64).npu()
    expected = torch_npu.npu_rotary_mul(both, cos, sin)
    torch_npu.npu_apply_rotary_pos_emb(*both.split([3, 2], 2), cos, sin)
    assert_same(both, expected)


@each_example(computes)
def test_negated_views(example):
    def negated(tensor):
        unsigned = tensor.dtype in (torch.bool, torch.uint8) or is_narrow(tensor)
        return tensor if unsigned else (-tensor)._neg_view()

    actual = outcome(example.record, each_tensor(negated, example.on("npu")))
    torch.testing.assert_close(
        actual, outcome(example.record, example.on("npu")), rtol=2e-3, atol=2e-3
    )


def test_conjugated_views():
    table, rows = torch.randn(4, 2, dtype=torch.cfloat), torch.randn(1, 2, dtype=torch.cfloat)
    view = table.npu().conj()
    torch_npu.npu_scatter_nd_update_(view, torch.tensor([[2]]).npu(), rows.npu().conj())
    table[2] = rows
    assert_same(view.cpu(), table.conj())


@each_example(computes)
def test_a_subclass_gets_the_results_and_the_writes(example):
    pairs = each_tensor(lambda tensor: TwoTensor(tensor, tensor.clone()), example.on("npu"))
    draws = example.record.form == "composite" and any(
        word in example.record.name for word in ("dropout", "exponential")
    )
    if "keep_prob" in pairs or draws or example.record.on_cpu:
        pytest.skip("TwoTensor needs two equal calls, and no value read from it")
    results = example.record.op(**pairs)
    written = [pairs[name] for name in example.record.writes]
    expected = tensors_in(outcome(example.record, example.on("npu")))
    actual = [comparable(getattr(one, "b", one)) for one in tensors_in([results, written])]
    torch.testing.assert_close(actual, expected)


@each_example(computes)
def test_hifloat8_tensors_stand_for_their_values_or_are_refused(example):
    record = example.record
    for name, tensor in first_tensors(example.on("npu")).items():
        if not tensor.is_floating_point() or is_narrow(tensor) or tensor.numel() == 0:
            continue
        narrow = torch_npu.HiFloat8Tensor.to_hifloat8(tensor)
        expected = outcome(record, replaced(example.on("npu"), name, narrow.from_hifloat8()))
        try:
            actual = outcome(record, replaced(example.on("npu"), name, narrow))
        except REFUSED:
            continue
        # What is written to it is rounded to 8 bits.
        loose = {"rtol": 0.13, "atol": 0.05} if name in record.writes else {}
        plain = each_tensor(
            lambda one: one.from_hifloat8() if hasattr(one, "from_hifloat8") else one, actual
        )
        torch.testing.assert_close(plain, expected, **loose)
