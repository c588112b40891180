"""The worked cases of the token permutation operators, through the C API."""

import json
from pathlib import Path

import numpy as np
import pytest
from acl_device import FLOATS, LAYOUTS, Array, Output

CASES = json.loads((Path(__file__).parents[1] / "vectors" / "moe.json").read_text())["cases"]


def arguments_of(case, float_type):
    """Return the arguments by name, and the expected outputs."""

    def dtype_of(tensor):
        return float_type if tensor["dtype"] == "float32" else tensor["dtype"]

    def array_of(tensor):
        values = np.array([float(value) for value in tensor["data"]])
        return Array.of(dtype_of(tensor), values.reshape(tensor["shape"]))

    inputs = {name: t and array_of(t) for name, t in case["inputs"].items()}
    outputs = {name: t and Output(dtype_of(t), t["shape"]) for name, t in case["outputs"].items()}
    expected = {name: array_of(t) for name, t in case["outputs"].items() if t and "data" in t}
    return inputs | case["attrs"] | outputs, expected


@pytest.mark.filterwarnings("ignore:.*moe-empty-tensor")
@pytest.mark.parametrize(
    ("case", "float_type"),
    [
        pytest.param(case, dtype, id=f"{case['op']}-{case['name']}-{dtype}")
        for case in CASES
        for dtype in FLOATS
        if dtype not in case.get("skip_dtypes", ())
    ],
)
def test_worked_case(acl, acl_device, case, float_type):
    arguments, expected = arguments_of(case, float_type)
    names = acl.parameters[f"aclnn{case['op']}GetWorkspaceSize"][:-2]
    for layout in LAYOUTS:
        placed = {name: acl_device.place(arguments[name], layout) for name in names}
        plan = acl_device.plan(case["op"], *placed.values())
        assert plan.status == case["status"], acl.message()
        if plan.status != 0:
            assert plan.executor is None
            assert acl.message().startswith(f"aclnn{case['op']}: ")
            continue
        if "error_at_wait" in case:
            with pytest.raises(
                AssertionError, match=f"aclrtSynchronizeStream.*{case['error_at_wait']}"
            ):
                acl_device.launch(plan)
            continue
        acl.ok(acl_device.launch(plan))
        assert expected
        for name, array in expected.items():
            actual = placed[name].read().values()
            np.testing.assert_array_equal(actual, array.values(), f"{name}, {layout}")
