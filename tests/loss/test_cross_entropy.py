import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from operators.quantized import (
    FLOATS,
    assert_close,
    check_with_gradient,
    on_npu,
    randn,
    scales,
    to_npu,
)

cross_entropy = functools.partial(on_npu, torch_npu.npu_cross_entropy_loss)
X, TARGET = torch.ones(32, 32), torch.arange(32)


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


def test_a_target_out_of_range_is_refused():
    with pytest.raises(RuntimeError, match="one of the 4 classes or ignore_index, got 4"):
        cross_entropy(randn(2, 4), torch.tensor([0, 4]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cross_entropy(X[None], TARGET), "input must be 2-D"),
        (lambda: cross_entropy(X, TARGET.int()), "target must be int64"),
        (lambda: cross_entropy(X, TARGET, X[0].half()), "weight must be float32"),
        (lambda: cross_entropy(X, TARGET, reduction="max"), "reduction must be"),
        (lambda: cross_entropy(X, TARGET, label_smoothing=1.0), "label_smoothing must be"),
        (lambda: cross_entropy(X, TARGET, return_zloss=True), "return_zloss is not supported"),
        (lambda: cross_entropy(X, TARGET, lse_square_scale_for_zloss=0.1), "zloss is not"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


def test_limits_warn():
    with pytest.warns(UserWarning, match="cross-entropy-form"):
        cross_entropy(torch.ones(200001, 1), torch.zeros(200001).long())
