"""The two phases, and the life of an executor between them."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from acl_device import Array, Device, Output
from acl_library import int64s

NULLPTR, INVALID = 161001, 161002
VALUES = np.arange(12).reshape(3, 4)


class Cast:
    """A planned cast between strided tensors, which needs a workspace."""

    def __init__(self, device, values=VALUES):
        self.source = device.place(Array.of("int32", values), "transposed")
        self.target = device.place(Output("float32", values.shape), "transposed")
        self.plan = device.plan("Cast", self.source, device.acl.ACL_FLOAT, self.target)
        self.executor = self.plan.executor


@pytest.fixture
def cast(acl_device):
    return Cast(acl_device)


def test_an_executor_runs_once(acl, acl_device, cast):
    acl.ok(acl_device.launch(cast.plan))
    np.testing.assert_array_equal(cast.target.read().bits, VALUES)
    acl.refuses(acl_device.launch(cast.plan), INVALID, "must be a live aclOpExecutor")
    acl.refuses(acl.aclDestroyAclOpExecutor(cast.executor), INVALID, "destroyed")


def test_a_refused_second_phase_loses_nothing(acl, acl_device, cast):
    size, stream, executor = cast.plan.workspace_size, acl_device.stream, cast.executor
    workspace = acl_device.allocate(size + 1)
    acl.refuses(acl.aclnnCast(workspace, size, None, stream), NULLPTR, "executor")
    acl.refuses(acl.aclnnCast(None, size, executor, stream), NULLPTR, "workspace")
    acl.refuses(acl.aclnnCast(workspace, size - 1, executor, stream), INVALID, f"at least {size}")
    acl.refuses(acl.aclnnCast(workspace + 64, size, executor, stream), INVALID, "allocation")
    acl.refuses(acl.aclnnCast(workspace, size, executor, workspace), 107003, "aclrtStream")
    acl.refuses(acl.aclnnMoeTokenPermute(workspace, size, executor, stream), INVALID, "aclnnCast")
    assert (cast.target.read().bits == Output("float32", VALUES.shape).blank().bits).all()

    acl.ok(acl.aclnnCast(workspace + 1, size, executor, None))  # Any alignment will do.
    acl.ok(acl.aclrtSynchronizeStream(None))
    np.testing.assert_array_equal(cast.target.read().bits, VALUES)


def test_the_first_phase_needs_its_results(acl, cast):
    arguments = cast.source.handle, acl.ACL_FLOAT, cast.target.handle
    word = ctypes.byref(ctypes.c_uint64())
    acl.refuses(acl.aclnnCastGetWorkspaceSize(*arguments, None, word), NULLPTR, "workspaceSize")
    acl.refuses(acl.aclnnCastGetWorkspaceSize(*arguments, word, None), NULLPTR, "executor")
    acl.ok(acl.aclDestroyAclOpExecutor(cast.executor))


def test_the_first_phase_copies_descriptors_and_reads_no_data(acl, acl_device):
    grad = acl_device.upload(np.zeros((2, 1), "f4"))
    out = acl_device.place(Output("float32", (3, 1)))
    with Device() as short_lived:
        plan = short_lived.plan(
            "MoeTokenPermuteWithEpGrad",
            short_lived.describe("float32", [2, 1], grad),
            acl_device.place(Array.of("int32", [2, 0, 1])),
            *(None, 1, [1, 3], False, out, None),
        )
    late = np.array([5, 7], "f4")
    acl.ok(acl.aclrtMemcpy(grad, 8, late.ctypes.data, 8, acl.ACL_MEMCPY_HOST_TO_DEVICE))
    acl.ok(acl_device.launch(plan))
    assert out.read().bits.tolist() == [[7], [0], [5]]


def test_a_repeatable_executor_takes_new_addresses(acl, acl_device, cast):
    executor = acl_device.later(acl.aclDestroyAclOpExecutor, cast.executor)
    acl.ok(acl.aclSetAclOpExecutorRepeatable(executor))
    acl.ok(acl_device.launch(cast.plan))

    other = Cast(acl_device, -VALUES)
    acl.ok(acl.aclDestroyAclOpExecutor(other.executor))
    acl.ok(acl.aclSetInputTensorAddr(executor, 0, cast.source.handle, other.source.address))
    acl.ok(acl.aclSetOutputTensorAddr(executor, 0, cast.target.handle, other.target.address))
    acl.ok(acl_device.launch(cast.plan))
    np.testing.assert_array_equal(cast.target.read().bits, VALUES)
    np.testing.assert_array_equal(other.target.read().bits, -VALUES)


def test_addresses_may_come_after_the_first_phase(acl, acl_device):
    source, target = (acl_device.describe(dtype, [2], None) for dtype in ("int8", "int64"))
    plan = acl_device.plan("Cast", source, acl.ACL_INT64, target)
    executor = acl_device.later(acl.aclDestroyAclOpExecutor, plan.executor)
    data, result = acl_device.upload(np.array([3, -4], "i1")), acl_device.allocate(16)
    acl.refuses(acl.aclSetInputTensorAddr(executor, 0, source, data), INVALID, "repeatable")
    acl.refuses(acl.aclSetAclOpExecutorRepeatable(None), 561103, "null")
    acl.ok(acl.aclSetAclOpExecutorRepeatable(executor))
    acl.refuses(acl.aclSetInputTensorAddr(executor, 1, source, data), INVALID, "not input 1")
    acl.refuses(acl.aclSetInputTensorAddr(executor, 0, target, data), INVALID, "not input 0")
    acl.ok(acl.aclSetInputTensorAddr(executor, 0, source, data))
    acl.refuses(acl_device.launch(plan), NULLPTR, "out has no data")

    acl.ok(acl.aclSetOutputTensorAddr(executor, 0, target, data - 6))
    acl.refuses(acl_device.launch(plan), INVALID, "allocation")
    acl.ok(acl.aclSetOutputTensorAddr(executor, 0, target, data - 14))
    acl.refuses(acl_device.launch(plan), INVALID, "overlap")
    acl.ok(acl.aclSetOutputTensorAddr(executor, 0, target, result))
    acl.ok(acl_device.launch(plan))
    assert acl_device.download(result, np.empty(2, "i8")).tolist() == [3, -4]


def test_an_output_may_be_its_own_input(acl_device):
    rows = acl_device.place(Array.of("float32", VALUES))
    acl_device.run("MoeTokenUnpermute", rows, Array.of("int32", [2, 0, 1]), None, False, None, rows)
    np.testing.assert_array_equal(rows.read().bits, VALUES[[2, 0, 1]])


def test_a_handle_of_another_kind_is_refused(acl, acl_device, cast):
    array = acl_device.later(acl.aclDestroyIntArray, acl.aclCreateIntArray(int64s([1]), 1))
    plan = acl_device.plan("Cast", array, acl.ACL_FLOAT, cast.target)
    acl.refuses(plan.status, INVALID, "self must be an aclTensor, got an aclIntArray")
    acl.ok(acl.aclDestroyAclOpExecutor(cast.executor))


def test_threads_work_side_by_side():
    def work(number):
        with Device() as device:
            for step in range(10):
                cast = Cast(device, VALUES * number + step)
                device.acl.ok(device.launch(cast.plan))
                np.testing.assert_array_equal(cast.target.read().bits, VALUES * number + step)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
