"""Programs that PyTorch traces keep working with the results that differ on Ascend."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.func import grad, jacfwd, jvp
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from support import run_python


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


WRITES = {
    "pow": lambda y: y.t().pow_(y.t() + 1),
    "bernoulli": lambda y: y.t().bernoulli_(1.0),
    "foreach": lambda y: torch._foreach_add_([y[:2].t(), y[2]], 1),
    "foreach of one": lambda y: torch._foreach_add_([y.t()], [y.t() * 2]),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_through_a_permutation_keeps_the_base_viewable(name):
    def step(x):
        y = x.clone()
        WRITES[name](y)
        return y.view(-1)

    x = torch.rand(3, 4)
    assert_close(compiled(step)(x.npu()).cpu(), step(x))


def test_a_loop_carries_a_permuted_tensor():
    def loop(x):
        start = x.new_zeros((), dtype=torch.int64), x.t().clone()
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), start)[1]

    x = torch.rand(3, 4).npu()
    for run in loop, compiled(loop, dynamic=True):
        assert_close(run(x), x.t() * 8)


def test_branches_may_compute_or_copy_a_permuted_tensor():
    def choose(p, x):
        return torch.cond(p, lambda x: x.t() * 2, lambda x: x.t().clone(), (x,))

    x, run = torch.rand(3, 4).npu().requires_grad_(), compiled(choose, dynamic=True)
    for p, factor in (True, 2), (False, 1):
        y = run(torch.tensor(p).npu(), x)
        assert_close(y, x.t() * factor)
        assert_close(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, factor))


def test_waiving_contiguous_results_lets_functionalize_write_through_a_permutation():
    code = """
        def step(x):
            y = x.clone()
            y.t().add_(1)
            return y.view(-1)
        print(torch.func.functionalize(step)(torch.ones(3, 4).npu()).sum().item())
    """
    assert run_python(code, ANYNPU_WAIVE="contiguous-results").stdout.split() == ["24.0"]


TRACERS = {
    "compile": lambda function, x: compiled(function),
    "real": lambda function, x: make_fx(function)(x),
    "fake": lambda function, x: make_fx(function, tracing_mode="fake")(x),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_derivatives_of_dropout_use_its_mask(tracer):
    def dropped(x):
        y = F.dropout(x, 0.5)
        return y.square().sum(), y

    def derivatives(x):
        return *grad(dropped, has_aux=True)(x), *jvp(lambda x: F.dropout(x, 0.5), (x,), (x,))

    x = torch.ones(9, 31).npu()
    slope, y, other, tangent = TRACERS[tracer](derivatives, x)(x)
    assert set(y.flatten().tolist()) == {0, 2}
    assert not torch.equal(y, other)
    assert_close([slope, tangent], [4 * y, other])


@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_derivatives_of_pooling_use_its_indices(tracer):
    def derivatives(x):
        return [
            jacfwd(lambda x: F.max_pool2d(x, 2))(x),
            jvp(lambda x: F.max_pool2d(x, 1, (2, 3)), (x,), (x,))[1],
            jvp(lambda x: F.max_pool3d(x[None], 2), (x,), (x,))[1],
        ]

    x = torch.rand(2, 4, 5)
    run = TRACERS[tracer](derivatives, torch.rand_like(x).npu())
    assert_close(run(x.npu()), derivatives(x), check_device=False)


@pytest.mark.parametrize("call", [F.dropout, lambda x: F.max_pool2d(x, 2)])
def test_fake_tensors_have_second_derivatives(call):
    with FakeTensorMode():
        x = torch.empty(2, 4, 6, device="npu", requires_grad=True)
        (slope,) = torch.autograd.grad(call(x).square().sum(), x, create_graph=True)
        assert torch.autograd.grad(slope.sum(), x)[0].shape == x.shape
