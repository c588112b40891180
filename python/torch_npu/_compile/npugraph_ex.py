"""The `npugraph_ex` backend: `npugraphs`, after the user's passes."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch._inductor import pattern_matcher
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch.fx import GraphModule

from torch_npu import _warnings
from torch_npu._compile.as_traced import as_traced
from torch_npu._compile.replay import CAPTURE_LIMIT, replayed
from torch_npu.utils import _graph_tree

_replacements = pattern_matcher.PatternMatcherPass()
# Whatever these say, moving inputs and all results are copied, and only what the program writes in
# place is.
_ALWAYS_SAFE = {"clone_input", "clone_output", "inplace_pass", "input_inplace_pass"}


def register_replacement(
    search_fn: Callable[..., Any],
    replace_fn: Callable[..., Any],
    example_inputs: Iterable[Any],
    trace_fn: Callable[..., Any] | None,
    **settings: Any,
) -> Any:
    if trace_fn in (None, pattern_matcher.fwd_only):
        # This backend decomposes nothing, so neither may its patterns.
        trace_fn = functools.partial(pattern_matcher.fwd_only, get_decomp_fn=dict)
    register: Callable[..., Any] = pattern_matcher.register_replacement
    return register(
        search_fn, replace_fn, list(example_inputs), trace_fn, _replacements, **settings
    )


class Compiler:
    def __init__(self, options: dict[str, Any] | None) -> None:
        self._options = dict(options or {})
        others = dict(self._options)
        self._limit = int(others.pop("capture_limit", CAPTURE_LIMIT))
        if others.pop("force_eager", False):
            self._limit = 0
        self._replaces = others.pop("pattern_fusion_pass", True)
        self._before = others.pop("post_grad_custom_pre_pass", None)
        self._after = others.pop("post_grad_custom_post_pass", None)
        for name in others.keys() - _ALWAYS_SAFE:
            _warnings.warn_no_effect(f"The npugraph_ex option {name}")

    def is_plain(self) -> bool:
        """Whether the user has asked neither to change graphs nor to run them eagerly."""
        changes = self._before or self._after or (self._replaces and _replacements.patterns)
        return self._limit > 0 and not changes

    def backend(
        self, decompositions: Mapping[Any, Callable[..., Any]] | None = None
    ) -> Callable[..., Any]:
        return _graph_tree._backend(self._run_passes, self._limit, decompositions)

    def compile(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        """For a graph that has been through AOTAutograd."""
        self._run_passes(gm, example_inputs)
        run = replayed(as_traced(gm), gm, _graph_tree._role(gm), self._limit)
        return lambda *arguments: run(list(arguments))

    def _run_passes(self, gm: GraphModule, example_inputs: Sequence[Any]) -> None:
        if self._before is not None:
            self._before(gm, example_inputs, self._options)
        if self._replaces and _replacements.patterns:
            remove_noop_ops(gm.graph)  # As the patterns have been through it.
            _replacements.apply(gm.graph)
            pattern_matcher.stable_topological_sort(gm.graph)
        if self._after is not None:
            self._after(gm, example_inputs, self._options)
        gm.graph.lint()
        gm.recompile()
