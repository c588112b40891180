import warnings

import pytest
import torch

import torch_npu
from support import cuda_only, run_python
from torch_npu import _warnings

pytestmark = pytest.mark.filterwarnings("ignore:.*has no effect under anynpu")


def test_options_are_checked_before_any_is_stored():
    torch.npu.set_option({"ACL_OP_DEBUG_LEVEL": 3})
    for options, error in [
        ([], TypeError),
        ({"ACL_OP_DEBUG_LEVEL": 1, "NO_SUCH_KEY": 1}, RuntimeError),
        ({"ACL_OP_DEBUG_LEVEL": 1, "ACL_AICORE_NUM": 33}, ValueError),
    ]:
        with pytest.raises(error):
            torch.npu.set_option(options)
    assert torch_npu._C._npu_getOption("ACL_OP_DEBUG_LEVEL") == b"3"
    assert torch_npu._C._npu_getOption("ACL_DEBUG_DIR") is None


def test_jit_compile_refuses_complex_tensors():
    assert torch.npu.is_jit_compile_false()
    torch.npu.set_compile_mode(jit_compile=True)
    try:
        assert not torch.npu.is_jit_compile_false()
        with pytest.raises(RuntimeError, match="jit_compile=True"):
            torch.zeros(1, dtype=torch.complex64, device="npu")
    finally:
        torch.npu.set_compile_mode(jit_compile=False)


@pytest.mark.parametrize(
    ("setter", "getter", "default"),
    [
        (torch.npu.set_mm_bmm_format_nd, torch.npu.get_mm_bmm_format_nd, True),
        (torch.npu.use_compatible_impl, torch.npu.are_compatible_impl_enabled, False),
        (torch.npu.set_autocast_enabled, torch.npu.is_autocast_enabled, False),
    ],
)
def test_flags(setter, getter, default):
    assert getter() is default
    for value in (not default, default):
        setter(value)
        assert getter() is value


def test_hf32_flags(monkeypatch):
    assert (torch.npu.matmul.allow_hf32, torch.npu.conv.allow_hf32) == (False, True)
    monkeypatch.setattr(torch.npu.aclnn, "allow_hf32", False)
    assert not torch.npu.conv.allow_hf32
    with pytest.raises(TypeError, match="must be a bool"):
        torch.npu.matmul.allow_hf32 = 1
    with pytest.raises(TypeError, match="CubeMathType"):
        torch.npu.matmul.cube_math_type = 2


def test_aclnn_flags_last_for_a_block():
    with torch.npu.aclnn.flags(allow_hf32=False):
        assert not (torch.npu.aclnn.allow_hf32 or torch.npu.conv.allow_hf32)
    assert torch.npu.aclnn.allow_hf32
    with pytest.warns(UserWarning, match="no version"):
        assert torch.npu.aclnn.backends.version() is None


@cuda_only
def test_hf32_is_tf32_on_a_gpu(monkeypatch):
    x = torch.randn(256, 256, device="npu")
    exact = x @ x
    monkeypatch.setattr(torch.npu.matmul, "allow_hf32", True)
    assert 1e-4 < (x @ x - exact).abs().max() < 0.1


def test_hardware_calls_warn_once_or_raise():
    _warnings.warn_no_effect.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.npu.set_aoe("folder")
        torch.npu.set_aoe("folder")
    assert [(w.filename, str(w.message)[:21]) for w in caught] == [
        (__file__, "set_aoe has no effect")
    ]
    with pytest.raises(NotImplementedError, match="stop_device needs Ascend hardware"):
        torch.npu.stop_device(0)
    with pytest.raises(NotImplementedError, match="obfuscation_finalize needs Ascend hardware"):
        torch_npu.obfuscation_finalize(torch.zeros(1))


def test_core_limits_are_read_back():
    stream = torch.npu.Stream(1)
    torch.npu.set_device_limit(1, cube_num=12)
    torch.npu.set_stream_limit(stream, vector_num=8)
    assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 12, "vector_core_num": 8}
    torch.npu.reset_stream_limit(stream)
    assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 12, "vector_core_num": 40}
    with pytest.raises(RuntimeError, match="only once"):
        torch.npu.set_device_limit(1, cube_num=10)
    for call in (torch.npu.set_device_limit, torch.npu.get_device_limit):
        for device in ("npu:0", None, False):
            with pytest.raises(TypeError, match="device must be an int"):
                call(device)
    with pytest.raises(ValueError, match="at most 20"):
        torch.npu.set_stream_limit(stream, cube_num=21)


def test_overflow_checks():
    check = torch.npu.utils.npu_check_overflow
    assert check(float("inf"))
    assert check(torch.tensor([1, float("nan")], device="npu"))
    assert not check(torch.full((4,), 60000.0, dtype=torch.float16, device="npu"))
    with pytest.raises(RuntimeError, match="inf/nan mode"):
        torch.npu.get_npu_overflow_flag()


def test_determinism_covers_a_stretch_in_both_passes():
    seen = []
    x = torch.ones(1, device="npu", requires_grad=True)
    inside = torch.npu.enable_deterministic_with_backward(x) * 2
    inside = inside * 3
    inside.grad_fn.register_hook(
        lambda *_: seen.append(torch.are_deterministic_algorithms_enabled())
    )
    seen.append(torch.are_deterministic_algorithms_enabled())
    torch.npu.disable_deterministic_with_backward(inside).sum().backward()
    assert (seen, x.grad.item()) == ([True, True], 6)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(("chip", "compiles"), [("310P", True), ("Ascend310B1", False)])
def test_the_chip_and_the_environment_give_the_defaults(chip, compiles):
    code = "print(torch.npu.is_jit_compile_false(), torch.npu.are_compatible_impl_enabled())"
    done = run_python(code, ANYNPU_CHIP=chip, TORCH_NPU_USE_COMPATIBLE_IMPL=1)
    assert done.stdout.split() == [str(not compiles), "True"]
