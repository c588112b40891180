"""The `npugraphs` backend: each traced graph is captured and replayed, and no code is generated."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule

from torch_npu._compile.as_traced import as_traced
from torch_npu._compile.graphs import Boxed
from torch_npu._compile.replay import CAPTURE_LIMIT, Role, replayed

__all__ = ["NpugraphsBackend", "npugraph_mark_step_begin", "npugraphs"]

npugraph_mark_step_begin = torch.compiler.npugraph_mark_step_begin  # type: ignore[attr-defined]


def _role(gm: GraphModule, *, backward: bool = False, saves: bool = False) -> Role:
    if backward:
        placeholders = gm.graph.find_nodes(op="placeholder")
        return Role([i for i, node in enumerate(placeholders) if "tangents" not in node.name])
    context = TracingContext.try_get()
    if context is None or context.fw_metadata is None:
        return Role()
    known = context.fw_metadata
    return Role(known.static_input_indices, known.num_forward if saves else None)


def _backend(
    prepare: Callable[[GraphModule, Sequence[Any]], object] | None = None,
    limit: int = CAPTURE_LIMIT,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """`prepare` may change each graph that AOTAutograd gives."""

    def compiler(**kind: bool) -> Callable[[GraphModule, Sequence[Any]], Boxed]:
        def compile_graph(gm: GraphModule, example_inputs: Sequence[Any]) -> Boxed:
            if prepare is not None:
                prepare(gm, example_inputs)
            return replayed(as_traced(gm), gm, _role(gm, **kind), limit)

        return compile_graph

    return aot_autograd(
        fw_compiler=compiler(saves=True),
        bw_compiler=compiler(backward=True),
        inference_compiler=compiler(),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=dict(decompositions or {}),
        keep_inference_input_mutations=True,
    )


def npugraphs(dynamo_model: GraphModule, dynamo_inputs: Sequence[Any]) -> Any:
    return _backend()(dynamo_model, dynamo_inputs)


class NpugraphsBackend:
    compiler_name = "npugraphs"

    def __call__(self, model: GraphModule, inputs: Sequence[Any]) -> Any:
        return npugraphs(model, inputs)
