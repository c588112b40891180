"""Devices, contexts, streams, events and memory. Handles and addresses are integers."""

from ctypes import c_float as _float
from ctypes import c_int32 as _int
from ctypes import c_size_t as _size
from ctypes import c_uint32 as _unsigned
from ctypes import c_uint64 as _address

from acl._library import Out as _Out
from acl._library import bind as _bind

set_device = _bind("aclrtSetDevice", _int)
reset_device = _bind("aclrtResetDevice", _int)
get_device = _bind("aclrtGetDevice", _Out(_int))
get_device_count = _bind("aclrtGetDeviceCount", _Out(_unsigned))
get_run_mode = _bind("aclrtGetRunMode", _Out(_int))
synchronize_device = _bind("aclrtSynchronizeDevice")

create_context = _bind("aclrtCreateContext", _Out(_address), _int)
destroy_context = _bind("aclrtDestroyContext", _address)
set_context = _bind("aclrtSetCurrentContext", _address)
get_context = _bind("aclrtGetCurrentContext", _Out(_address))

create_stream = _bind("aclrtCreateStream", _Out(_address))
create_stream_with_config = _bind(
    "aclrtCreateStreamWithConfig", _Out(_address), _unsigned, _unsigned
)
destroy_stream = _bind("aclrtDestroyStream", _address)
synchronize_stream = _bind("aclrtSynchronizeStream", _address)
synchronize_stream_with_timeout = _bind("aclrtSynchronizeStreamWithTimeout", _address, _int)

create_event = _bind("aclrtCreateEvent", _Out(_address))
create_event_with_flag = _bind("aclrtCreateEventWithFlag", _Out(_address), _unsigned)
destroy_event = _bind("aclrtDestroyEvent", _address)
record_event = _bind("aclrtRecordEvent", _address, _address)
reset_event = _bind("aclrtResetEvent", _address, _address)
stream_wait_event = _bind("aclrtStreamWaitEvent", _address, _address)
synchronize_event = _bind("aclrtSynchronizeEvent", _address)
query_event_status = _bind("aclrtQueryEventStatus", _address, _Out(_int))
event_elapsed_time = _bind("aclrtEventElapsedTime", _Out(_float), _address, _address)

malloc = _bind("aclrtMalloc", _Out(_address), _size, _int)
free = _bind("aclrtFree", _address)
malloc_host = _bind("aclrtMallocHost", _Out(_address), _size)
free_host = _bind("aclrtFreeHost", _address)
get_mem_info = _bind("aclrtGetMemInfo", _int, _Out(_size), _Out(_size))
memcpy = _bind("aclrtMemcpy", _address, _size, _address, _size, _int)
memcpy_async = _bind("aclrtMemcpyAsync", _address, _size, _address, _size, _int, _address)
memset = _bind("aclrtMemset", _address, _size, _int, _size)
memset_async = _bind("aclrtMemsetAsync", _address, _size, _int, _size, _address)
