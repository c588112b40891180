import pytest
import torch

import torch_npu
from operators.quantized import HALVES, assert_close, integers, randn
from support import run_python


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("shape", [(3, 8, 5), (24, 5)])
@pytest.mark.parametrize(
    "op", [torch_npu.npu_grouped_matmul_add_, torch_npu.npu_grouped_matmul_add], ids=str
)
def test_each_group_adds_its_float32_product(op, shape, dtype):
    x, dy, before = randn(12, 8, dtype=dtype), randn(12, 5, dtype=dtype), randn(*shape)
    groups = zip(*(one[:10].double().split([4, 0, 6]) for one in (x, dy)), strict=True)
    expected = before + torch.stack([a.T @ b for a, b in groups]).view(shape)
    sums = before.npu()
    y = op(sums, x.npu(), dy.npu(), torch.tensor([4, 4, 10]).npu())
    assert (y is sums) == (op is torch_npu.npu_grouped_matmul_add_)
    for result in (y, sums):
        assert_close(result.cpu(), expected, torch.float32)


def test_only_the_950_takes_the_sizes_of_groups():
    code = """
        x, sums = torch.ones(5, 1).half().npu(), torch.zeros(2, 1, 1).npu()
        torch_npu.npu_grouped_matmul_add_(sums, x, x, torch.tensor([2, 3]).npu(), group_list_type=1)
        assert sums.flatten().tolist() == [2, 3]
    """
    run_python(code, ANYNPU_CHIP="950")
    x, sizes = torch.ones(5, 1).half().npu(), torch.tensor([5]).npu()
    with pytest.raises(RuntimeError, match="group_list_type has no effect"):
        torch_npu.npu_grouped_matmul_add_(torch.zeros(1, 1).npu(), x, x, sizes, group_list_type=1)


def test_compressed_weights_are_refused():
    inputs = integers(2, 16), integers(64), integers(8), integers(1, 8).int(), integers(1, 8).long()
    with pytest.raises(RuntimeError, match="x2 is not supported as compressed weights"):
        torch_npu.npu_matmul_compress_dequant(*(x.npu() for x in inputs))
