import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from fused.quantized import FLOATS, assert_close, on_npu, opcheck, randn, scales, to_npu
from support import cuda_only, host_only

softmax = functools.partial(on_npu, torch_npu.npu_scaled_masked_softmax)
cross_entropy = functools.partial(on_npu, torch_npu.npu_cross_entropy_loss)


def check_with_gradient(function, formula, x, roundings):
    """Returns the gradient that was passed back, and the exact one that it gave."""
    ours, exact = x.npu().requires_grad_(), x.double().requires_grad_()
    result, expected = function(ours), formula(exact)
    grad = randn(*expected.shape, dtype=x.dtype)
    result.backward(grad.npu())
    expected.backward(grad.double())
    assert_close(result.detach().cpu(), expected.detach(), x.dtype, roundings)
    assert_close(ours.grad.cpu(), exact.grad, x.dtype, roundings)
    return grad, exact.grad


@pytest.mark.filterwarnings("ignore:.*masked-softmax-shape")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("triangle", [False, True])
def test_scaled_masked_softmax(dtype, triangle):
    x, mask = randn(2, 3, 32, 64, dtype=dtype), torch.rand(2, 1, 32, 64) < 0.3
    mask[0, 0, 5] = True
    hidden = torch.arange(64) > torch.arange(32)[:, None] if triangle else mask
    grad, expected = check_with_gradient(
        lambda x: torch_npu.npu_scaled_masked_softmax(x, mask.npu(), 0.7, triangle),
        lambda x: torch.where(hidden, -10000, x * 0.7).softmax(-1),
        x,
        roundings=1,
    )
    y = softmax(x, mask, 0.7, triangle)
    by_name = on_npu(torch_npu.npu_scaled_masked_softmax_backward, grad, y, mask, 0.7, triangle)
    assert_close(by_name, expected, dtype, roundings=2)


@pytest.mark.filterwarnings("ignore:.*cross-entropy-form")
@given(
    st.sampled_from(FLOATS),
    st.sampled_from(["mean", "sum", "none"]),
    st.booleans(),
    st.sampled_from([-100, 3]),
    st.sampled_from([0.0, 0.2]),
)
def test_cross_entropy_loss(dtype, reduction, weighted, ignore_index, smoothing):
    x, target = randn(9, 37, dtype=dtype), torch.randint(4, 37, (9,))
    target[::4] = ignore_index
    weight = scales(37, size=0.6) if weighted else None
    options = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": smoothing}
    check_with_gradient(
        lambda x: torch_npu.npu_cross_entropy_loss(x, *to_npu((target, weight)), **options)[0],
        lambda x: F.cross_entropy(
            x, target, weight.double() if weighted else None, **options
        ).reshape(-1),
        x,
        roundings=2,
    )
    _, log_prob, zloss, lse = cross_entropy(x, target, weight, **options)
    assert_close(log_prob, x.double().log_softmax(1), dtype)
    assert zloss.shape == lse.shape == (0,)


def test_an_ignored_row_may_hold_infinities():
    x = torch.tensor([[-torch.inf, 0], [0, 0]])
    loss = cross_entropy(x, torch.tensor([-100, 1]))[0]
    assert_close(loss, torch.tensor([2.0], dtype=torch.float64).log(), torch.float32)


@host_only
def test_a_target_out_of_range_is_refused():
    with pytest.raises(RuntimeError, match="classes from 0 to 3 or ignore_index, got 4"):
        cross_entropy(randn(2, 4), torch.tensor([0, 4]))


@cuda_only
def test_a_target_out_of_range_gives_nan():
    loss = cross_entropy(randn(3, 4), torch.tensor([0, 4, -1]), reduction="none")[0]
    assert loss.isnan().tolist() == [False, True, True]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("amsgrad", "maximize"), [(False, False), (True, False), (None, True)])
def test_apply_adam_w_follows_pytorch(dtype, amsgrad, maximize):
    var = randn(5, 7, dtype=dtype).npu().requires_grad_()
    m, v, largest = (torch.zeros_like(var) for _ in range(3))
    exact = var.detach().cpu().double()
    optimizer = torch.optim.AdamW(
        [exact], 0.1, (0.8, 0.5), 1e-3, 0.3, amsgrad=bool(amsgrad), maximize=maximize
    )
    for step in range(4):
        grad = randn(5, 7, dtype=dtype) / 2**step
        exact.grad = grad.double()
        optimizer.step()
        results = torch_npu.npu_apply_adam_w(
            0.8**step,
            0.5**step,
            0.1,
            0.3,
            0.8,
            0.5,
            1e-3,
            grad.npu(),
            largest if amsgrad else None,
            amsgrad,
            maximize,
            out=(var, m, v),
        )
    assert all(result is state for result, state in zip(results, (var, m, v), strict=True))
    assert var.is_leaf
    state = optimizer.state[exact]
    for ours, wanted in [(var.detach(), exact), (m, state["exp_avg"]), (v, state["exp_avg_sq"])]:
        assert_close(ours.cpu(), wanted, dtype, roundings=4)


X, MASK, TARGET = torch.ones(32, 32), torch.zeros(32, 32, dtype=torch.bool), torch.arange(32)


def adam_w(power=0.9, amsgrad=False, **out):
    return on_npu(
        torch_npu.npu_apply_adam_w, power, 0.9, 1, 0, 0.9, 0.9, 1, X, None, amsgrad, False, **out
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch_npu.npu_scaled_masked_softmax(X, MASK), "x must be on the npu device"),
        (lambda: softmax(X, X), "mask must be bool"),
        (lambda: softmax(X, MASK[:5]), "mask must broadcast"),
        (lambda: cross_entropy(X[None], TARGET), "input must be 2-D"),
        (lambda: cross_entropy(X, TARGET.int()), "target must be int64"),
        (lambda: cross_entropy(X, TARGET, X[0].half()), "weight must be float32"),
        (lambda: cross_entropy(X, TARGET, reduction="max"), "reduction must be"),
        (lambda: cross_entropy(X, TARGET, label_smoothing=1.0), "label_smoothing must be"),
        (lambda: cross_entropy(X, TARGET, return_zloss=True), "return_zloss is not supported"),
        (lambda: cross_entropy(X, TARGET, lse_square_scale_for_zloss=0.1), "zloss is not"),
        (adam_w, r"pass out=\(var, m, v\)"),
        (lambda: adam_w(out=(X, X)), "got 2 tensors"),
        (lambda: adam_w(out=(X, X, X[0])), "must have shape"),
        (lambda: adam_w(amsgrad=True, out=(X, X, X)), "max_grad_norm must be a tensor"),
        (lambda: adam_w(power=2, out=(X, X, X)), "must be below 1"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


def test_limits_warn():
    with pytest.warns(UserWarning, match="masked-softmax-shape"):
        torch_npu.npu_scaled_masked_softmax(X[:5].npu(), MASK[:5].npu())
    with pytest.warns(UserWarning, match="cross-entropy-form"):
        torch_npu.npu_cross_entropy_loss(
            *to_npu((torch.ones(200001, 1), torch.zeros(200001).long()))
        )


def test_opcheck():
    ops, x = torch.ops.npu, randn(32, 32)
    opcheck(ops.npu_scaled_masked_softmax, x, MASK, 0.5, differentiable=True)
    opcheck(ops.npu_scaled_masked_softmax_backward, x, X, MASK, 0.5, False)
    opcheck(ops.npu_cross_entropy_loss, x, TARGET, differentiable=True)
    opcheck(ops.npu_cross_entropy_loss_backward, x[0].clone(), x, TARGET, reduction="none")


def test_tracing_sees_the_writes_of_apply_adam_w():
    def step(grad, states):
        torch.ops.npu.npu_apply_adam_w.out(
            1, 1, 0.1, 0.1, 0.9, 0.9, 1e-8, grad, None, False, False, out=states
        )

    eager, traced = ([X.npu() for _ in range(3)] for _ in range(2))
    step(2 * X.npu(), eager)
    torch.compile(step, backend="aot_eager", fullgraph=True)(2 * X.npu(), traced)
    torch.testing.assert_close(traced, eager)
