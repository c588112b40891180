"""Legacy tensor and storage types, and what npu adds to modules and optimizers."""

import numpy as np
import pytest
import torch

import torch_npu
from torch_npu.utils import _optim

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage is", "ignore:The torch.npu")
NAMES = ["BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"]


@pytest.mark.parametrize("name", NAMES)
def test_tensor_types(name):
    ours, theirs = (getattr(module, f"{name}Tensor") for module in (torch.npu, torch))
    assert (ours.__name__, ours.dtype) == (theirs.__name__, theirs.dtype)
    for value in ([[1, 0]], np.array([0, 1])):
        made = ours(value)
        assert made.is_npu and made.cpu().equal(theirs(value))
    assert ours(2, 3).shape == ours(torch.Size([2, 3])).shape == (2, 3) and ours().shape == (0,)
    assert ours([1], device="npu:1").device.index == 1
    assert isinstance(made, ours) and not isinstance(made, theirs)
    assert not isinstance(made.cpu(), ours) and not isinstance([1], ours)
    assert not isinstance(made.to(torch.complex64), ours)

    assert made.type() == f"torch.npu.{name}Tensor"
    for spelling in (ours, made.type(), f"torch_npu.npu.{name}Tensor"):
        converted = torch.tensor([0.0, 1.0]).type(spelling, non_blocking=True)
        assert isinstance(converted, ours) and converted.equal(made)
    assert made.type(dtype=torch.FloatTensor).equal(torch.tensor([0.0, 1.0]))


@pytest.mark.parametrize("name", NAMES)
def test_storage_types(name):
    ours, theirs = (getattr(module, f"{name}Storage") for module in (torch.npu, torch))
    storage = ours([1, 0, 1])
    assert (storage.device.type, storage.dtype, len(ours(5))) == ("npu", theirs.dtype, 5)
    assert isinstance(storage, ours) and isinstance(storage.cpu(), theirs)
    assert storage.type() == f"torch.npu.{name}Storage" and storage.tolist() == [1, 0, 1]
    assert getattr(torch.npu, f"{name}Tensor")(storage).data_ptr() == storage.data_ptr()


def test_device_memory_counts_as_shared():
    model = torch.nn.Linear(2, 2).npu()
    address = model.weight.data_ptr()
    assert model.share_memory().weight.is_shared() and model.weight.data_ptr() == address
    assert not torch.ones(1).is_shared() and torch.ones(1).share_memory_().is_shared()


def test_type_traces():
    def function(x):
        return x.type(torch.npu.HalfTensor) + x.type("torch.npu.HalfTensor"), x.type()

    result, name = torch.compile(function, backend="eager", fullgraph=True)(torch.ones(2).npu())
    assert (result.dtype, result.tolist(), name) == (torch.half, [2, 2], "torch.npu.FloatTensor")


def test_cast_weight_follows_the_options():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 3)).npu(), torch.randn(2, 4, device="npu")
    expected = model(x)
    model.cast_weight("npu")
    assert torch_npu.get_npu_format(model[0].weight) == torch_npu.Format.ND
    try:
        torch.npu.config.allow_internal_format = True
        torch.npu.set_mm_bmm_format_nd(False)
        model.cast_weight("npu")
    finally:
        torch.npu.config.allow_internal_format = False
        torch.npu.set_mm_bmm_format_nd(True)
    assert torch_npu.get_npu_format(model[0].weight) == torch_npu.Format.FRACTAL_NZ
    assert model(x).equal(expected)


def test_a_packed_lstm():
    lstm, x = torch.nn.LSTM(3, 4), torch.randn(5, 2, 3)

    def run(device):
        packed = torch.nn.utils.rnn.pack_padded_sequence(x.to(device), [3, 5], enforce_sorted=False)
        return torch.nn.utils.rnn.pad_packed_sequence(lstm.to(device)(packed)[0])[0].cpu()

    torch.testing.assert_close(run("cpu"), run("npu"), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device_ids", [[0], [0, 1], None])
def test_data_parallel(device_ids):
    model, x = torch.nn.Linear(3, 2), torch.randn(5, 3)
    model(x).square().sum().backward()
    expected = model.weight.grad
    model.zero_grad()
    parallel = torch.nn.DataParallel(model.npu(), device_ids)
    for device in ("cpu", "npu"):
        model.zero_grad()
        parallel(x.to(device)).square().sum().backward()
        torch.testing.assert_close(model.weight.grad.cpu(), expected)


def test_optimizers_default_to_foreach():
    param = torch.ones(2, device="npu", requires_grad=True)
    param.sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.optim.Adam([param]).step()
    assert "aten::_foreach_lerp_" in {event.name for event in profile.events()}
    assert "npu" in _optim._get_fused_kernels_supported_devices()


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (torch.npu.BFloat16Storage, torch.bfloat16),
        (torch.npu.BoolStorage, torch.bool),
        (torch.npu.ByteStorage, torch.uint8),
        (torch.npu.CharStorage, torch.int8),
        (torch.npu.DoubleStorage, torch.float64),
        (torch.npu.FloatStorage, torch.float32),
        (torch.npu.HalfStorage, torch.float16),
        (torch.npu.IntStorage, torch.int32),
        (torch.npu.LongStorage, torch.int64),
        (torch.npu.ShortStorage, torch.int16),
    ],
)
def test_a_storage_type_has_its_dtype_and_size(kind, dtype):
    storage = kind(3)
    assert (storage.dtype, storage.device.type) == (dtype, "npu")
    assert storage.nbytes() == 3 * dtype.itemsize
