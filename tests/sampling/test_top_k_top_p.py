import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from operators.quantized import FLOATS, on_npu, randn
from support import host_only

top_k_top_p = functools.partial(on_npu, torch_npu.npu_top_k_top_p)
X = torch.ones(2, 3)


def filtered(row, p, k):
    least = sorted(row)[-k] if k else -math.inf
    kept = sorted((i for i, value in enumerate(row) if value >= least), key=row.__getitem__)
    total, passed = sum(math.exp(row[i]) for i in kept), 0
    while (
        p is not None
        and len(kept) > 1
        and (passed := passed + math.exp(row[kept[0]])) <= (1 - p) * total
    ):
        kept.pop(0)
    return [value if i in kept else -math.inf for i, value in enumerate(row)]


@given(st.sampled_from(FLOATS), st.sampled_from([1, 2, 50]), st.booleans(), st.booleans())
def test_top_k_top_p(dtype, words, use_p, use_k):
    logits = (torch.randint(-8, 8, (4, words)) / 4).to(dtype)  # With many ties.
    p, k = torch.tensor([0, 0.317, 0.883, 1]).to(dtype), torch.randint(1, words + 1, (4,)).int()
    ps, ks = p.tolist() if use_p else [None] * 4, k.tolist() if use_k else [None] * 4
    y = top_k_top_p(logits, p if use_p else None, k if use_k else None)
    assert y.dtype == dtype
    assert y.tolist() == list(map(filtered, logits.tolist(), ps, ks))


@host_only  # A GPU would have to wait for k.
def test_a_large_k_warns():
    with pytest.warns(UserWarning, match="top-k-size"):
        top_k_top_p(randn(1, 2000), k=torch.tensor([1025]).int())


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("npu_top_k_top_p", (X[0],), "logits must be 2-D"),
        ("npu_top_k_top_p", (X, X[0]), r"p must have shape \[2\]"),
        ("npu_top_k_top_p", (X, None, torch.ones(2).long()), "k must be int32"),
    ],
)
def test_refusals(name, args, message):
    with pytest.raises(RuntimeError, match=message):
        on_npu(getattr(torch_npu, name), *args)
