"""Every gradient is right, by central differences, or raises: of each result, input and order."""

import pytest
import torch

import torch_npu
from operators.sweep import REFUSED, computes, each_example, each_tensor, is_narrow, tensors_in
from support import run_python

pytestmark = pytest.mark.filterwarnings("ignore")

STEP = 2e-3
NO_GRADIENT = r"is not implemented|has no gradient"


def in_float32(example):
    """Differences in 16 bits would say nothing. An operator that needs them must then raise."""
    arguments = each_tensor(lambda x: x.float() if x.is_floating_point() else x, example.on("npu"))
    try:
        example.record.op(**each_tensor(torch.clone, arguments))
    except REFUSED:
        return example.on("npu")
    return arguments


def outputs(record, arguments):
    torch.manual_seed(0)
    arguments = each_tensor(torch.clone, arguments)
    results = tensors_in([record.op(**arguments), [arguments.get(name) for name in record.writes]])
    return [
        one for one in results if one.is_floating_point() and not is_narrow(one) and one.numel()
    ]


def directions_like(tensors, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(one.shape, generator=generator).to(one) for one in tensors]


def is_right_or_refused(function, x):
    """Whether the gradient of this function of `x` is there at all."""
    (direction,) = directions_like([x], 1)
    leaf = x.clone().requires_grad_()
    y = function(leaf)
    try:
        (grad,) = (
            torch.autograd.grad(y, leaf, materialize_grads=True) if y.requires_grad else [0 * x]
        )
    except RuntimeError as error:
        with pytest.raises(RuntimeError, match=NO_GRADIENT):
            raise error
        return False
    ahead, behind = (
        function((x + step * direction).requires_grad_()).item() for step in (STEP, -STEP)
    )
    slope = (grad * direction).sum().item()
    assert slope == pytest.approx((ahead - behind) / (2 * STEP), rel=0.03, abs=0.03)
    return True


def is_differentiable_in_principle(example):
    # An optimizer's step and running statistics are no part of a graph, and 16 bits are too coarse
    # for differences.
    return (
        computes(example)
        and example.record.family != "optim"
        and "running_mean" not in example.record.writes
        and "torch.float16" not in example.text
    )


@each_example(is_differentiable_in_principle)
def test_first_and_second_derivatives(example):
    record, arguments = example.record, in_float32(example)
    floats = [
        name
        for name, value in arguments.items()
        if any(x.is_floating_point() for x in tensors_in(value))
    ]
    found = set()
    for name in floats:
        value = arguments[name]
        for index, weights in enumerate(directions_like(outputs(record, arguments), 2)):

            def loss(x, name=name, value=value, index=index, weights=weights):
                changed = {name: [x, *value[1:]] if isinstance(value, list) else x}
                return (outputs(record, arguments | changed)[index] * weights).sum()

            def slope(x):
                (grad,) = torch.autograd.grad(loss(x) + x.square().sum(), x, create_graph=True)
                return (grad * directions_like([x], 3)[0]).sum()

            if is_right_or_refused(loss, tensors_in(value)[0]):
                found.add(name)
                is_right_or_refused(slope, tensors_in(value)[0])
    assert found >= set(record.differentiable) & set(floats)


def writes_floats(example):
    return computes(example) and example.record.writes


@pytest.mark.parametrize("inference", [False, True])
@each_example(writes_floats)
def test_a_write_to_a_saved_tensor_makes_backward_raise(example, inference):
    for name in example.record.writes:
        arguments = example.on("npu")
        saved = tensors_in(arguments[name])[0]
        loss = (torch.ones_like(saved, dtype=torch.float32, requires_grad=True) * saved).sum()
        with torch.inference_mode(inference):
            example.record.op(**arguments)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_result_that_nothing_uses_may_get_zeros():
    x, gamma = torch.randn(4, 8).npu().requires_grad_(), torch.ones(8).npu()
    expected = torch.autograd.grad(torch_npu.npu_rms_norm(x, gamma)[0].sum(), x)[0]
    y, _ = torch.utils.checkpoint.checkpoint(torch_npu.npu_rms_norm, x, gamma, use_reentrant=True)
    y.sum().backward()
    assert torch.equal(x.grad, expected)


def test_a_side_result_that_is_only_logged_may_have_an_infinite_derivative():
    def step(logits):
        loss, log_prob, *_ = torch_npu.npu_cross_entropy_loss(logits, torch.zeros(2).long().npu())
        return loss, (log_prob.exp() * log_prob).sum()

    logits = torch.tensor([[0, -torch.inf]] * 2).npu().requires_grad_()
    torch.utils.checkpoint.checkpoint(step, logits, use_reentrant=True)[0].backward()
    assert not logits.grad.any()


def test_a_cache_keeps_the_history_of_one_step():
    weight, slot = torch.ones(999, 16).npu().requires_grad_(), torch.zeros(1).int().npu()
    pool, used = torch.zeros(2, 1, 4, 1, 16).npu(), []
    caches = pool[0], pool[1]
    for _ in range(5):
        key = (torch.ones(1, 999).npu() @ weight).view(1, 1, 16)
        torch_npu._npu_reshape_and_cache(key, key, *caches, slot)
        torch_npu._npu_reshape_and_cache(key.detach(), key.detach(), *caches, slot)
        used.append(torch.npu.memory_allocated())
    assert used[2] == used[-1]
    with pytest.raises(RuntimeError, match="not implemented"):
        torch.autograd.grad(caches[0].sum(), weight)


def test_compiled_code_refuses_a_side_result_when_it_is_used():
    x, gamma = torch.randn(4, 8).npu().requires_grad_(), torch.ones(8).npu()
    compiled = torch.compile(lambda x: torch_npu.npu_rms_norm(x, gamma), backend="aot_eager")
    compiled(x)[0].sum().backward()
    with pytest.raises(RuntimeError, match=r"result 1 has no gradient.*result-gradient"):
        compiled(x)[1].sum().backward()


def test_waived_a_side_result_is_a_constant_as_on_ascend():
    code = """
        x = torch.randn(4, 8).npu().requires_grad_()
        torch_npu.npu_rms_norm(x, torch.ones(8).npu())[1].sum().backward()
        assert not x.grad.any()
        cache = torch.zeros(4, 8).npu()
        torch_npu.npu_scatter_nd_update_(cache, torch.arange(4).npu()[:, None], x)
        assert not cache.requires_grad
    """
    run_python(code, ANYNPU_WAIVE="result-gradient")


def test_the_backward_pass_drops_what_a_given_mask_dropped():
    q, k, v = (torch.randn(1, 1, 16, 8).npu() for _ in "qkv")
    mask = torch_npu._npu_dropout_gen_mask(q, [256], 0.5, 7, 0)
    out = torch_npu.npu_fusion_attention(
        q, k, v.requires_grad_(), 1, "BNSD", keep_prob=0.5, dropout_mask=mask
    )[0]
    (grad,) = torch.autograd.grad(out.sum(), v)
    torch.testing.assert_close((grad * v).sum(), out.sum())  # The output is linear in v.
