"""Descriptors, and the statuses that bad arguments get."""

import ctypes

import numpy as np
import pytest
from acl_cases import Cases
from acl_device import Array, Output, acl_type
from acl_library import int64s, library

NULLPTR, INVALID, TILING = 161001, 161002, 561002
REFUSE_IN_THE_API_LAYER = {
    "Cast",
    "DynamicQuant",
    "MoeTokenPermuteGrad",
    "MoeTokenPermuteWithEpGrad",
    "MoeTokenPermuteWithRoutingMap",
    "MoeTokenPermuteWithRoutingMapGrad",
    "MoeTokenUnpermuteWithRoutingMap",
    "MoeInitRoutingV3",
}


@pytest.mark.parametrize("op", library().operators)
def test_each_operator_has_its_statuses(acl, acl_device, op):
    arguments = getattr(Cases(1), op)()
    first_output = next(i for i, a in enumerate(arguments) if isinstance(a, Output))
    output = arguments[first_output]

    def status_with(position, replacement):
        changed = [replacement if i == position else a for i, a in enumerate(arguments)]
        plan = acl_device.plan(op, *map(acl_device.place, changed))
        assert plan.executor is None
        assert acl.message().startswith(f"aclnn{op}: ")
        return plan.status

    assert status_with(first_output, None) == NULLPTR
    assert status_with(first_output, Output("complex64", output.shape)) == INVALID
    assert status_with(0, acl_device.describe(acl.ACL_STRING, [5, 7], None)) == INVALID
    bad_shape = INVALID if op in REFUSE_IN_THE_API_LAYER else TILING
    assert status_with(first_output, Output(output.dtype, (*output.shape, 2, 2))) == bad_shape


def test_init_routing_v3_tells_attributes_from_shapes(acl, acl_device):
    arguments = list(Cases(1).MoeInitRoutingV3())
    arguments[acl.parameters["aclnnMoeInitRoutingV3GetWorkspaceSize"].index("quantMode")] = 99
    plan = acl_device.plan("MoeInitRoutingV3", *map(acl_device.place, arguments))
    acl.refuses(plan.status, TILING, "99")


@pytest.mark.parametrize(
    ("view", "text"),
    [
        ({"storage": [5]}, "inside its storage of 5 elements"),
        ({"storage": [6], "offset": 1}, "offset 1"),
        ({"storage": [6], "strides": [4, 1]}, "strides [4, 1]"),
        ({"strides": [-3, 1]}, "strides [-3, 1]"),
        ({"offset": -1}, "offset -1"),
        ({"strides": [2**63 - 1, 2**62]}, "inside its storage"),
        ({"strides": [100, 1]}, "inside its allocation"),
        ({"form": "FRACTAL_NZ"}, "format ND"),
    ],
)
@pytest.mark.parametrize("name", ["self", "out"])
def test_bad_views_are_refused(acl, acl_device, view, text, name):
    good = acl_device.describe("float32", [2, 3], acl_device.allocate(24))
    bad = acl_device.describe("float32", [2, 3], acl_device.allocate(24), **view)
    source, target = (bad, good) if name == "self" else (good, bad)
    acl.refuses(acl_device.plan("Cast", source, acl.ACL_FLOAT, target).status, INVALID, text)
    assert acl.message().startswith(f"aclnnCast: {name} ")


def test_misaligned_broadcast_and_deep_tensors_are_refused(acl, acl_device):
    address = acl_device.allocate(64)
    for shape, target, text in [
        ([3], acl_device.describe("float32", [3], address + 2), "aligned"),
        ([3], acl_device.describe("float32", [3], address, [0]), "distinct"),
        ([1] * 9, acl_device.describe("float32", [1] * 9, address), "8 dimensions"),
    ]:
        source = acl_device.describe("float32", shape, address)
        acl.refuses(acl_device.plan("Cast", source, acl.ACL_FLOAT, target).status, INVALID, text)


def floats(*shape):
    return "float16", shape


def ints(*shape):
    return "int32", shape


def permute(tokens, topk):
    inputs, slots = (floats(tokens, 8), ints(tokens, topk)), tokens * topk
    return "MoeTokenPermute", *inputs, 0, False, floats(slots, 8), ints(slots)


def unpermute(topk):
    inputs = floats(topk, 8), ints(topk), floats(1, topk)
    return "MoeTokenUnpermute", *inputs, False, None, floats(1, 8)


def permute_by_map(tokens, experts):
    inputs = floats(tokens, 8), ("bool", (tokens, experts)), None
    outputs = floats(tokens, 8), None, ints(tokens)
    return "MoeTokenPermuteWithRoutingMap", *inputs, tokens, False, *outputs


def top_k_softmax(k):
    return "MoeGatingTopKSoftmax", floats(1, 2000), None, k, floats(1, k), ints(1, k), ints(1, k)


def top_k(experts):
    attributes = 1, 1, 1, 0, 0, 0, False, 1.0, 0.0
    return "MoeGatingTopK", floats(1, experts), None, *attributes, floats(1, 1), ints(1, 1), None


def init_routing(experts):
    inputs, outputs = (floats(1, 8), ints(1, 1), None, None), (floats(1, 8), ints(1), None, None)
    return "MoeInitRoutingV3", *inputs, -1, -1, experts, 0, 1, False, -1, None, 0, *outputs


def re_routing(width):
    outputs = floats(1, width), None, ints(1), ints(1)
    return "MoeReRouting", floats(1, width), ints(1, 1), None, 1, 0, *outputs


@pytest.mark.parametrize(
    ("call_with", "limit"),
    [
        (lambda n: permute(n, 1), 2**24 - 2),
        (lambda n: permute(2, n), 512),
        (unpermute, 512),
        (lambda n: permute_by_map(n, 1), 2**24 - 2),
        (lambda n: permute_by_map(1, n), 2**24 - 2),
        (top_k_softmax, 1024),
        (top_k, 2048),
        (init_routing, 10240),
        (lambda n: ("MoeComputeExpertTokens", ints(n), 1, ints(1)), 2**24 - 1),
        (lambda n: ("MoeComputeExpertTokens", ints(1), n, ints(n)), 2048),
        (re_routing, 16383),
    ],
)
def test_the_first_phase_refuses_sizes_past_a_limit(acl, acl_device, call_with, limit):
    def plan_with(size):
        op, *arguments = call_with(size)
        described = (acl_device.describe(*a, None) if type(a) is tuple else a for a in arguments)
        return acl_device.plan(op, *described)

    at_limit = plan_with(limit)
    acl.ok(at_limit.status)
    acl.ok(acl.aclDestroyAclOpExecutor(at_limit.executor))
    bad_value = INVALID if at_limit.op.endswith("RoutingMap") else TILING
    for size in (limit + 1, 2**40):
        acl.refuses(plan_with(size).status, bad_value, "got")


@pytest.mark.large
def test_more_than_2_to_the_31_elements(acl, acl_device):
    tokens, topk, width = 129, 512, 2**15
    shape = [tokens * topk, width]
    values = np.random.default_rng(0).integers(-2, 3, (tokens, width), "i1")
    permuted, flags = (acl_device.allocate(shape[0] * width) for _ in range(2))
    rows = acl_device.describe("int8", shape, permuted)
    arguments = Array("int8", values), Array.of("int32", np.zeros((tokens, topk))), 0, False
    acl_device.run("MoeTokenPermute", *arguments, rows, Output("int32", shape[:1]))
    acl_device.run("Cast", rows, acl.ACL_BOOL, acl_device.describe("bool", shape, flags))

    last_row_of_each_token = acl_device.describe(
        "bool", values.shape, flags, [topk * width, 1], (topk - 1) * width, shape
    )
    output = Output("bool", values.shape)
    (actual,) = acl_device.run("Cast", last_row_of_each_token, acl.ACL_BOOL, output)
    np.testing.assert_array_equal(actual.bits, values != 0)


@pytest.mark.parametrize(
    ("dims", "rank", "text"),
    [(None, 2, "null"), ([2, -1], 2, "negative"), ([1] * 13, 13, "13"), ([2**40] * 2, 2, "2^48")],
)
def test_impossible_tensors_are_not_created(acl, dims, rank, text):
    tensor = acl.aclCreateTensor(int64s(dims), rank, 0, None, 0, acl.ACL_FORMAT_ND, None, 0, None)
    acl.refuses(tensor, None, text)


def test_a_tensor_tells_its_shape_and_type(acl, acl_device):
    tensor = acl_device.describe("bfloat16", [4, 0, 7], None)
    dims, rank, dtype = ctypes.POINTER(ctypes.c_int64)(), ctypes.c_uint64(), ctypes.c_int()
    acl.ok(acl.aclGetViewShape(tensor, ctypes.byref(dims), ctypes.byref(rank)))
    acl.ok(acl.aclGetDataType(tensor, ctypes.byref(dtype)))
    assert (dims[: rank.value], dtype.value) == ([4, 0, 7], acl_type("bfloat16"))
    acl.refuses(acl.aclGetDataType(tensor, None), NULLPTR, "dataType")
    acl.refuses(acl.aclGetDataType(None, ctypes.byref(dtype)), NULLPTR, "tensor")


def create(acl, kind):
    zeros = int64s([0, 0])
    if kind == "Tensor":
        return acl.aclCreateTensor(
            None, 0, acl.ACL_FLOAT, None, 0, acl.ACL_FORMAT_ND, None, 0, None
        )
    return getattr(acl, f"aclCreate{kind}")(zeros, acl.ACL_INT64 if kind == "Scalar" else 2)


@pytest.mark.parametrize(
    "kind", ["Tensor", "Scalar", "IntArray", "FloatArray", "BoolArray", "TensorList", "ScalarList"]
)
def test_an_object_is_destroyed_once_and_as_what_it_is(acl, kind):
    destroy, handle = getattr(acl, f"aclDestroy{kind}"), create(acl, kind)
    acl.refuses(acl.aclDestroyAclOpExecutor(handle), INVALID, f"got an acl{kind}")
    acl.ok(destroy(handle))
    successor = create(acl, kind)
    acl.refuses(destroy(handle), INVALID, "destroyed")
    acl.refuses(destroy(int64s([0])), INVALID, "never created")
    acl.ok(destroy(successor))
    acl.ok(destroy(None))


@pytest.mark.parametrize("kind", ["Tensor", "Scalar"])
def test_a_list_destroys_its_members(acl, kind):
    create_list, destroy_list = (getattr(acl, f"acl{v}{kind}List") for v in ("Create", "Destroy"))
    members = (ctypes.c_void_p * 2)(create(acl, kind), create(acl, kind))
    first, second = create_list(members, 2), create_list(members, 2)
    acl.ok(destroy_list(first))
    acl.refuses(getattr(acl, f"aclDestroy{kind}")(members[1]), INVALID, "destroyed")
    acl.refuses(destroy_list(second), INVALID, "2 of the list's members")
    acl.refuses(create_list(members, 2), None, "destroyed")
