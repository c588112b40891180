from support import run_process

CHECKS = """
from verl.utils import device

assert device.is_npu_available and not device.is_cuda_available
assert (device.get_device_name(), device.get_nccl_backend()) == ("npu", "hccl")
hardware, driver, cann = device.get_npu_versions()
assert (hardware.name, driver, cann) == ("A2", "25.5.0", "9.1.0")
assert device.is_support_ipc()
"""


def test_the_device_and_its_versions_need_no_setting():
    run_process("-c", CHECKS, ANYNPU_DEVICES=None, ASCEND_HOME_PATH=None)
