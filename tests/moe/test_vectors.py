"""The worked cases of tests/vectors/moe.json, through the PyTorch bindings."""

import contextlib
import json

import pytest
import torch

import torch_npu
from anynpu import ops
from moe.harness import FLOATS, to_npu
from support import ROOT, run_process

CASES = json.loads((ROOT / "tests/vectors/moe.json").read_text())["cases"]

# Each takes the arguments of the C function, in its order.
BINDINGS = {
    "MoeTokenPermute": torch_npu.npu_moe_token_permute,
    "MoeTokenPermuteGrad": lambda grad, dst, topk, padded: torch_npu.npu_moe_token_permute_grad_v2(
        grad, dst, len(dst) // topk, grad.dtype, topk, padded
    ),
    "MoeTokenUnpermute": torch_npu.npu_moe_token_unpermute,
    "MoeTokenUnpermuteGrad": torch_npu.npu_moe_token_unpermute_grad,
    "MoeTokenPermuteWithEp": ops.moe_token_permute_with_ep,
    "MoeTokenPermuteWithEpGrad": ops.moe_token_permute_with_ep_grad,
    "MoeTokenUnpermuteWithEp": lambda *args: ops.moe_token_unpermute_with_ep(*args[:-1]),
    "MoeTokenUnpermuteWithEpGrad": lambda grad, dst, y, probs, padded, _, span, topk: (
        ops.moe_token_unpermute_with_ep_grad(grad, dst, y, probs, topk, span, padded)
    ),
    "MoeTokenPermuteWithRoutingMap": lambda x, routing_map, probs, count, padded: (
        torch_npu.npu_moe_token_permute_with_routing_map(
            x, routing_map, probs=probs, num_out_tokens=count, drop_and_pad=padded
        )
    ),
    "MoeTokenPermuteWithRoutingMapGrad": lambda grad, weights, dst, routing_map, *sizes: (
        torch_npu.npu_moe_token_permute_with_routing_map_grad(
            grad,
            weights,
            dst,
            dst.new_ones(sizes[1::-1]).bool() if routing_map is None else routing_map,
            *sizes,
        )
    ),
    "MoeTokenUnpermuteWithRoutingMap": lambda y, dst, routing_map, probs, padded, shape: (
        torch_npu._npu_moe_token_unpermute_with_routing_map(
            y, dst, shape, probs=probs, routing_map=routing_map, drop_and_pad=padded
        )
    ),
    "MoeTokenUnpermuteWithRoutingMapGrad": lambda *args: (
        torch_npu.npu_moe_token_unpermute_with_routing_map_grad(*args[:-1], args[-1] or [])
    ),
}


# These pass an argument that Ascend ignores.
IGNORING = {
    "MoeTokenUnpermute-no_probs",
    "MoeTokenPermuteWithEp-window",
    "MoeTokenPermuteWithEp-null_range",
    "MoeTokenPermuteWithEpGrad-null_range",
    "MoeTokenPermuteWithEpGrad-zero_length_range",
    "MoeTokenUnpermuteWithEp-null_range_no_probs",
}


def name_of(case):
    return f"{case['op']}-{case['name']}"


def tensor(spec, floats):
    if spec is None:
        return None
    dtype = floats if spec["dtype"] == "float32" else getattr(torch, spec["dtype"])
    values = [float(value) for value in spec["data"]]
    return torch.tensor(values, dtype=torch.float64).to(dtype).view(spec["shape"])


def check(case):
    for dtype in FLOATS:
        if str(dtype).removeprefix("torch.") in case.get("skip_dtypes", []):
            continue
        args = [
            *to_npu([tensor(spec, dtype) for spec in case["inputs"].values()]),
            *case["attrs"].values(),
        ]
        if case["status"] != 0:
            with pytest.raises(RuntimeError, match="ERR01003"):
                BINDINGS[case["op"]](*args)
            continue
        results = BINDINGS[case["op"]](*args)
        torch.npu.synchronize()
        results = results if isinstance(results, tuple) else (results,)
        for result, spec in zip(results, case["outputs"].values(), strict=True):
            if spec is not None:
                torch.testing.assert_close(result.cpu(), tensor(spec, dtype), rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_worked_case(case):
    message = "has no effect" if name_of(case) in IGNORING else case.get("error_at_wait")
    with pytest.raises(RuntimeError, match=message) if message else contextlib.nullcontext():
        check(case)


def test_with_the_rule_waived_arguments_are_ignored():
    code = "from moe.test_vectors import *; [check(c) for c in CASES if name_of(c) in IGNORING]"
    run_process(
        "-c",
        f"import sys; sys.path.append({str(ROOT / 'tests')!r}); {code}",
        ANYNPU_WAIVE="ignored-argument",
    )
