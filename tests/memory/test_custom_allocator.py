import ctypes
import subprocess
from pathlib import Path

import pytest
import torch
from acl_library import cann_home

import torch_npu
from support import held_back, host_only, run_python


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path, home = tmp_path_factory.mktemp("allocator") / "allocator.so", cann_home()
    link = f"-L{home}/lib64", f"-Wl,-rpath,{home}/lib64", "-lascendcl"
    source = f"-I{home}/include", Path(__file__).with_name("allocator.c")
    subprocess.run(["cc", "-shared", "-fPIC", *source, *link, "-o", path], check=True)
    return str(path)


def counts(library):
    return [
        ctypes.c_long.in_dll(ctypes.CDLL(library), name).value for name in ("allocated", "freed")
    ]


def test_a_pool_takes_its_memory_from_the_library(library):
    allocator = torch.npu.NPUPluggableAllocator(library, "counted_malloc", "counted_free")
    pool = torch.npu.MemPool(allocator.allocator())
    with torch.npu.use_mem_pool(pool):
        x = torch.empty(100, device="npu").fill_(2)
        torch.empty(7, device="npu:1")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**20, device="npu")
    torch.empty(7, device="npu")
    assert x.data_ptr() == ctypes.c_void_p.in_dll(ctypes.CDLL(library), "latest").value
    assert counts(library) == [400, 0]

    torch.npu.synchronize()
    with torch.npu.stream(torch.npu.Stream()):
        torch.npu._sleep(50_000_000)
        y = x * 3
    del x
    torch.npu.empty_cache()
    torch.npu.synchronize()
    assert counts(library) == [400, 400] and y.sum().item() == 600
    with pytest.raises(RuntimeError, match="already initialized"):
        torch.npu.change_current_allocator(allocator)


def test_a_process_trains_on_the_librarys_memory(library):
    code = f"""
        import ctypes
        allocator = torch.npu.NPUPluggableAllocator({library!r}, "counted_malloc", "counted_free")
        torch.npu.change_current_allocator(allocator)
        weight = torch.ones(8, 8).npu().requires_grad_()
        for _ in range(20):
            torch_npu.npu_swiglu(torch.ones(4, 8).npu() @ weight).sum().backward()
        assert weight.grad.min() > 0
        library = ctypes.CDLL({library!r})
        taken, freed = (ctypes.c_long.in_dll(library, name) for name in ("allocated", "freed"))
        assert taken.value > 20 * 128 and taken.value - freed.value < 2000
    """
    run_python(code)


def test_bad_allocators_are_refused(library):
    with pytest.raises(AttributeError, match="missing"):
        torch.npu.NPUPluggableAllocator(library, "missing", "counted_free")
    with pytest.raises(TypeError, match="allocator must come from"):
        torch.npu.MemPool(library)


@host_only
@pytest.mark.parametrize("erased", [False, True])
def test_an_erased_stream_does_not_hold_a_block_back(erased):
    x, side = torch.empty(2**20, device="npu"), torch.npu.Stream()
    with held_back(side):
        x.record_stream(side)
        if erased:
            torch_npu.erase_stream(x, side)
        before = torch.npu.memory_stats()["active.all.current"]
        del x
        assert before - torch.npu.memory_stats()["active.all.current"] == erased


def test_erase_stream_checks_its_arguments():
    with pytest.raises(TypeError, match="stream should be Stream"):
        torch_npu.erase_stream(torch.ones(1).npu(), 0)
    with pytest.raises(RuntimeError, match="must be on the npu device"):
        torch_npu.erase_stream(torch.ones(1), torch.npu.Stream())


@pytest.mark.parametrize("counted", [False, True])
def test_requests_beyond_the_fraction_are_counted_if_asked(counted):
    configure = torch_npu._C._npu_npuCachingAllocator_set_allocator_settings
    torch.npu.reset_accumulated_memory_stats()
    configure(f"throw_on_npumalloc_oom:{counted},per_process_memory_fraction:0.000001")
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**20, device="npu")
    finally:
        configure("")
    assert torch.npu.memory_stats()["num_oom_rejections"] == counted
    torch.npu.reset_accumulated_memory_stats()
