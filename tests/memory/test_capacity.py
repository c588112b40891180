"""What a device reports, and what that costs the machine."""

import ctypes
import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_npu
from support import held_back, host_only, run_process, run_python

MIB = 1 << 20


def resident(tensor):
    """How many of its bytes the system backs."""
    start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    states = bytearray(tensor.nbytes // mmap.PAGESIZE)
    buffer = (ctypes.c_char * len(states)).from_buffer(states)
    torch.npu.synchronize()
    length = ctypes.c_size_t(len(states) * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(start), length, buffer) == 0
    return sum(state & 1 for state in states) * mmap.PAGESIZE


@host_only
@pytest.mark.parametrize(
    "make",
    [
        lambda size: torch.zeros(size, device="npu"),
        lambda size: torch.full((size // 2, 2), 0, dtype=torch.int32, device="npu"),
        lambda size: torch.empty(2, size // 2, device="npu").t().zero_(),
    ],
)
def test_zeros_cost_nothing_until_they_are_written(make):
    torch.npu.empty_cache()
    if resident(torch.empty(64 * MIB, device="npu")) > 8 * MIB:
        pytest.skip("this system calls every page resident")
    zeros = make(64 * MIB + 6)
    assert resident(zeros) <= 8 * MIB
    zeros[:1] = 1
    assert resident(zeros) <= 16 * MIB
    assert zeros.count_nonzero().item() == zeros[:1].numel()


@given(st.integers(0, 9000), st.integers(0, 9000), st.integers(0, 12), st.integers(0, 12))
def test_zeroing_clears_exactly_the_view(before, after, first_written, last_written):
    torch.npu.empty_cache()
    whole = torch.empty(12 * MIB, dtype=torch.uint8, device="npu")
    for part in whole[:9100], whole[-9100:], whole[first_written * MIB : last_written * MIB]:
        part.fill_(7)
    end = len(whole) - after
    whole[before:end].zero_()
    assert not whole[before:end].any()
    assert whole[:before].eq(7).all() and whole[end:].eq(7).all()


def test_large_fills_keep_signs_gaps_and_order():
    x = torch.ones(2, MIB, device="npu")
    assert x.clone().fill_(-0.0).signbit().all()
    x.view(-1)[::2].zero_()
    assert x.sum().item() == MIB
    with held_back():
        doubled = x * 2
        x.zero_()
    assert doubled.sum().item() == 2 * MIB and not x.any()

    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        x.zero_()
    assert x.add_(1).all()
    graph.replay()
    assert not x.any()


@host_only
def test_zeroing_reaches_memory_that_is_shared():
    x = torch.ones(4 * MIB, device="npu")
    rebuild, arguments = torch_npu.multiprocessing.reductions._npu_reduce_tensor(x)
    received = rebuild(*arguments)
    x.zero_()
    assert not x.any() and not received.any()


def test_the_setting_is_what_a_device_reports_and_has():
    code = """
        import acl, pytest
        assert torch.npu.get_device_properties(1).total_memory == 3 << 29
        assert torch.npu.mem_get_info()[1] == acl.rt.get_mem_info(1)[1] == 3 << 29
        assert acl.rt.malloc(1 << 31, 0)[1] != 0
        with pytest.raises(torch.OutOfMemoryError, match="1.50 GiB total.*ANYNPU_MEMORY"):
            torch.empty(1 << 29, device="npu")
    """
    run_python(code, ANYNPU_MEMORY=" 1.5 GiB")


@host_only
def test_a_device_can_have_the_chips_memory_on_a_smaller_machine():
    code = """
        import resource
        assert torch.npu.mem_get_info() == (64 << 30, 64 << 30)
        caches = [torch.zeros(1 << 30, dtype=torch.int8, device="npu") for _ in range(60)]
        assert caches[-1][-100:].add_(1).sum().item() == 100
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 16 << 20
    """
    run_python(code, ANYNPU_MEMORY="1t")


def test_sizes_as_people_write_them():
    code = "import acl; print(acl.rt.set_device(0), acl.rt.get_mem_info(1)[1])"
    for text in ["512MiB", "512 mb", "0.5G", "536870912", "524288k"]:
        assert run_process("-c", code, ANYNPU_MEMORY=text).stdout == f"0 {512 * MIB}\n"
    code = "import acl; assert acl.rt.set_device(0) != 0; print(acl.get_recent_err_msg())"
    for text in ["8", "lots", "-1G", "4GiBs", "nan", "1e30G", "G"]:
        assert f"ANYNPU_MEMORY='{text}'" in run_process("-c", code, ANYNPU_MEMORY=text).stdout


def test_swapped_memory_is_the_devices_but_takes_none_of_it():
    ones = torch.ones(300, 1000, dtype=torch.half, device="npu:1")
    before = torch.npu.memory_allocated(1)
    swapped = torch_npu.empty_with_swapped_memory([300, 1000], dtype=torch.half, device="npu:1")
    assert torch.npu.memory_allocated(1) == before
    assert (swapped.device, swapped.dtype, swapped.shape) == (ones.device, ones.dtype, ones.shape)
    with torch.npu.device(1), torch.npu.stream(torch.npu.Stream()):
        torch.npu.synchronize()
        ones.mul_(swapped.fill_(1.5).mul_(2))
        del swapped
        assert ones.cpu().eq(3).all()
    assert torch_npu.empty_with_swapped_memory([0, 3]).shape == (0, 3)
    with pytest.raises(RuntimeError, match="negative"):
        torch_npu.empty_with_swapped_memory([-1])
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        torch_npu.empty_with_swapped_memory([1 << 50])
