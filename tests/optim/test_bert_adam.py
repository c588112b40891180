import pytest
import torch

import torch_npu
from operators.plain import assert_near, on_npu

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated")


@pytest.mark.parametrize("most", [-1, 5])
def test_a_step(most):
    var, m, v, grad = torch.rand(4, 3, 5).double()
    out = on_npu((var, m, v))
    results = torch_npu.npu_bert_apply_adam(0.1, 0.8, 0.6, 0.01, on_npu(grad), most, 4, 0, out=out)
    m, v = 0.8 * m + 0.2 * grad, 0.6 * v + 0.4 * grad**2
    assert_near(out, (var - 0.1 * m / (v.sqrt() + 0.01), m, v))
    assert all(result is state for result, state in zip(results, out, strict=True))


@pytest.mark.parametrize(
    ("name", "most", "decay"), [("max_grad_norm", 1, 0), ("weight_decay", 5, 1)]
)
def test_an_unpublished_term_is_refused_before_any_write(name, most, decay):
    *out, grad = torch.ones(4, 3).npu()
    with pytest.raises(RuntimeError, match=f"{name} is not supported.*NpuFusedBertAdam"):
        torch_npu.npu_bert_apply_adam(0.1, 0.8, 0.6, 0.01, grad, most, 4, decay, out=out)
    assert torch.stack(out).eq(1).all()
