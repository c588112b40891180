"""Makes Inductor compile npu graphs, as graphs of the engine's own device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import compile_fx as stock
from torch._inductor import config, decomposition, inductor_prims
from torch._inductor.codecache import PyCodeCache
from torch._inductor.utils import BoxedBool
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node

from torch_npu import _C, _warnings
from torch_npu._compile import expert_layers, options
from torch_npu._compile.as_traced import as_traced, why_not_inductor
from torch_npu._compile.engine import ON_HOST, engine_device
from torch_npu._compile.graphs import (
    Boxed,
    boxed,
    devices_of,
    is_on_npu,
    npu_indices,
    results_of,
    tensors_in,
    waits_for_values,
    written_arguments,
)
from torch_npu._compile.replay import Role, replayed
from torch_npu._compile.retarget import copy_of, retarget
from torch_npu._fake.results import INDUCTORS_POOL
from torch_npu._patches import Patch
from torch_npu.utils import _dynamo

_Compiler = Callable[..., Any]

_library = torch.library.Library("prims", "IMPL")

_ONE_KERNEL_ON_ASCEND = (
    torch.ops.aten.scaled_dot_product_attention.default,
    torch.ops.aten.max_pool1d.default,
    torch.ops.aten.max_pool2d.default,
    torch.ops.aten.max_pool3d.default,
)


def _install() -> None:
    compile_fx: _Compiler = stock.compile_fx

    @functools.wraps(compile_fx)
    def compile_fx_for_npu(
        model_: GraphModule,
        example_inputs_: Sequence[Any],
        inner_compile: _Compiler = stock.compile_fx_inner,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        _dynamo.register_inductor_npu()
        # With config patches, compile_fx calls itself again under them.
        if not (args[0] if args else kwargs.get("config_patches")):
            expert_layers.fuse(model_)
            inner_compile = functools.partial(_compile, inner_compile)
        return compile_fx(model_, example_inputs_, inner_compile, *args, **kwargs)

    Patch("Inductor has no hook between AOTAutograd and its own passes, but for an argument.").set(
        stock, compile_fx=compile_fx_for_npu
    )
    # Tracing leaves a composite operator whole if the device has a kernel for it, as npu has for
    # the sake of a chip rule. Calls in Inductor's decompositions are not the user's.
    for op in torch.ops.aten.to.dtype, torch.ops.aten.contiguous.default:
        if op not in decomposition.decompositions:
            decomposition.register_decomposition(op)(op.decompose)
    for op in _ONE_KERNEL_ON_ASCEND:
        if op not in decomposition.decompositions:
            as_on_npu = functools.partial(op._op_dk, torch.DispatchKey.PrivateUse1)
            Patch("register_decomposition needs a function with a signature.").add(
                decomposition.decompositions, {op: as_on_npu}
            )
    decomposition.fast_random_decomps.cache_clear()
    _library.impl(INDUCTORS_POOL, _pool_with_offsets, "PrivateUse1")


def _pool_with_offsets(*args: Any) -> Any:
    stock = inductor_prims._low_memory_max_pool_with_offsets_aten
    return _C._with_pytorch_results(functools.partial(stock, *args))


def _compile(inner: _Compiler, gm: GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
    devices = npu_indices(gm)
    if not devices:
        return inner(gm, inputs, **settings)
    if not _dynamo.is_inductor_npu_initialized():
        raise RuntimeError("Inductor cannot compile for npu after disable_register_inductor_npu()")
    if V.aot_compilation:
        raise NotImplementedError(
            "anynpu has no AOTInductor: its libraries would not take npu tensors"
        )
    options.check(config)
    if reason := why_not_inductor(gm):
        _warnings.warn(f"torch.compile generates no code for a graph that {reason}.")
        return as_traced(gm)

    # Host code gains nothing from being replayed. Inductor's own CUDA graphs know no npu streams.
    wants_replay = bool(settings.get("cudagraphs")) and not ON_HOST
    settings["cudagraphs"] = BoxedBool(False)
    run = _compile_for_engine(inner, gm, list(inputs), devices[0], settings)
    return replayed(run, gm, Role.of(settings)) if wants_replay else run


def _compile_for_engine(
    inner: _Compiler, gm: GraphModule, inputs: list[Any], device: int, settings: dict[str, Any]
) -> Boxed:
    on_engine = copy_of(gm)
    code = inner(on_engine, retarget(on_engine, inputs, device), **settings)
    _count_buffers(code, engine_device(device))
    graph = _C._CompiledGraph(code, device, _sources(gm, code))
    written = written_arguments(gm)
    # A capture cannot record C++ code on the host, nor refuse a wait that it does not see.
    is_capturable = not (ON_HOST or waits_for_values(gm) or torch.device("cpu") in devices_of(gm))
    traced = functools.cache(lambda: as_traced(gm))

    def run(arguments: list[Any]) -> Any:
        if _C._npu_isCurrentStreamCapturing():
            if not is_capturable:
                return traced()(arguments)
            for tensor in tensors_in(arguments):
                tensor.detach()  # A graph learns of its inputs from operators.
        if _C._is_tracing():
            return _run_for_sanitizer(graph, arguments, written)
        return graph(arguments)

    return boxed(run)


def _run_for_sanitizer(graph: Boxed, arguments: list[Any], written: set[int]) -> Any:
    """Tells it of the accesses, which it cannot see in generated code."""

    def on_npu(values: Any) -> list[torch.Tensor]:
        return [tensor for tensor in tensors_in(values) if tensor.device.type == "npu"]

    reads = on_npu(arguments)
    _C._trace_launch("compiled graph", reads, on_npu([arguments[i] for i in written]))
    results = graph(arguments)
    given = {tensor.untyped_storage() for tensor in reads}
    made = [tensor for tensor in on_npu(results) if tensor.untyped_storage() not in given]
    _C._trace_launch("compiled graph", [], made)
    return results


def _sources(gm: GraphModule, code: object) -> list[int]:
    positions = {node: i for i, node in enumerate(gm.graph.find_nodes(op="placeholder"))}
    strides = dict(enumerate(getattr(code, "output_strides", None) or ()))

    def source(index: int, result: object) -> int:
        # Only a recomputed random operator's node has no value.
        if not isinstance(result, Node) or ("val" in result.meta and not is_on_npu(result)):
            return _C._CompiledGraph.ELSEWHERE
        if result in positions and not _is_laid_out_anew(result, strides.get(index)):
            return positions[result]
        return _C._CompiledGraph.ON_DEVICE

    return [source(index, result) for index, result in enumerate(results_of(gm))]


def _is_laid_out_anew(argument: Node, strides: Sequence[object] | None) -> bool:
    """For a convolution's backward pass, Inductor may save a channels-last copy of an argument."""
    value = argument.meta.get("val")
    if strides is None or len(strides) < 4 or not isinstance(value, torch.Tensor):
        return False
    return list(map(str, strides)) != list(map(str, value.stride()))


def _count_buffers(code: object, engine: torch.device) -> None:
    """Lets the generated module allocate npu memory, so that peaks and limits include it."""
    name = f"empty_strided_{engine.type}"
    for module in PyCodeCache.modules:
        if module.key == getattr(code, "cache_key", None) and hasattr(module, name):
            setattr(module, name, _C._counted_empty(getattr(torch._C._dynamo.guards, f"_{name}")))


_install()
