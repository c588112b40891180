from pathlib import Path

from support import run_process


def test_a_cuda_program_runs_on_npu():
    program = Path(__file__).with_name("cuda_program.py")
    arguments = "-m", "pytest", "-q", "-p", "no:cacheprovider", program
    assert "11 passed" in run_process(*arguments, TORCH_TRANSFER_TO_NPU=1).stdout
