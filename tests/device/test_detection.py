"""What libraries look at to decide that they are on Ascend, and on which chip."""

import importlib.metadata

import pytest
import torch

import torch_npu
from support import run_process


def npu_smi(*arguments, check=True, **variables):
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="npu-smi")
    code = f"import sys, {script.module} as command; sys.exit(command.{script.attr}())"
    return run_process("-c", code, "info", *arguments, check=check, **variables)


def fields(text):
    pairs = (line.partition(":") for line in text.splitlines() if line)
    return {name.strip(): value.strip() for name, _, value in pairs}


def test_the_metadata_has_the_name_that_libraries_ask_for():
    assert importlib.metadata.version("torch-npu") == torch_npu.__version__


def test_cann_versions():
    version, at_least = torch_npu.utils.get_cann_version, torch_npu.npu.utils._is_gte_cann_version
    assert at_least("8.1.RC1") and at_least(version()) and not at_least("10.0.0")
    assert torch.version.cann == version() == version("RUNTIME") == "9.1.0"
    assert version("DRIVER") not in ("", version())
    assert version("cuda") == ""


def test_npu_smi_names_the_chip_and_says_that_it_is_emulated():
    text = npu_smi(ANYNPU_CHIP="Ascend910B4").stdout
    assert "Emulated by anynpu" in text and "| 1     910B4 " in text


def test_npu_smi_counts_every_device_on_its_first_line():
    text = npu_smi("-l", ANYNPU_DEVICES=3, ASCEND_RT_VISIBLE_DEVICES=1).stdout
    assert int(text.splitlines()[0].split(":")[1]) == text.count("NPU ID") == 3


@pytest.mark.parametrize("chip", ["Ascend910B3", "Ascend910_9382"])
def test_the_board_spells_the_soc_name(chip):
    board = fields(npu_smi("-t", "board", "-i", 1, "-c", 0, ANYNPU_CHIP=chip).stdout)
    if "Chip Type" in board:
        assert board["Chip Type"] + board["Chip Name"] == chip and "NPU Name" not in board
    else:
        assert f"{board['Chip Name']}_{board['NPU Name']}" == chip
    assert board["NPU ID"] == "1" and "anynpu" in board["Emulated by"]


def test_npu_smi_refuses_a_device_that_does_not_exist():
    done = npu_smi("-t", "board", "-i", 7, check=False)
    assert done.returncode == 1 and "got 7" in done.stderr and "Traceback" not in done.stderr
