"""What is decided once for a process: settings, autoload, CUDA's visibility and forks."""

import pytest
import torch

from support import ENGINE, cuda_only, host_only, run_process, run_python
from torch_npu import _hidden_cuda


@pytest.mark.parametrize(
    ("variable", "value", "valid"),
    [
        ("ANYNPU_ENGINE", "gpu", "auto, host, cpu, cuda"),
        ("ANYNPU_DEVICES", "17", "1 to 16"),
        ("ANYNPU_CHIP", "A9", "A2, A3, 950, 310P, Ascend910PremiumA"),
        ("ANYNPU_RULES", "enforced", "enforce, warn, off"),
    ],
)
def test_a_misspelt_setting_lists_the_valid_ones(variable, value, valid):
    done = run_python("", check=False, **{variable: value})
    assert f"{variable}='{value}' is not valid. Use one of: {valid}" in done.stderr


def test_case_and_spaces_do_not_matter():
    code = """
        print(torch_npu._C._engine_name(), torch.npu.device_count(), torch.npu.get_device_name())
        print(torch.npu.get_soc_version(), torch.npu.is_bf16_supported())
        print(torch.npu.utils.is_support_inf_nan(), len(torch.npu.get_amp_supported_dtype()))
        assert torch.ones(2, pin_memory=True).is_pinned()
    """
    done = run_python(code, ANYNPU_ENGINE=" CPU ", ANYNPU_DEVICES=" 3", ANYNPU_CHIP="310p ")
    assert done.stdout.split() == ["host", "3", "Ascend310P3", "202", "False", "False", "2"]


def test_cuda_cannot_be_forced_without_a_gpu():
    done = run_python("", check=False, ANYNPU_ENGINE="cuda", CUDA_VISIBLE_DEVICES="")
    assert "ANYNPU_ENGINE=cuda cannot be used: no NVIDIA GPU is visible" in done.stderr


def test_visible_devices_are_read_until_initialisation():
    code = """
        import os
        assert torch.npu.device_count() == 4
        for text, count in {"1,3": 2, "": 0, "2,1": 0, "1,1": 0, "0,9,2": 1, "0,1;2": 2}.items():
            os.environ["ASCEND_RT_VISIBLE_DEVICES"] = text
            assert (torch.npu.device_count(), torch.npu.is_available()) == (count, count > 0), text
        assert torch.ones(1, device="npu:1").item() == 1
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0"
        assert torch.npu.device_count() == 2
    """
    run_python(code, ANYNPU_ENGINE="host", ANYNPU_DEVICES=None, LOCAL_WORLD_SIZE=4)


def test_autoload_needs_no_gpu_or_a_setting():
    code = "import torch; print(hasattr(torch, 'npu'), torch.cuda.is_initialized())"
    without_gpu = run_process("-c", code, ANYNPU_ENGINE=None, CUDA_VISIBLE_DEVICES="")
    assert without_gpu.stdout.split() == ["True", "False"]
    assert run_process("-c", code, TORCH_DEVICE_BACKEND_AUTOLOAD=0).stdout.split()[0] == "False"


@cuda_only
def test_autoload_leaves_a_gpu_to_cuda_programs():
    code = """if True:
        import torch
        assert not hasattr(torch, "npu")
        torch.ones(1, device="cuda", requires_grad=True).sum().backward()
    """
    run_process("-c", code, ANYNPU_ENGINE=None)
    run_process("-c", "import torch; assert torch.npu.is_available()", ANYNPU_ENGINE="cuda")


def test_importing_is_light_and_lazy():
    run_python("""
        import sys, torch.npu.amp
        assert torch.npu.amp is torch_npu.npu.amp
        assert not {"torch._dynamo", "torch._inductor"} & set(sys.modules)
        calls = []
        torch.npu._lazy_call(lambda: calls.append(1))
        torch.manual_seed(5)
        assert not (calls or torch.npu.is_initialized() or torch.npu._initialized)
        torch.ones(1, device="npu")
        assert calls and torch.npu._initialized and torch.npu.initial_seed() == 5
    """)


def test_cuda_is_hidden_from_all_but_pytorch():
    assert (torch.cuda.is_available(), torch.cuda.device_count()) == (False, 0)
    query = _hidden_cuda._only_for_pytorch(lambda: True, False)
    for caller, answer in {
        "torch._inductor": True,
        "triton.runtime": True,
        "torchvision": False,
    }.items():
        assert eval("query()", {"__name__": caller, "query": query}) is answer
    assert (
        eval("torch.cuda.is_available()", {"__name__": "torch", "torch": torch}) or ENGINE == "host"
    )


def test_compiled_code_sees_no_cuda_either():
    traced = torch.compile(lambda x: x + torch.cuda.is_available(), backend="eager", fullgraph=True)
    assert traced(torch.zeros(1)).item() == 0


def test_another_torch_is_refused_before_native_code_loads():
    code = "import torch; torch.__version__ = '9.0.0'; import torch_npu"
    done = run_process("-c", code, check=False, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert "but found 9.0.0" in done.stderr
    assert "pip install" in done.stderr


def test_dying_without_a_code_prints_one():
    assert "ERR99999 UNKNOWN" in run_python("1 / 0", check=False).stdout


FORK = """
    import os, sys
    def in_child(function):
        if (pid := os.fork()) == 0:
            try:
                print(function(), flush=True)
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    use = lambda: (torch.ones(2, device="npu") + 1).tolist()
"""


def test_a_child_can_use_the_device_only_if_its_parent_has_not():
    lines = run_python(FORK + """
    torch.manual_seed(torch.npu.device_count())
    in_child(use)
    use()
    in_child(use)
    """).stdout.splitlines()  # fmt: skip
    assert lines[0] == "[2.0, 2.0]"
    assert "Cannot re-initialize NPU in forked subprocess" in lines[1]
    assert "'spawn'" in lines[1]


# By whether upstream initialises the device in them.
INITIALISING = """
    get_soc_version() is_bf16_supported() get_amp_supported_dtype() is_jit_compile_false()
    utils.is_support_inf_nan() get_device_name() get_device_properties(0) current_device()
    set_device(0) synchronize() ipc_collect() current_stream(0) default_stream(0) Stream()
    get_rng_state(0) get_rng_state_all() initial_seed() mem_get_info(0) utilization(0) MemPool()
    get_per_process_memory_fraction(0) get_device_limit(0) init_dump() set_op_timeout_ms(1)
""".split()  # noqa: SIM905
OTHERS = """
    is_available() device_count() get_device_name(0) manual_seed(1) manual_seed_all(1) seed()
    memory_allocated() empty_cache() is_initialized() set_compile_mode(False) Event()
""".split()  # noqa: SIM905


def test_the_calls_that_initialise_the_device():
    lines = run_python(FORK + f"""
    def initialises(call):
        eval("torch.npu." + call)
        return torch.npu.is_initialized()
    for call in {INITIALISING + OTHERS}:
        in_child(lambda: f"{{call}} {{initialises(call)}}")
    use()
    for call in {INITIALISING}:
        in_child(lambda: f"{{call}} works after a fork: {{initialises(call)}}")
    """).stdout.splitlines()  # fmt: skip
    expected = [f"{call} {call in INITIALISING}" for call in INITIALISING + OTHERS]
    assert lines[: len(expected)] == expected
    assert not [line for line in lines if "works after a fork" in line]
    assert sum("Cannot re-initialize NPU" in line for line in lines) == len(INITIALISING)


@host_only
def test_without_rules_a_child_gets_working_streams_and_hears_of_lost_work():
    lines = run_python(FORK + """
    stream = torch.npu.Stream()
    torch.npu.set_stream(stream)
    use()
    in_child(use)
    torch.npu._sleep(10**12)
    in_child(use)
    """, ANYNPU_RULES="off").stdout.splitlines()  # fmt: skip
    assert lines[0] == "[2.0, 2.0]"
    assert "pending at fork()" in lines[1]


def test_another_torch_is_refused_with_the_remedy():
    code = "import torch; torch.__version__ = '2.99.0'; import torch_npu"
    done = run_process("-c", code, check=False, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert "but found 2.99.0" in done.stderr and "pip install --force-reinstall" in done.stderr
