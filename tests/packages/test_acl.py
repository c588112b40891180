"""pyACL."""

import pytest
import torch

import acl
from support import held_back, run_process

TO_DEVICE, TO_HOST = 1, 2

ALONE = """
import sys
import acl
from acl import rt

def ok(result):
    *values, status = result if isinstance(result, tuple) else (result,)
    assert status == 0, acl.get_recent_err_msg()
    return values[0] if values else None

ok(acl.init())
assert rt.malloc(64, 0)[1] != 0 and "aclrtSetDevice" in acl.get_recent_err_msg()
ok(rt.set_device(1))
assert (ok(rt.get_device()), ok(rt.get_device_count()), ok(rt.get_run_mode())) == (1, 2, 1)
assert acl.get_soc_name() == "Ascend910B3"
default, context = ok(rt.get_context()), ok(rt.create_context(0))
assert ok(rt.get_context()) == context != default
first, second = ok(rt.create_stream()), ok(rt.create_stream_with_config(0, 0))
start, end = ok(rt.create_event_with_flag(8)), ok(rt.create_event())

data = bytes(range(8))
device, host = ok(rt.malloc(16, 0)), ok(rt.malloc_host(16))
ok(rt.memset(device, 16, 255, 16))
ok(rt.memcpy(device, 16, acl.util.bytes_to_ptr(data), 8, 1))
ok(rt.record_event(start, first))
ok(rt.memset_async(device + 12, 4, 9, 4, first))
ok(rt.record_event(end, first))
ok(rt.stream_wait_event(second, end))
ok(rt.memcpy_async(host, 16, device, 16, 2, second))
ok(rt.synchronize_stream(second))
assert acl.util.ptr_to_bytes(host, 16) == data + bytes([255] * 4 + [9] * 4)

ok(rt.synchronize_event(end))
assert ok(rt.query_event_status(end)) == 1 and ok(rt.event_elapsed_time(start, end)) >= 0
ok(rt.reset_event(end, first))
ok(rt.synchronize_stream_with_timeout(first, -1))
ok(rt.synchronize_device())
for result in (rt.destroy_event(start), rt.destroy_event(end), rt.free(device), rt.free_host(host)):
    ok(result)
assert rt.free(device) != 0
ok(rt.destroy_stream(first))
ok(rt.destroy_context(context))
ok(rt.set_context(default))
ok(rt.reset_device(1))
ok(acl.finalize())
assert "torch" not in sys.modules
"""


def test_a_program_without_pytorch():
    run_process("-c", ALONE)


def test_tensors_and_streams_are_pytorchs():
    source, x = torch.arange(8.0), torch.ones(8, device="npu")
    assert acl.rt.memcpy(x.data_ptr(), 32, source.data_ptr(), 32, TO_DEVICE) == 0
    with held_back() as stream:
        x.add_(1)
        assert acl.rt.memset_async(x.data_ptr(), 32, 0, 8, stream.npu_stream) == 0
    assert acl.rt.memcpy(source.data_ptr(), 32, x.data_ptr(), 32, TO_HOST) == 0
    assert source.tolist() == [0, 0, 3, 4, 5, 6, 7, 8]
    free, total, status = acl.rt.get_mem_info(1)
    assert status == 0 and 0 < free <= total == torch.npu.mem_get_info()[1]


def test_bad_arguments():
    x = torch.ones(8, device="npu")
    assert acl.rt.memcpy(x.data_ptr(), 4, x.data_ptr(), 32, 3) != 0
    assert "destMax" in acl.get_recent_err_msg()
    with pytest.raises(OverflowError, match="aclrtSetDevice"):
        acl.rt.set_device(1 << 32)
    with pytest.raises(OverflowError, match="-1"):
        acl.rt.malloc(-1, 0)
    with pytest.raises(TypeError):
        acl.rt.free("0")
    with pytest.raises(TypeError, match="takes 2 arguments, got 1"):
        acl.rt.malloc(64)
    with pytest.raises(ValueError, match="address"):
        acl.util.ptr_to_bytes(0, 4)
