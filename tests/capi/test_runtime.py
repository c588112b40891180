"""Memory, streams and events. lifecycle.c covers what needs a process of its own."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from acl_device import DTYPES, acl_type

INVALID = 100000
TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
BIG = 32 << 20


def pinned(device, size):
    address = device.make(device.acl.aclrtMallocHost, device.acl.aclrtFreeHost, size)
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def make_event(device):
    return device.make(device.acl.aclrtCreateEvent, device.acl.aclrtDestroyEvent)


def is_complete(acl, event):
    status = ctypes.c_int(-1)
    acl.ok(acl.aclrtQueryEventStatus(event, ctypes.byref(status)))
    return status.value == acl.ACL_EVENT_RECORDED_STATUS_COMPLETE


def count_to(device, address, last):
    """Queue enough work that it is still pending when this returns."""
    for value in range(1, last + 1):
        device.acl.ok(device.acl.aclrtMemsetAsync(address, BIG, value, BIG, device.stream))


def test_facts(acl, acl_device):
    assert acl.aclrtGetSocName().startswith(b"Ascend")
    assert acl.get(acl.aclrtGetDeviceCount, c_type=ctypes.c_uint32) >= 1
    assert acl.get(acl.aclrtGetDevice, c_type=ctypes.c_int32) == 0
    assert acl.get(acl.aclrtGetRunMode, c_type=ctypes.c_int) == acl.ACL_HOST
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    acl_device.allocate(BIG)
    acl.ok(acl.aclrtGetMemInfo(acl.ACL_HBM_MEM, ctypes.byref(free), ctypes.byref(total)))
    assert free.value <= total.value - BIG


def test_type_helpers(acl):
    for dtype, (_, bits) in DTYPES.items():
        assert acl.aclDataTypeSize(acl_type(dtype)) == np.dtype(bits).itemsize
    assert acl.aclDataTypeSize(acl.ACL_DT_UNDEFINED) == acl.aclDataTypeSize(256) == 0
    for value in (0.0, -1.5, 0.1, 6e-8, 65504.0, float("inf")):
        assert acl.aclFloatToFloat16(value) == np.float16(value).view("u2")
        assert acl.aclFloat16ToFloat(acl.aclFloatToFloat16(value)) == np.float16(value)


@pytest.mark.parametrize("host", [False, True])
def test_allocation(acl, acl_device, host):
    pairs = [(acl.aclrtMalloc, acl.aclrtFree), (acl.aclrtMallocHost, acl.aclrtFreeHost)]
    (malloc, free), (_, other_free) = reversed(pairs) if host else pairs
    policy, result = () if host else (0,), ctypes.byref(ctypes.c_void_p())
    acl.refuses(malloc(result, 0, *policy), INVALID, "size")
    acl.refuses(malloc(None, 8, *policy), INVALID, "null")
    for size in (2**60, 2**64 - 1):
        acl.refuses(malloc(result, size, *policy), acl.ACL_ERROR_RT_MEMORY_ALLOCATION, "out of")

    block = acl.get(malloc, 100, *policy)
    assert block % 64 == 0
    acl.refuses(free(block + 1), INVALID, "did not come from")
    acl.refuses(other_free(block), INVALID, "did not come from")
    acl.ok(free(block))
    acl.refuses(free(block), INVALID, "freed already")
    acl.refuses(free(None), INVALID, "null")


def test_copies_and_fills(acl, acl_device):
    values = np.arange(10, dtype="u1")
    first, second = acl_device.upload(values), acl_device.allocate(10)
    acl.ok(acl.aclrtMemset(first + 2, 8, 0x1FF, 3))
    acl.ok(acl.aclrtMemcpy(second, 10, first, 10, ON_DEVICE))
    acl.ok(acl.aclrtMemcpy(None, 0, None, 0, ON_DEVICE))
    acl.refuses(acl.aclrtMemcpy(second, 9, first, 10, ON_DEVICE), INVALID, "got 10 and 9")
    acl.refuses(acl.aclrtMemcpy(second, 99, first, 11, ON_DEVICE), INVALID, "allocation")
    acl.refuses(acl.aclrtMemcpy(second, 10, None, 10, ON_DEVICE), INVALID, "src")
    acl.refuses(acl.aclrtMemcpy(second, 10, first, 10, 77), INVALID, "77")
    acl.refuses(acl.aclrtMemset(second, 2, 0, 3), INVALID, "maxCount")
    acl.refuses(acl.aclrtMemset(second, 2**64 - 1, 0, 2**64 - 1), INVALID, "count")
    assert acl_device.download(second, values).tolist() == [0, 1, 255, 255, 255, 5, 6, 7, 8, 9]


def test_an_asynchronous_copy_is_done_with_ordinary_memory_at_once(acl, acl_device):
    address, host = acl_device.allocate(BIG), np.full(8, 77, "u1")
    count_to(acl_device, address, 5)
    acl.ok(acl.aclrtMemcpyAsync(address, 4, host.ctypes.data, 4, TO_DEVICE, acl_device.stream))
    host[:] = 0
    acl.ok(acl.aclrtMemcpyAsync(host.ctypes.data, 8, address, 8, TO_HOST, acl_device.stream))
    assert host.tolist() == [77] * 4 + [5] * 4


def test_an_event_orders_two_streams(acl, acl_device):
    other = acl_device.make(acl.aclrtCreateStreamWithConfig, acl.aclrtDestroyStream, 0, 0)
    address, host, event = acl_device.allocate(BIG), pinned(acl_device, 1), make_event(acl_device)
    count_to(acl_device, address, 9)
    acl.ok(acl.aclrtRecordEvent(event, acl_device.stream))
    acl.ok(acl.aclrtStreamWaitEvent(other, event))
    acl.ok(acl.aclrtResetEvent(event, other))
    acl.ok(acl.aclrtMemcpyAsync(host.ctypes.data, 1, address + BIG - 1, 1, TO_HOST, other))
    acl.ok(acl.aclrtSynchronizeStreamWithTimeout(other, -1))
    assert host[0] == 9


@pytest.mark.parametrize("create", ["aclrtCreateEventWithFlag", "aclrtCreateEventExWithFlag"])
def test_events_time_work(acl, acl_device, create):
    start = make_event(acl_device)
    end = acl_device.make(getattr(acl, create), acl.aclrtDestroyEvent, acl.ACL_EVENT_TIME_LINE)
    assert is_complete(acl, end)
    acl.ok(acl.aclrtRecordEvent(start, acl_device.stream))
    count_to(acl_device, acl_device.allocate(BIG), 3)
    acl.ok(acl.aclrtRecordEvent(end, acl_device.stream))
    acl.ok(acl.aclrtSynchronizeEvent(end))
    assert is_complete(acl, end)
    assert acl.get(acl.aclrtEventElapsedTime, start, end, c_type=ctypes.c_float) > 0

    acl.ok(acl.aclrtResetEvent(end, acl_device.stream))
    acl.refuses(
        acl.aclrtEventElapsedTime(ctypes.byref(ctypes.c_float()), start, end), INVALID, "record"
    )


def test_a_wait_can_time_out(acl, acl_device):
    size = 8 * BIG
    address = acl_device.allocate(size)

    def hurried_wait():
        acl.ok(acl.aclrtMemsetAsync(address, size, 0, size, acl_device.stream))
        return acl.aclrtSynchronizeStreamWithTimeout(acl_device.stream, 0)

    # The stream may win a race, but not every one.
    assert any(hurried_wait() == acl.ACL_ERROR_RT_STREAM_SYNC_TIMEOUT for _ in range(100))
    acl.refuses(acl.aclrtSynchronizeStreamWithTimeout(acl_device.stream, -2), INVALID, "-2")


@pytest.mark.parametrize("waiter", ["free", "destroy", "device"])
def test_calls_that_wait_for_pending_work(acl, acl_device, waiter):
    address, host = acl_device.allocate(BIG), pinned(acl_device, 1)
    stream, block = acl.get(acl.aclrtCreateStream), acl.get(acl.aclrtMalloc, 1, 0)
    for value in range(6):
        acl.ok(acl.aclrtMemsetAsync(address, BIG, value, BIG, stream))
    acl.ok(acl.aclrtMemcpyAsync(host.ctypes.data, 1, address, 1, TO_HOST, stream))
    calls = {
        "free": lambda: acl.aclrtFree(block),
        "destroy": lambda: acl.aclrtDestroyStream(stream),
        "device": acl.aclrtSynchronizeDevice,
    }
    acl.ok(calls.pop(waiter)())
    assert host[0] == 5
    for call in calls.values():
        acl.ok(call())


def test_dead_streams_and_events_are_refused(acl, acl_device):
    stream, event = acl.get(acl.aclrtCreateStream), acl.get(acl.aclrtCreateEvent)
    acl.ok(acl.aclrtDestroyStream(stream))
    for status in (acl.aclrtSynchronizeStream(stream), acl.aclrtDestroyStream(stream)):
        acl.refuses(status, acl.ACL_ERROR_RT_STREAM_CONTEXT, "destroyed")
    acl.refuses(acl.aclrtDestroyStream(None), INVALID, "null")
    acl.ok(acl.aclrtDestroyEvent(event))
    acl.refuses(acl.aclrtRecordEvent(event, acl_device.stream), INVALID, "live aclrtEvent")
    acl.refuses(acl.aclrtDestroyEvent(acl_device.stream), INVALID, "live aclrtEvent")


def test_each_thread_has_its_own_message(acl):
    acl.refuses(acl.aclrtSetDevice(99), acl.ACL_ERROR_RT_INVALID_DEVICEID, "aclrtSetDevice: ")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(acl.message).result() == ""
    assert "99" in acl.message()
