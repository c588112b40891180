import copy
import io
import pickle

import pytest
import torch

from support import run_process


def round_trip(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
def test_devices_views_and_values_survive(dtype):
    base = torch.arange(12).to("npu:1", dtype).view(3, 4)
    loaded, column = round_trip([base, base[:, 1]])
    assert loaded.device == base.device
    assert loaded.equal(base)
    assert column.equal(base[:, 1])
    assert column.untyped_storage().data_ptr() == loaded.untyped_storage().data_ptr()


@pytest.mark.parametrize(
    ("location", "device"), [("cpu", "cpu"), ("npu:0", "npu:0"), ({"npu:1": "npu:0"}, "npu:0")]
)
def test_map_location(location, device):
    loaded = round_trip(torch.ones(2, device="npu:1"), map_location=location)
    assert (loaded.device, loaded.tolist()) == (torch.device(device), [1, 1])


def test_a_missing_device_is_named():
    with pytest.raises(RuntimeError, match="device 7"):
        round_trip(torch.ones(1), map_location="npu:7")


def test_plain_pytorch_loads_our_files(tmp_path):
    torch.save({"weight": torch.arange(3.0, device="npu")}, tmp_path / "model.pt")
    code = (
        "import sys, torch; print(torch.load(sys.argv[1], map_location='cpu')['weight'].tolist())"
    )
    done = run_process("-c", code, tmp_path / "model.pt", TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert done.stdout.strip() == "[0.0, 1.0, 2.0]"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_copies_are_independent(duplicate):
    original = torch.ones(3, device="npu:1")
    assert duplicate(original).add_(original).tolist() == [2, 2, 2]
    assert original.tolist() == [1, 1, 1]
