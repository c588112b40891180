import pytest
import torch

import torch_npu
from support import run_python


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_an_infinity_sets_no_status():
    status = torch_npu.npu_alloc_float_status(torch.ones(1).half().npu())
    assert status.dtype == torch.float32 and status.tolist() == [0] * 8
    assert torch_npu.npu_clear_float_status(status).tolist() == [0] * 8
    assert (status + 1).div(0).isinf().all()
    found = torch_npu.npu_get_float_status(status)
    assert found.dtype == torch.int32 and found.tolist() == [0] * 8


def test_saturation_sets_it_until_it_is_cleared():
    code = """
        x = torch.full([1], 60000.0).half().npu()
        status = torch_npu.npu_alloc_float_status(x)
        x + x
        assert torch_npu.npu_get_float_status(status) is status and status[0] == 1
        torch_npu.npu_clear_float_status(status)
        assert not torch_npu.npu_get_float_status(status).any()
    """
    run_python(code, ANYNPU_CHIP="Ascend910A")
