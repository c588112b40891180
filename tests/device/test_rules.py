import pytest
import torch

from support import run_python


@pytest.mark.filterwarnings("ignore:Device do not support double")
def test_only_a_dtype_cast_to_float64_gives_float32():
    x = torch.ones(2, device="npu", requires_grad=True)
    assert x.double().dtype == x.to(torch.float64).dtype == x.int().double().dtype == torch.float32
    wide = torch.ones(2, dtype=torch.float64, device="npu")
    kept = [wide, wide.double(), wide.cpu().npu(), x.to("npu", torch.float64), x.type_as(wide)]
    assert {tensor.dtype for tensor in kept} == {torch.float64}
    x.half().double().sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_kernels_refuse_rank_9_and_views_do_not():
    view = torch.ones(2, device="npu").view([1] * 8 + [2]).transpose(0, 8)
    for call in (torch.sum, torch.Tensor.cpu, torch.Tensor.clone):
        with pytest.raises(RuntimeError, match=r"cannot be larger than 8 dimensions.*max-rank"):
            call(view)
    assert view.squeeze().tolist() == [1, 1]
    assert view[0].sum().item() == 1


@pytest.mark.parametrize(
    ("mode", "dtype", "warned"), [("enforce", "32", 1), ("warn", "64", 2), ("off", "64", 0)]
)
def test_the_modes(mode, dtype, warned):
    code = """
        import warnings
        x = torch.rand(2, device="npu")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            repr(x)
            scaler, weight = torch.npu.amp.GradScaler(), torch.nn.Parameter(x)
            scaler.scale(weight.sum()).backward()
            scaler.unscale_(torch.optim.SGD([weight]))
            assert not caught
            for _ in range(3):
                x.double()
                y = x.double()
        assert all(w.filename == "<string>" and "float64-cast" in str(w.message) for w in caught)
        print(y.dtype, len(caught))
    """
    assert run_python(code, ANYNPU_RULES=mode).stdout.split() == [
        f"torch.float{dtype}",
        str(warned),
    ]


def test_every_rank_warns():
    assert "UserWarning" in run_python("torch.npu.get_device_capability()", RANK=1).stderr
