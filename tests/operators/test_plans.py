"""Fake tensors are refused where real ones are, and give the same results but for their values."""

import contextlib
import random
import re

import pytest
import torch
from torch._functorch.aot_autograd import aot_function
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv, eval_guards
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import torch_npu
from operators.sweep import (
    REFUSED,
    assert_same,
    comparable,
    computes,
    each_example,
    each_tensor,
    is_narrow,
    spoilt,
    tensors_in,
)

pytestmark = pytest.mark.filterwarnings("ignore")

# What a plan cannot know: the values in a tensor, and how much memory is left.
DATA = re.compile(
    r"must (be -1|be within|name one|hold (one of|sizes|values|ascending)|give|stay|add up)"
    r"|must be (sorted|from -?[01] to below)|group_list (runs|gives|names)|set above its diagonal"
    r"|seq_len must not be negative|a sequence must have|with S at least|out of memory"
)


def described(value):
    """The stride of an axis counts only where it can be stepped along."""
    if not torch.is_tensor(value):
        return value
    steps = [stride for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]
    return value.shape, value.dtype, value.device, steps if value.numel() else None


def attempt(op, arguments):
    try:
        results = tree_leaves(op(**arguments))
        torch.npu.synchronize()
    except REFUSED as error:
        with contextlib.suppress(*REFUSED):
            torch.npu.synchronize()
        return error
    return results


def assert_agree(op, mode, arguments, change):
    fakes = each_tensor(mode.from_tensor, arguments)
    real = attempt(op, arguments)
    with mode:
        fake = attempt(op, fakes)
    if isinstance(real, Exception) or isinstance(fake, Exception):
        assert isinstance(real, Exception), f"{change}: only the fake call is refused: {fake}"
        assert isinstance(fake, Exception) or DATA.search(str(real)), f"{change}: {real}"
        return
    for ours, theirs in zip(fake, real, strict=True):
        sizes = ours.shape if torch.is_tensor(ours) else [ours]
        unknown = any(isinstance(size, torch.SymInt) for size in sizes)
        assert unknown or described(ours) == described(theirs), change


@pytest.mark.usefixtures("little_memory")
@each_example(computes)
def test_fake_and_real_calls_agree(example):
    op, valid = example.record.op, example.on("npu")
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    _kept = each_tensor(mode.from_tensor, valid)  # The mode reuses a fake for as long as it lives.
    transposed = each_tensor(lambda x: x.mT.contiguous().mT if x.dim() > 1 else x, valid)
    for name, arguments in {
        "valid": valid,
        "empty": example.on("npu", 0),
        "transposed": transposed,
    }.items():
        assert_agree(op, mode, arguments, name)

    changes = [
        (argument.name, value)
        for argument in op._schema.arguments
        if argument.name not in example.record.hints + example.record.unsupported
        for value in spoilt(valid.get(argument.name, argument.default_value), str(argument.type))
    ]
    draw = random.Random(0)
    for _ in range(60):
        changed = dict(draw.sample(changes, draw.choice([1, 1, 2])))
        assert_agree(op, mode, valid | changed, each_tensor(described, changed))


def as_function(example, tokens):
    """A function of the example's tensors that also differentiates, and those tensors."""
    record, arguments = example.record, example.on("npu", tokens)
    for name in record.differentiable:
        for tensor in tensors_in(arguments.get(name)):
            tensor.requires_grad_()
    leaves, spec = tree_flatten(arguments)
    places = [i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        results = record.op(
            **tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], spec)
        )
        return tensors_in(results)

    return function, [leaves[i] for i in places]


def loss_of(example, results):
    first = int(example.record.differentiable_results[0])
    return next(result for result in results[first:] if result.requires_grad).sum()


def numbers_in(example, tokens):
    return [leaf for leaf in tree_leaves(example.on_cpu(tokens)) if not torch.is_tensor(leaf)]


@each_example(
    lambda example: computes(example) and numbers_in(example, 9) == numbers_in(example, 13)
)
def test_one_trace_serves_any_number_of_tokens(example):
    function, tensors = as_function(example, 9)

    def step(*tensors):
        results = function(*tensors)
        learned = [tensor for tensor in tensors if tensor.requires_grad]
        return results, learned and torch.autograd.grad(
            loss_of(example, results), learned, allow_unused=True
        )

    graph = make_fx(step, tracing_mode="symbolic")(*tensors)
    assert eval_guards(graph, *as_function(example, 13)[1]), graph.shape_env.format_guards()


@each_example(lambda example: example.record.form == "opaque")
def test_aot_autograd_gives_the_same_results_writes_and_gradients(example):
    def run(wrap):
        function, tensors = as_function(example, 6)
        torch.manual_seed(0)
        results = wrap(function)(*tensors)
        learned = [tensor for tensor in tensors if tensor.requires_grad]
        grads = learned and torch.autograd.grad(
            loss_of(example, results), learned, materialize_grads=True
        )
        return results, tensors, grads

    assert_same(
        run(lambda function: aot_function(function, lambda graph, _: graph, dynamic=True)),
        run(lambda function: function),
    )


@each_example(lambda example: example.record.form == "opaque" and not example.record.writes)
def test_nothing_else_is_written_or_shared(example):
    arguments = example.on("npu")
    if not any(map(is_narrow, tensors_in(arguments))):
        torch.library.opcheck(example.record.op, (), arguments, test_utils="test_schema")
        return
    # opcheck cannot compare such tensors.
    results, given = tensors_in(example.record.op(**arguments)), tensors_in(arguments)
    assert not any(torch._C._is_alias_of(result, one) for result in results for one in given)
    assert_same(
        each_tensor(comparable, given), each_tensor(comparable, tensors_in(example.on_cpu()))
    )


def test_a_size_that_only_data_can_tell_is_checked_when_the_call_runs():
    def mixed(x, experts, count):
        kept = count.item()
        rows, places = torch_npu.npu_moe_token_permute(x[:kept], experts[:kept])
        return torch_npu.npu_moe_token_unpermute(torch_npu.npu_swiglu(rows), places, x[:kept, :2])

    x, experts = torch.randn(8, 4).npu(), torch.randint(3, (8, 2)).npu()
    graph = make_fx(mixed, tracing_mode="symbolic")(x, experts, torch.tensor(5))
    assert_same(graph(x, experts, torch.tensor(3)), mixed(x, experts, torch.tensor(3)))
