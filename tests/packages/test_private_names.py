"""What clients use of Ascend's package beyond its public names."""

import os
import platform
from pathlib import Path

import pytest
import torch

import torch_npu
from support import run_process, run_python
from torch_npu.op_plugin.atb._atb_ops import _register_atb_extensions
from torch_npu.utils import patch_getenv


def test_atb():
    _register_atb_extensions()
    assert torch_npu.atb._npu_paged_attention is torch.ops.atb._npu_paged_attention
    with pytest.raises(AttributeError, match="does not implement"):
        torch_npu.atb.npu_rms_norm()


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_matmul_add_fp32(dtype):
    x, weight = torch.randn(70, 48).to(dtype), torch.randn(70, 20).to(dtype)
    start = torch.randn(24, 20)
    total = start.npu()
    torch_npu._npu_matmul_add_fp32(x.npu()[:, ::2], weight.npu(), total)
    expected = start + x[:, ::2].double().T @ weight.double()
    torch.testing.assert_close(total.cpu().double(), expected, rtol=1e-5, atol=1e-5)


def test_torch_accelerator_may_point_at_torch_npu(monkeypatch):
    names = [name for name in torch.accelerator.memory.__all__ if hasattr(torch.npu, name)]
    names += ["synchronize", "device_count", "is_available", "current_stream"]
    functions = {name: getattr(torch.npu, name) for name in names}
    functions["get_memory_info"] = torch.npu.mem_get_info
    functions["current_device_index"] = torch.npu.current_device
    for name, function in functions.items():
        monkeypatch.setattr(torch.accelerator, name, function)
    torch.empty(64 << 20, device="npu")
    reserved = torch.npu.memory_reserved()
    for name in functions:
        getattr(torch.accelerator, name)()
    assert torch.npu.memory_reserved() < reserved


def test_a_host_function_runs_in_order_and_at_each_replay():
    x, staged = torch.zeros(4, device="npu"), torch.zeros(4).pin_memory()
    stream, seen = torch.npu.Stream(), []

    def step():
        staged.copy_(x.add_(1), non_blocking=True)
        torch.npu._launch_host_func(stream, lambda out: out.append(staged.mul_(2)[0].item()), seen)
        x.copy_(staged, non_blocking=True)

    with pytest.raises(RuntimeError, match="_subscribe_report"):
        torch.npu._launch_host_func(stream, print, None)
    torch.npu._subscribe_report(stream)
    torch.npu.synchronize()
    with torch.npu.stream(stream):
        step()
    with torch.npu.graph(graph := torch.npu.NPUGraph(), stream=stream):
        step()
    assert seen == [2]
    graph.replay()
    graph.replay()
    torch.npu._unsubscribe_report(stream)
    assert x[0].item() == 14 and seen == [2, 6, 14]


def test_handles_pools_and_recovery():
    x = torch.ones(4, device="npu")
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        torch.npu.graph_task_group_begin(stream := torch.npu.current_stream())
        y = x + 1
        handle = torch.npu.graph_task_group_end(stream)
    assert isinstance(handle, torch_npu._C._NPUTaskGroupHandle)
    torch_npu._C._npu_releasePool(0, graph.pool())
    graph.replay()
    torch.npu._recovery.update_npu_tensor_to_safe(y)
    assert torch.npu._recovery.check_npu_tensor_is_safe(y) and y.tolist() == [2] * 4
    with pytest.raises(NotImplementedError, match="hardware"):
        torch.npu._get_uce_addr()
    assert torch_npu._C._npu_get_soc_version() == torch.npu.get_soc_version()
    assert torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options().op_timeout.seconds == 10


def test_the_environment_is_read_as_it_is(caplog):
    assert patch_getenv._orig_environ_get == os.environ.get
    with caplog.at_level("INFO", "torch_npu.env"):
        for _ in range(2):
            patch_getenv._log_once("NAME", "value")
    assert caplog.messages == ["NAME is 'value'"]


def test_patches_and_the_home_that_libraries_expect():
    code = """
        import os
        torch_npu._apply_all_patches()
        torch_npu._apply_patches([["profiler.profile", torch_npu.profiler.profile]])
        assert torch.profiler.profile is torch_npu.profiler.profile
        print(os.environ["ASCEND_HOME_PATH"])
    """
    home = Path(run_python(code, ASCEND_HOME_PATH=None).stdout.strip())
    info = home / f"{platform.machine()}-linux/ascend_toolkit_install.info"
    assert "version=9.1.0" in info.read_text().splitlines()
    assert run_python(code, ASCEND_HOME_PATH="/own").stdout == "/own\n"


def test_npu_smi_answers_for_a_board_that_a_launcher_would_add():
    code = "from anynpu._smi import main; main('info -t board -i 1'.split())"
    assert "Software Version" in run_process("-c", code, ANYNPU_DEVICES=None).stdout
