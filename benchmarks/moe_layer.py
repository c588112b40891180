"""Times a whole layer of experts, beside PyTorch's own and the dense products that bound it.

Ours and the peers run in separate processes on the same device, and take turns.
"""

import argparse
import functools
import importlib.util
import os
import statistics
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, cast

# Before the imports that read them: the default chip has no float8, and Liger tunes for minutes.
os.environ.setdefault("ANYNPU_WAIVE", "cast-dtype,quant-dtype,quant-form")
os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")

import peer
import torch
from qwen3_moe import Fused, Plain
from torch import Tensor

TURNS = 5


class Shape(NamedTuple):
    tokens: int
    hidden: int
    width: int
    experts: int
    topk: int
    skewed: bool = False


GPU_SHAPES = {
    "qwen3": Shape(16384, 2048, 768, 128, 8),
    "skewed": Shape(16384, 2048, 768, 128, 8, skewed=True),
    "fine": Shape(24576, 1536, 256, 128, 8),
    "mixtral": Shape(8192, 4096, 14336, 8, 2),
    "decode": Shape(64, 2048, 768, 128, 8),
}
HOST_SHAPES = {
    "small": Shape(1024, 512, 256, 16, 4),
    "skewed": Shape(1024, 512, 256, 16, 4, skewed=True),
}
OURS = "moe_experts", "Ascend's calls", "Ascend's calls, compiled"
PEERS = "PyTorch", "PyTorch, compiled", "Liger"
OTHER_DTYPES = "moe_experts, float16", "Ascend's calls, w8a8", "Ascend's calls, float8"


@functools.lru_cache(1)
def inputs(shape: Shape, device: str) -> list[Tensor]:
    """In the order of `mix`. Skewed routing gives expert e a share in proportion to 1 / (e + 1)."""
    torch.manual_seed(0)
    shares = 1 / torch.arange(1, shape.experts + 1) if shape.skewed else torch.ones(shape.experts)
    ids = torch.multinomial(shares.expand(shape.tokens, -1), shape.topk)
    ends = ids.flatten().bincount(minlength=shape.experts).cumsum(0)

    def normal(*sizes: int) -> Tensor:
        values = torch.randn(sizes, device=device, dtype=torch.bfloat16)
        return (values / sizes[-2] ** 0.5 if len(sizes) == 3 else values).requires_grad_()

    return [
        normal(shape.tokens, shape.hidden),
        ids.int().to(device),
        normal(shape.tokens, shape.topk),
        ends.to(device),
        normal(shape.experts, shape.hidden, 2 * shape.width),
        normal(shape.experts, shape.width, shape.hidden),
    ]


def dense(shape: Shape, given: list[Tensor]) -> Callable[[], Tensor]:
    rows = shape.tokens * shape.topk // shape.experts
    x, activation = (
        given[0].new_empty(shape.experts, rows, size).normal_()
        for size in (shape.hidden, shape.width)
    )
    return lambda: (torch.bmm(x, given[4]), torch.bmm(activation, given[5]))[1]


def quantised(dtype: torch.dtype, given: list[Tensor]) -> Callable[[], Tensor]:
    """As a server does it: tokens are quantised before they are copied to their rows."""
    x, ids, probs, ends, *weights = (one.detach() for one in given)
    ops = torch.ops.npu
    codes = [(one * (20 * one.shape[1] ** 0.5)).to(dtype).mT.contiguous().mT for one in weights]
    scales = [torch.full_like(one[:, 0], 1e-3, dtype=torch.float32) for one in weights]

    def product(rows: Tensor, row_scales: Tensor, which: int) -> Any:
        return ops.npu_grouped_matmul(
            [rows],
            [codes[which]],
            scale=[scales[which]],
            per_token_scale=[row_scales],
            group_list=ends,
            split_item=2,
            group_type=0,
            output_dtype=torch.bfloat16,
        )[0]

    def layer() -> Any:
        tokens, token_scales = ops.npu_dynamic_quant(x, dst_type=dtype)
        rows, places = ops.npu_moe_token_permute(tokens.view(torch.int8), ids)
        row_scales = ops.npu_moe_token_permute(token_scales[:, None], ids)[0][:, 0]
        activation = ops.npu_swiglu(product(rows.view(dtype), row_scales, 0))
        rows, row_scales = ops.npu_dynamic_quant(activation, dst_type=dtype)
        rows = product(rows, row_scales, 1)
        return ops.npu_moe_token_unpermute(rows, places, probs)

    return layer


@functools.lru_cache(len(OURS + OTHER_DTYPES))
def layer_of(form: str, shape: Shape, device: str) -> Callable[[], Tensor]:
    given = inputs(shape, device)
    if form == "dense":
        return dense(shape, given)
    if form in OTHER_DTYPES[1:]:
        return quantised(torch.int8 if "w8a8" in form else torch.float8_e4m3fn, given)
    if form.startswith("moe_experts"):
        from anynpu.ops import moe_experts

        x, ids, probs, _, gate_up, down = (
            one.detach().half() if "float16" in form and one.requires_grad else one for one in given
        )
        return lambda: moe_experts(x, ids, probs, gate_up, down)
    if form == "Liger":
        # It imports torch_npu wherever it finds it, which would take this process's GPU away.
        sys.modules["torch_npu"] = cast(ModuleType, None)
        fused = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction.apply
        weights = [one.detach().mT.contiguous().requires_grad_() for one in given[4:]]
        given = [given[0], *weights, given[1], given[2]]
    else:
        fused = Fused().mix if device == "npu" else Plain().mix
    if form.endswith("compiled"):
        torch.compiler.reset()
        fused = torch.compile(fused, dynamic=False)
    return functools.partial(fused, *given)


def measure(form: str, shape: Shape, device: str, trains: bool) -> tuple[float, float]:
    """Milliseconds for a turn, and the MiB that stay for the backward pass."""
    layer = layer_of(form, shape, device)
    leaves = [one for one in getattr(layer, "args", inputs(shape, device)) if one.requires_grad]
    module = torch.get_device_module(device)

    def step() -> None:
        y = layer()
        if trains:
            torch.autograd.grad(y, leaves, y)

    kept = 0.0
    with torch.set_grad_enabled(trains):
        step()
        if trains and device != "cpu":
            before = module.memory_allocated()
            y = layer()
            kept = (module.memory_allocated() - before - y.nbytes) / 2**20
            del y
        calls = 20 if shape.tokens < 100 else 4
        return peer.microseconds(step, calls, module.synchronize) / 1000, kept


def report(native: peer.Process, device: str, name: str, shape: Shape, trains: bool) -> None:
    forms = [*OURS, *PEERS] if trains else ["dense", *OURS, *PEERS, *OTHER_DTYPES]
    if device == "cpu" or importlib.util.find_spec("liger_kernel") is None:
        forms.remove("Liger")
    turns: dict[str, list[tuple[float, float]]] = {form: [] for form in forms}
    for _ in range(TURNS):
        for form in forms:
            if form in OURS + OTHER_DTYPES:
                turns[form].append(measure(form, shape, "npu", trains))
            else:
                turns[form].append(native.call(measure, form, shape, device, trains))
    times = {form: statistics.median(time for time, _ in turns[form]) for form in forms}
    base = "PyTorch, compiled" if trains else "dense"
    print(f"{name}, {'both passes' if trains else 'forward'}: ms, over {base}")
    for form in forms:
        kept = f"{turns[form][0][1]:8.0f} MiB kept" if turns[form][0][1] else ""
        print(f"  {form:26}{times[form]:9.3f}{times[form] / times[base]:7.2f}{kept}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help="by default all")
    chosen = parser.parse_args().shapes
    device = peer.engine_device()
    with peer.Process() as native:
        for name, shape in (GPU_SHAPES if device == "cuda" else HOST_SHAPES).items():
            if not chosen or name in chosen:
                report(native, device, name, shape, trains=False)
                if name != "decode":
                    report(native, device, name, shape, trains=True)


if __name__ == "__main__":
    main()
