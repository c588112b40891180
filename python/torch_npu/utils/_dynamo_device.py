"""The npu device as Dynamo and Inductor see it. Importing this registers it."""

from typing import Any

import torch
from torch._dynamo.device_interface import (
    DeviceInterface,
    caching_worker_current_devices,
    caching_worker_device_properties,
    register_interface_for_device,
)

from torch_npu import _C, npu
from torch_npu.npu import current_device
from torch_npu.npu import get_device_properties as get_device_properties_npu


class NpuInterface(DeviceInterface):
    device = npu.device
    Event = npu.Event
    Stream = npu.Stream

    class Worker(DeviceInterface.Worker):
        """For forked compile workers, which must not touch the device."""

        @staticmethod
        def set_device(device: int) -> None:
            caching_worker_current_devices["npu"] = device

        @staticmethod
        def current_device() -> int:
            cached = caching_worker_current_devices.get("npu")
            return current_device() if cached is None else cached

        @staticmethod
        def get_device_properties(device: torch.types.Device = None) -> Any:
            if isinstance(device, str | torch.device):
                named = torch.device(device)
                if named.type != "npu":
                    raise AssertionError(f"Expected a npu device, got {named}")
                device = named.index
            if "npu" not in caching_worker_device_properties:
                caching_worker_device_properties["npu"] = [
                    get_device_properties_npu(index) for index in range(npu.device_count())
                ]
            index = NpuInterface.Worker.current_device() if device is None else device
            return caching_worker_device_properties["npu"][index]

    current_device = staticmethod(npu.current_device)
    set_device = staticmethod(npu.set_device)
    exchange_device = staticmethod(npu._exchange_device)  # type: ignore[assignment]
    maybe_exchange_device = staticmethod(npu._maybe_exchange_device)  # type: ignore[assignment]
    device_count = staticmethod(npu.device_count)
    is_available = staticmethod(npu.is_available)
    stream = staticmethod(npu.stream)
    current_stream = staticmethod(npu.current_stream)
    set_stream = staticmethod(npu.set_stream)
    _set_stream_by_id = staticmethod(_C._npu_setStream)
    get_raw_stream = staticmethod(_C._npu_getCurrentRawStream)  # type: ignore[assignment]
    synchronize = staticmethod(npu.synchronize)
    memory_allocated = staticmethod(npu.memory_allocated)

    @staticmethod
    def get_compute_capability(device: torch.types.Device = None) -> str:
        return npu.get_device_name(device)

    @staticmethod
    def is_bf16_supported(including_emulation: bool = False) -> bool:
        return including_emulation or npu.is_bf16_supported()


for _name in ("npu", *(f"npu:{index}" for index in range(npu.device_count()))):
    register_interface_for_device(_name, NpuInterface)
