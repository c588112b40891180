"""The worked cases of tests/vectors/moe.json, through the PyTorch bindings."""

import json

import pytest
import torch

import torch_npu
from anynpu import ops
from moe.harness import FLOATS, to_npu
from support import ROOT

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
    "MoeTokenPermuteWithRoutingMapGrad": torch_npu.npu_moe_token_permute_with_routing_map_grad,
    "MoeTokenUnpermuteWithRoutingMap": lambda y, dst, routing_map, probs, padded, shape: (
        torch_npu._npu_moe_token_unpermute_with_routing_map(
            y, dst, shape, probs=probs, routing_map=routing_map, drop_and_pad=padded
        )
    ),
    "MoeTokenUnpermuteWithRoutingMapGrad": lambda *args: (
        torch_npu.npu_moe_token_unpermute_with_routing_map_grad(*args[:-1], args[-1] or [])
    ),
}


def tensor(spec, floats):
    if spec is None:
        return None
    dtype = floats if spec["dtype"] == "float32" else getattr(torch, spec["dtype"])
    values = [float(value) for value in spec["data"]]
    return torch.tensor(values, dtype=torch.float64).to(dtype).view(spec["shape"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['op']}-{case['name']}")
def test_worked_case(case):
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
        results = results if isinstance(results, tuple) else (results,)
        for result, spec in zip(results, case["outputs"].values(), strict=True):
            if spec is not None:
                torch.testing.assert_close(result.cpu(), tensor(spec, dtype), rtol=0, atol=0)
