import collections
import io
import json
import pickle

import pytest
import torch

import torch_npu
from anynpu._check import page, terminal
from storage import stored_values
from support import ROOT, run_process
from torch_npu import Format, get_npu_format
from torch_npu.utils import _background_writer, save_async, serialization

RELEASE = ROOT / "tests/vectors/release-66cbf90"
VALUES = torch.arange(6.0).view(2, 3)


class AscendTensor:
    """Pickles as torch_npu's two families of releases pickle a tensor in FRACTAL_NZ."""

    def __init__(self, form, last=Format.FRACTAL_NZ.value):
        self.form, self.last = form, last

    def __reduce__(self):
        on = "npu:0" if self.form == "tagged" else "cpu"
        storage = VALUES.to(on, copy=True)._typed_storage()
        common = storage, 0, (2, 3), (3, 1), True, collections.OrderedDict()
        if self.form == "rebuilt":
            return torch_npu.utils.storage._rebuild_npu_tensor, (*common, self.last)
        keys = "base_sizes_/2/3/ base_strides_/3/1/ storage_sizes_/1/1/16/16/ origin_format_/ND"
        metadata = dict.fromkeys([*keys.split(), "npu_format_/FRACTAL_NZ"], True)
        return torch._utils._rebuild_tensor_v2, (*common, metadata)


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("form", ["tagged", "rebuilt"])
@pytest.mark.parametrize(
    ("map_location", "device"),
    [
        (None, "npu:0"),
        ("cpu", "cpu"),
        ("npu", "npu:0"),
        ("npu:1", "npu:1"),
        ("meta", "meta"),
        (torch.device("cpu"), "cpu"),
        (torch.device("npu:1"), "npu:1"),
        ({"npu:0": "npu:1"}, "npu:1"),
        ({"npu:0": "cpu"}, "cpu"),
        ({"npu:1": "cpu"}, "npu:0"),
        (lambda storage, _: storage, "cpu"),
        (lambda storage, _: storage.npu(1), "npu:1"),
        (lambda storage, tag: storage.npu(1) if tag == "npu:0" else None, "npu:1"),
        (lambda *_: None, "npu:0"),
    ],
)
def test_ascends_files_load(form, map_location, device):
    loaded = serialization.load(saved(AscendTensor(form)), map_location, weights_only=True)
    assert loaded.device == torch.device(device)
    assert loaded.is_leaf and loaded.requires_grad and loaded.shape == (2, 3)
    assert loaded.is_meta or loaded.tolist() == VALUES.tolist()
    assert not loaded.is_npu or get_npu_format(loaded) == Format.FRACTAL_NZ


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(("map_location", "device"), [(None, "npu:1"), ("cpu", "cpu")])
def test_rebuilt_tensors_go_to_the_current_device(zipped, map_location, device):
    file = saved([AscendTensor("rebuilt", True), VALUES], _use_new_zipfile_serialization=zipped)
    # Later versions of PyTorch refuse weights_only for the old format.
    weights_only = zipped or torch.__version__ < "2.12"
    with torch.npu.device(1):
        loaded, plain = torch.load(file, map_location, weights_only=weights_only)
    assert (loaded.device, loaded.tolist()) == (torch.device(device), VALUES.tolist())
    assert plain.is_cpu


def test_rebuilt_tensors_come_through_plain_pickle_and_mmap(tmp_path):
    torch.save(AscendTensor("rebuilt"), tmp_path / "file")
    by_pickle = pickle.loads(pickle.dumps(AscendTensor("rebuilt")))
    for loaded in (by_pickle, torch.load(tmp_path / "file", mmap=True)):
        assert loaded.is_npu and loaded.tolist() == VALUES.tolist()


def checkpoint():
    """What checkpoint-0.1.pt holds. Files that users have must keep loading: never rewrite it."""
    base = torch.arange(12.0, device="npu").view(3, 4)
    return {
        "base": base,
        "column": base[:, 1],
        "parameter": torch.nn.Parameter(base.bfloat16()),
        "fractal": torch_npu.npu_format_cast(base.half(), Format.FRACTAL_NZ),
        "float8": base.cpu().to(torch.float8_e4m3fn).npu(),
        "empty": torch.empty(0, 2, device="npu"),
        "host": torch.tensor([True, False]),
        "step": 7,
    }


def check(loaded, on=None):
    expected = checkpoint()
    assert loaded.pop("step") == expected.pop("step")
    assert list(loaded) == list(expected)
    for name, tensor in expected.items():
        ours = loaded[name]
        assert (type(ours), ours.dtype, ours.stride()) == (
            type(tensor),
            tensor.dtype,
            tensor.stride(),
        )
        assert ours.device == (on or tensor.device)
        assert ours.cpu().float().tolist() == tensor.cpu().float().tolist()
    assert loaded["column"].data_ptr() == loaded["base"].data_ptr() + 4
    assert on or get_npu_format(loaded["fractal"]) == Format.FRACTAL_NZ


@pytest.mark.parametrize("on", [None, torch.device("cpu")])
def test_the_first_releases_checkpoint_loads(on):
    check(torch.load(ROOT / "tests/vectors/checkpoint-0.1.pt", on, weights_only=True), on)


@pytest.mark.parametrize("mmap", [False, True])
def test_save_async_writes_what_save_does(tmp_path, mmap):
    save_async(checkpoint(), tmp_path / "file")
    _background_writer.wait()
    check(torch.load(tmp_path / "file", weights_only=True, mmap=mmap))


@pytest.mark.parametrize("elements", [10, 100_000])
@pytest.mark.parametrize("kept", [0.02, 0.5, 0.9, 0.999])
def test_a_truncated_checkpoint_says_so(tmp_path, elements, kept):
    whole = saved(torch.ones(elements, device="npu")).getvalue()
    (path := tmp_path / "cut.pt").write_bytes(cut := whole[: int(len(whole) * kept)])
    with pytest.raises(RuntimeError, match=r"cut\.pt is truncated"):
        torch.load(path)
    with pytest.raises(RuntimeError, match="is truncated"):
        torch.load(io.BytesIO(cut))


@pytest.mark.parametrize("rank", [2, 4, 5])
def test_default_formats_survive(rank):
    x = torch.ones([2] * rank, device="npu")
    assert get_npu_format(torch.load(saved(x))) == get_npu_format(x)


def metadata_of(tensor):
    *_, metadata = tensor.__reduce_ex__(2)[1]
    return dict(key.split("/", 1) for key in metadata)


@pytest.mark.parametrize(
    ("shape", "name", "view", "sizes", "strides", "origin"),
    [
        ((2, 3), "FRACTAL_NZ", lambda x: x, "2/3/", "3/1/", "ND"),
        ((2, 3), "FRACTAL_NZ", lambda x: x.t()[1], "2/3/", "3/1/", "ND"),
        ((2, 3, 4, 5), "NC1HWC0", lambda x: x, "2/3/4/5/", "60/20/5/1/", "NCHW"),
        ((1, 2, 1, 2, 3), "FRACTAL_Z_3D", lambda x: x, "1/2/1/2/3/", "12/6/6/3/1/", "NCDHW"),
        ((2, 3, 4, 5), "NCHW", lambda x: x, "2/3/4/5/", "60/20/5/1/", "NCHW"),
        ((2, 3, 4, 5), "NCHW", lambda x: x[1], "1/1/1/120/", "120/120/120/1/", "NCHW"),
    ],
)
def test_files_describe_the_whole_storage_as_ascend_does(shape, name, view, sizes, strides, origin):
    x = torch.randn(shape).half().npu()
    x = view(x if name == "NCHW" else stored_values.in_format(x, Format[name]))
    assert metadata_of(x) == {
        "base_sizes_": sizes,
        "base_strides_": strides,
        "storage_sizes_": sizes,
        "origin_format_": origin,
        "npu_format_": name,
    }
    for zipped in (True, False):
        loaded = torch.load(saved(x, _use_new_zipfile_serialization=zipped), weights_only=zipped)
        assert loaded.cpu().equal(x.cpu()) and get_npu_format(loaded) == Format[name]


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    ("map_location", "device"),
    [(None, "npu:1"), ("cpu", "cpu"), ({"npu:1": "npu:0"}, "npu:0"), (lambda s, _: s, "cpu")],
)
def test_sparse_tensors_survive(zipped, map_location, device):
    forms = stored_values.sparse_forms(dense := torch.arange(8.0).view(2, 4))
    forms["repeats"] = torch.sparse_coo_tensor([[0, 0], [1, 1]], [1.0, 2.0], (2, 4))
    forms["nothing"] = (dense * 0).to_sparse()
    ours = {
        name: tensor.to("npu:1").requires_grad_(name == "coo") for name, tensor in forms.items()
    }
    file = saved(ours, _use_new_zipfile_serialization=zipped)
    with torch.sparse.check_sparse_tensor_invariants():
        loaded = torch.load(file, map_location, weights_only=zipped)
    for name, tensor in loaded.items():
        assert (tensor.device, tensor.layout) == (torch.device(device), forms[name].layout)
        assert tensor.detach().cpu().to_dense().equal(forms[name].to_dense())
        assert tensor.requires_grad == (name == "coo")
    assert loaded["coo"].is_coalesced() and not loaded["repeats"].is_coalesced()


def test_plain_pytorch_loads_our_sparse_tensors(tmp_path):
    torch.save(VALUES.to_sparse().npu(), tmp_path / "file", _use_new_zipfile_serialization=False)
    code = "import sys, torch; x = torch.load(sys.argv[1], 'cpu', weights_only=False)\n"
    code += "print(x.to_dense().tolist())"
    done = run_process("-c", code, tmp_path / "file", TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert done.stdout.strip() == str(VALUES.tolist())


@pytest.mark.parametrize("on", [None, "cpu"])
@pytest.mark.parametrize("name", ["zip", "legacy", "async"])
def test_an_earlier_releases_tensors_load_whole(name, on):
    loaded = torch.load(RELEASE / f"{name}.pt", on, weights_only=name != "legacy")
    expected = stored_values.tensors()
    assert list(loaded) == list(expected)
    for key, tensor in expected.items():
        assert (type(loaded[key]), loaded[key].device) == (
            type(tensor),
            torch.device(on or tensor.device),
        )
        torch.testing.assert_close(loaded[key].cpu(), tensor.cpu(), rtol=0, atol=0)
    assert loaded["column"].data_ptr() == loaded["base"].data_ptr() + 4
    formats = [
        get_npu_format(loaded[key]).name for key in ("image", "fractal", "channels") if not on
    ]
    assert on or formats == ["NCHW", "FRACTAL_NZ", "NC1HWC0"]


@pytest.mark.parametrize("on", [None, "cpu"])
@pytest.mark.parametrize("name", ["zip", "legacy"])
def test_an_earlier_releases_hifloat8_loads_whole(name, on):
    loaded = torch.load(RELEASE / f"hifloat8-{name}.pt", on, weights_only=False)
    assert (type(loaded), loaded.dtype) == (torch_npu.HiFloat8Tensor, torch.half)
    assert loaded.tolist() == [[0.09375, 16], [-3, 1024]]


@pytest.mark.parametrize(("name", "options"), stored_values.OPTIMIZERS.items())
def test_training_resumes_from_an_earlier_releases_optimizer(name, options):
    params, state = torch.load(RELEASE / "optimizers.pt")[name]
    resumed = getattr(torch_npu.optim, f"NpuFused{name}")(params, lr=1)
    resumed.load_state_dict(state)
    stored_values.train(resumed, range(2, 4))
    expected = stored_values.parameters("cpu")
    stored_values.train(getattr(torch.optim, name)(expected, **options), range(4))
    torch.testing.assert_close([param.cpu() for param in params], expected)


def test_an_earlier_releases_report_renders_whole():
    report = json.loads((RELEASE / "report.json").read_text())
    kinds = [finding["id"] for finding in report["findings"]]
    assert set(kinds) == {"stream-race", "pending-download", "max-rank", "cpu-fallback"}
    for text in (terminal.render(report), page.render(report)):
        assert all(kind in text for kind in kinds)
        assert "torch.hypot(x, x)" in text and "of 64.0 GiB" in text
