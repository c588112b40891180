"""Each argument is honoured or refused by name, and no value crashes."""

import contextlib

import pytest
import torch
from tools.operator_examples import examples

from operators.sweep import (
    REFUSED,
    assert_same,
    computes,
    each_example,
    each_record,
    each_tensor,
    is_narrow,
    outcome,
    spoilt,
    tensors_in,
)
from torch_npu._records import records

pytestmark = pytest.mark.filterwarnings("ignore")


def test_every_operator_has_a_record_with_an_example():
    names = torch._C._dispatch_get_all_op_names()
    ours = {name for name in names if name.startswith(("npu::", "atb::", "anynpu::"))}
    with_example = {record.op.name() for record in records() if record.examples}
    # The last logs through Python, and is written in it. The others only refuse.
    assert ours - with_example == {
        "npu::npu_matmul_compress_dequant",
        "npu::npu_apply_adam",
        "npu::npu_apply_adam_w",
        "npu::npu_bert_apply_adam",
        "npu::_npu_silent_check_v2",
    }


@pytest.mark.usefixtures("little_memory")
@each_example()
def test_one_spoilt_argument(example):
    op, valid = example.record.op, example.on("npu")
    refused = 0
    for argument in op._schema.arguments:
        for value in spoilt(valid.get(argument.name, argument.default_value), str(argument.type)):
            try:
                op(**valid | {argument.name: value})
                torch.npu.synchronize()
            except REFUSED as error:
                assert "INTERNAL ASSERT" not in str(error), (argument.name, value)
                assert not str(error).startswith(("std::", "vector::")), (argument.name, value)
                refused += 1
                with contextlib.suppress(*REFUSED):
                    torch.npu.synchronize()
    assert refused > 0
    outcome(example.record, example.on("npu"))


def nonsense(kind):
    """A value that no call could use."""
    tensor = torch.ones(3, 1, 5, 1, 7, dtype=torch.float64).npu()
    if "Tensor" in kind:
        return [tensor] if "List" in kind else tensor
    return "nonsense" if "str" in kind else [7, -7, 7, 7, 7] if "List[int]" in kind else None


@each_example(computes)
def test_every_form_of_a_call_looks_at_each_option(example):
    record, ignored = example.record, []
    for argument in record.op._schema.arguments:
        kind = str(argument.type)
        if (
            kind != "Tensor"
            and argument.name not in record.hints
            and (value := nonsense(kind)) is not None
        ):
            with contextlib.suppress(*REFUSED):
                outcome(record, example.on("npu") | {argument.name: value})
                ignored.append(argument.name)
    assert ignored == []


def has_an_effect(example, argument):
    record, kind = example.record, str(argument.type)
    expected = outcome(record, example.on("npu"))
    usual = example.on("npu").get(argument.name, argument.default_value)
    for value in [*spoilt(usual, kind), *([0.5, 1] if "number" in kind else [])]:
        try:
            assert_same(outcome(record, example.on("npu") | {argument.name: value}), expected)
        except (*REFUSED, AssertionError):
            return True
    return False


@pytest.mark.usefixtures("little_memory")
@each_record()
def test_each_number_changes_the_result_or_is_refused(record):
    if record.overload == "out" and record.form == "opaque":
        pytest.skip("the default overload has the same function, and more examples")
    numbers = [
        argument
        for argument in record.op._schema.arguments
        if nonsense(str(argument.type)) is None
        and argument.name not in [*record.hints, "generator"]
    ]
    idle = [one.name for one in numbers if not any(has_an_effect(e, one) for e in examples(record))]
    assert idle == []


@each_record()
def test_what_is_not_supported_is_refused_by_name(record):
    for argument in record.op._schema.arguments:
        if argument.name in record.unsupported:
            value = nonsense(str(argument.type))
            value = int(argument.default_value != 1) if value is None else value
            with pytest.raises(RuntimeError, match=f"{argument.name} is not supported"):
                record.op(**examples(record)[0].on("npu") | {argument.name: value})


@each_example()
def test_each_tensor_must_be_on_the_npu(example):
    arguments = example.on("npu")
    for name, value in example.on_cpu().items():
        if tensors_in(value) and name not in example.record.on_cpu:
            with pytest.raises(RuntimeError, match=f"{name} must be on the npu device"):
                example.record.op(**arguments | {name: value})


def lists_of_integers(example):
    arguments = example.on_cpu().items()
    return [name for name, value in arguments if isinstance(value, list) and type(value[0]) is int]


@each_example(lambda example: computes(example) and lists_of_integers(example))
def test_a_list_of_integers_may_hold_tensors(example):
    arguments = example.on("npu")
    boxed = {name: list(torch.tensor(arguments[name])) for name in lists_of_integers(example)}
    assert_same(
        outcome(example.record, example.on("npu") | boxed), outcome(example.record, arguments)
    )


@each_example(computes)
def test_strides_change_no_value(example):
    def spread(tensor):
        if is_narrow(tensor):
            return spread(tensor.view(torch.uint8)).view(tensor.dtype)
        plain = tensor.view(torch.uint8) if is_narrow(tensor) else tensor
        return torch.stack([plain, plain], -1)[..., 1].view(tensor.dtype)

    actual = outcome(example.record, each_tensor(spread, example.on("npu")))
    torch.testing.assert_close(
        actual, outcome(example.record, example.on("npu")), rtol=4e-3, atol=4e-3
    )
