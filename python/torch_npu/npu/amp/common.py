from torch_npu.npu._devices import is_available


def amp_definitely_not_available() -> bool:
    return not is_available()
