import ctypes

import pytest
import torch
from torch.utils.data import DataLoader


def test_any_part_of_a_pinned_block_is_pinned():
    pinned = torch.arange(100.0).pin_memory()
    assert pinned.pin_memory() is pinned
    assert pinned[7:].is_pinned()
    assert torch.from_numpy(pinned.numpy()[7:]).is_pinned()
    assert torch.empty(3, pin_memory=True).is_pinned()
    assert not torch.ones(3).is_pinned()
    with pytest.raises(RuntimeError, match="CPU tensors can be pinned"):
        torch.empty(3, device="npu", pin_memory=True)


def test_blocks_are_counted_reused_and_released():
    torch.npu.init()
    torch.npu.synchronize()
    torch.npu.host_empty_cache()
    torch.npu.reset_peak_host_memory_stats()
    before = torch.npu.host_memory_stats()
    for _ in range(3):
        torch.empty(32 << 20, dtype=torch.uint8, pin_memory=True)
    after = torch.npu.host_memory_stats()
    assert after["num_host_alloc"] - before["num_host_alloc"] == 1
    assert after["allocated_bytes.current"] - before["allocated_bytes.current"] >= 32 << 20
    torch.npu.host_empty_cache()
    assert (
        torch.npu.host_memory_stats()["allocated_bytes.current"]
        == before["allocated_bytes.current"]
    )


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_pins_its_batches(workers):
    total = torch.zeros((), device="npu")
    for batch in DataLoader(torch.arange(20.0), batch_size=4, pin_memory=True, num_workers=workers):
        assert batch.is_pinned()
        total += batch.to("npu", non_blocking=True).sum()
    assert total.item() == 190


def test_registered_memory_counts_as_pinned():
    runtime, x = torch.npu.npurt(), torch.arange(4096.0)
    address = x.data_ptr()
    assert runtime.npuHostRegister(address, 0, 0) != 0
    assert runtime.npuHostRegister(address, x.nbytes, 0x10000000) == 0
    assert runtime.npuHostRegister(address + 4, 4, 0x10000000) != 0
    assert x.is_pinned()
    x.copy_(x.npu() * 2, non_blocking=True)
    torch.npu.synchronize()
    assert x[-1] == 8190
    assert [runtime.npuHostUnregister(one) == 0 for one in (address + 4, address, address)] == [
        False,
        True,
        False,
    ]
    assert not x.is_pinned()


def test_the_runtime_makes_raw_streams():
    runtime, handle = torch.npu.npurt(), ctypes.c_void_p()
    assert runtime.npuStreamCreate(ctypes.addressof(handle)) == 0
    with torch.npu.stream(torch.npu.ExternalStream(handle.value)):
        assert torch.ones(3).npu().sum().item() == 3
    assert runtime.npuStreamDestroy(handle.value) == 0
    assert 0 not in (runtime.npuStreamCreate(0), runtime.npuStreamDestroy(0))
