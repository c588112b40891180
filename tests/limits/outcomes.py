"""Prints what becomes of each expression in a JSON list: accept, warn or refuse, and the rule.

`t(dtype, *shape)` holds the values 1 to 3. A last argument `compiled` only traces the calls.
"""

import json
import math
import re
import sys
import warnings

import torch
import torch.nn.functional as F

import torch_npu


def t(dtype, *shape):
    return (torch.arange(math.prod(shape)) % 3 + 1.0).view(shape).to(dtype).npu()


def trace_only(expression, names):
    """The inputs are made eagerly, and the call is traced but never run."""
    inputs = []

    def hoist(match):
        inputs.append(eval(match[0], names))
        return f"inputs[{len(inputs) - 1}]"

    body = re.sub(r"\bt\([^()]*\)", hoist, expression)
    torch._dynamo.reset()
    torch._dynamo.export(eval(f"lambda inputs: {body}", names))(inputs)


def outcome(expression, evaluate):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            evaluate(expression, {"torch": torch, "torch_npu": torch_npu, "F": F, "t": t})
            torch.npu.synchronize()
        except RuntimeError as error:
            if rule := re.search(r"\[chip rule (.*?)]", str(error)):
                return f"refuse {rule[1]}"
            if "chip rule" not in str(caught[-1].message if caught else ""):
                return f"error {error!r:.200}"  # Else CUDA may lack the dtype that was warned of.
    rules = re.findall(r"\[chip rule (.*?)]", " ".join(str(one.message) for one in caught))
    return " ".join(["warn", *rules]) if rules else "accept"


if __name__ == "__main__":
    torch.npu.set_compile_mode(jit_compile=False)
    for expression in json.loads(sys.argv[1]):
        print(outcome(expression, trace_only if sys.argv[2:] == ["compiled"] else eval))
