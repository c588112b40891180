import pytest
import torch

import torch_npu
from operators.quantized import (
    FLOATS,
    assert_close,
    on_npu,
    randn,
)

X = torch.ones(32, 32)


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


def adam_w(power=0.9, amsgrad=False, **out):
    return on_npu(
        torch_npu.npu_apply_adam_w, power, 0.9, 1, 0, 0.9, 0.9, 1, X, None, amsgrad, False, **out
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (adam_w, r"pass out=\(var, m, v\)"),
        (lambda: adam_w(out=(X, X)), "got 2 tensors"),
        (lambda: adam_w(out=(X, X, X[0])), "must have shape"),
        (lambda: adam_w(amsgrad=True, out=(X, X, X)), "max_grad_norm is required"),
        (lambda: adam_w(power=2, out=(X, X, X)), "must be below 1"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


def test_tracing_sees_the_writes_of_apply_adam_w():
    def step(grad, states):
        torch.ops.npu.npu_apply_adam_w.out(
            1, 1, 0.1, 0.1, 0.9, 0.9, 1e-8, grad, None, False, False, out=states
        )

    eager, traced = ([X.npu() for _ in range(3)] for _ in range(2))
    step(2 * X.npu(), eager)
    torch.compile(step, backend="aot_eager", fullgraph=True)(2 * X.npu(), traced)
    torch.testing.assert_close(traced, eager)
