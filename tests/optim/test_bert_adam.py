import pytest
import torch

import torch_npu
from operators.plain import assert_near, on_npu

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")


@pytest.mark.parametrize(("most", "factor"), [(-1, 1), (5, 1), (1, 0.25)])
def test_a_step(most, factor):
    var, m, v, grad = torch.rand(4, 3, 5).double()
    out = on_npu((var, m, v))
    results = torch_npu.npu_bert_apply_adam(
        0.1, 0.8, 0.6, 0.01, on_npu(grad), most, 4, 0.3, out=out
    )
    m, v = 0.8 * m + 0.2 * factor * grad, 0.6 * v + 0.4 * (factor * grad) ** 2
    assert_near(out, (var - 0.1 * (m / (v.sqrt() + 0.01) + 0.3 * var), m, v))
    assert all(result is state for result, state in zip(results, out, strict=True))
