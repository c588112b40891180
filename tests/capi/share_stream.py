"""Call aclnn between PyTorch operators, with no aclInit, no aclrtSetDevice and no waiting."""

import ctypes

import torch
from acl_library import int64s, library

import torch_npu  # noqa: F401

acl = library()


def describe(tensor, acl_type):
    storage = tensor.untyped_storage()
    view = int64s(tensor.shape), tensor.dim(), acl_type, int64s(tensor.stride())
    extent = int64s([storage.nbytes() // tensor.itemsize]), 1
    place = tensor.storage_offset(), acl.ACL_FORMAT_ND, *extent, storage.data_ptr()
    return acl.aclCreateTensor(*view, *place)


def check(stream):
    start = torch.arange(1 << 20, dtype=torch.int32).reshape(512, 2048)
    with torch.npu.stream(stream):
        source = start.npu()
        for _ in range(20):
            source += 1
        view = source.t()[5:]
        target = torch.zeros(view.shape, device="npu")
        size, executor = ctypes.c_uint64(), ctypes.c_void_p()
        tensors = describe(view, acl.ACL_INT32), acl.ACL_FLOAT, describe(target, acl.ACL_FLOAT)
        acl.ok(acl.aclnnCastGetWorkspaceSize(*tensors, ctypes.byref(size), ctypes.byref(executor)))
        workspace = torch.empty(size.value, dtype=torch.uint8, device="npu")
        acl.ok(acl.aclnnCast(workspace.data_ptr(), size, executor, stream.npu_stream))
        assert torch.equal((target * 2).cpu(), (start.t()[5:] + 20).float() * 2)
        assert acl.get(acl.aclrtGetDevice, c_type=ctypes.c_int32) == stream.device.index
    acl.refuses(acl.aclrtDestroyStream(stream.npu_stream), 100000, "aclrtCreateStream")
    acl.ok(acl.aclrtSynchronizeStream(stream.npu_stream))


for stream in (torch.npu.default_stream(), torch.npu.Stream(), torch.npu.Stream(device=1)):
    check(stream)
print("done")
