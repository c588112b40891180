"""Functions and modules whose forward and backward passes are graph replays."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_npu import _C
from torch_npu.npu import _graph
from torch_npu.npu._devices import synchronize
from torch_npu.npu._graph import NPUGraph
from torch_npu.npu._pools import PoolHandle, graph_pool_handle
from torch_npu.npu.streams import stream
from torch_npu.utils._error_code import ErrCode, graph_error

_Tensors = Sequence[torch.Tensor]


def _check(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(f"make_graphed_callables: {message}" + graph_error(ErrCode.PARAM))


def _leaves_behind(outputs: _Tensors) -> list[torch.Tensor]:
    """The tensors that a backward pass from these gives a gradient."""
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(out).node for out in outputs]
    seen = {}
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = getattr(node, "variable", None)
            pending += [following for following, _ in node.next_functions]
    return [leaf for leaf in seen.values() if leaf is not None]


class _Graphed:
    """One callable's two graphs, and the tensors that they read and write."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], allow_unused: bool):
        self.function, self.allow_unused = function, allow_unused
        samples, structure = pytree.tree_flatten(args)
        _check(
            all(isinstance(each, torch.Tensor) for each in samples),
            "sample_args must contain only tensors",
        )
        self.inputs = [each.detach().clone().requires_grad_(each.requires_grad) for each in samples]
        self.args = pytree.tree_unflatten(self.inputs, structure)
        self.modules: list[torch.nn.Module] = []
        self.own_parameters: _Tensors = ()
        if isinstance(function, torch.nn.Module):
            _check(
                not (
                    function._forward_hooks
                    or function._forward_pre_hooks
                    or function._backward_hooks
                ),
                "a module must have no hooks yet; register them afterwards",
            )
            _check(
                not any(buffer.requires_grad for buffer in function.buffers()),
                "a module's buffers must have requires_grad=False",
            )
            self.function, self.modules = function.forward, list(function.modules())
            self.own_parameters = tuple(function.parameters())
        self.mode = self._mode()
        self.forward_graph, self.backward_graph = NPUGraph(), NPUGraph()
        self.later: list[_Graphed] = []  # Those that share the pool, and were captured after this.
        self.saved_for: object = None  # The call whose activations the pool holds.

    def _mode(self) -> object:
        """What decides the callable's work, besides its arguments."""
        return (
            [module.training for module in self.modules],
            [
                (id(parameter), parameter.requires_grad)
                for module in self.modules
                for parameter in module._parameters.values()
                if parameter is not None
            ],
            torch.is_autocast_enabled("npu") and torch.get_autocast_dtype("npu"),
        )

    def _forward(self) -> None:
        versions = [each._version for each in self.inputs]
        self.outputs, self.structure = pytree.tree_flatten(self.function(*self.args))
        self.written = [i for i, each in enumerate(self.inputs) if each._version != versions[i]]
        self.differentiable = [out for out in self.outputs if out.requires_grad]
        found = dict.fromkeys([*self.own_parameters, *_leaves_behind(self.differentiable)])
        inputs = set(self.inputs)
        self.parameters = [each for each in found if each not in inputs]

    def _gradients(self, output_grads: _Tensors) -> list[torch.Tensor | None]:
        """One for each input and parameter."""
        sources = [*self.inputs, *self.parameters]
        found = iter(
            torch.autograd.grad(
                self.differentiable,
                [each for each in sources if each.requires_grad],
                output_grads,
                retain_graph=True,  # So that the pass can be repeated.
                allow_unused=self.allow_unused,
            )
        )
        return [next(found) if each.requires_grad else None for each in sources]

    def warm_up(self) -> None:
        self._forward()
        if self.differentiable:
            self._gradients([torch.zeros_like(out) for out in self.differentiable])
        self.outputs = self.differentiable = []

    def capture_forward(self, pool: PoolHandle) -> None:
        with _graph.graph(self.forward_graph, pool):
            self._forward()

    def capture_backward(self, pool: PoolHandle) -> None:
        self.output_grads = [torch.empty_like(out) for out in self.differentiable]
        if self.differentiable:
            with _graph.graph(self.backward_graph, pool):
                self.grads = self._gradients(self.output_grads)
        # Their history would tie the parameters' gradients to the capturing stream.
        self.has_gradient = [out.requires_grad for out in self.outputs]
        self.outputs, self.differentiable = [out.detach() for out in self.outputs], []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._mode() != self.mode:
            return self.function(*args, **kwargs)
        _check(not kwargs, f"the arguments must be positional, got {list(kwargs)}")
        inputs = pytree.tree_leaves(args)
        for what, read in (("shapes", lambda t: list(t.shape)), ("dtypes", lambda t: t.dtype)):
            given, expected = ([*map(read, each)] for each in (inputs, self.inputs))
            _check(given == expected, f"the arguments must have {what} {expected}, got {given}")
        pairs = zip(inputs, self.inputs, strict=True)
        if torch.is_grad_enabled() and any(a.requires_grad > b.requires_grad for a, b in pairs):
            return self.function(*args)
        outputs = _Replay.apply(self, *inputs, *self.parameters)
        for i in self.written:
            inputs[i].copy_(self.inputs[i])
        return pytree.tree_unflatten(outputs, self.structure)

    def replay(self, graph: NPUGraph, targets: _Tensors, values: _Tensors) -> None:
        for target, value in zip(targets, values, strict=False):
            target.copy_(value)
        graph.replay()
        for other in self.later:
            other.saved_for = None


class _Replay(torch.autograd.Function):
    """Copies its results out, since the next replay overwrites them."""

    @staticmethod
    def forward(ctx: Any, graphed: _Graphed, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        graphed.replay(graphed.forward_graph, graphed.inputs, inputs)
        ctx.graphed = graphed
        ctx.call = graphed.saved_for = object()
        outputs = tuple(out.clone() for out in graphed.outputs)
        pairs = zip(outputs, graphed.has_gradient, strict=True)
        ctx.mark_non_differentiable(*(out for out, wanted in pairs if not wanted))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        graphed: _Graphed = ctx.graphed
        if graphed.saved_for is not ctx.call:
            _C._refuse(
                "graph-stale-input",
                "make_graphed_callables: a later replay has overwritten what this backward pass "
                "needs. Run each callable once, in their order, and then the backward passes",
            )
        pairs = zip(grads, graphed.has_gradient, strict=True)
        given = [grad for grad, wanted in pairs if wanted]
        graphed.replay(graphed.backward_graph, graphed.output_grads, given)
        return None, *(None if grad is None else grad.clone() for grad in graphed.grads)


def _install(graphed: _Graphed) -> Callable[..., Any]:
    if not graphed.modules:
        return graphed
    graphed.modules[0].forward = graphed
    return graphed.modules[0]


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: PoolHandle | None = None,
) -> Any:
    """Graphs a callable, or a tuple of them in the order in which they will run.

    A module is changed in place. A call runs eagerly if the training mode or autocast differs from
    that of now, or if it needs other gradients.
    """
    _check(
        not (torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled()),
        "autocast must have cache_enabled=False",
    )
    if not isinstance(callables, tuple):
        return make_graphed_callables(
            (callables,), (sample_args,), num_warmup_iters, allow_unused_input, pool
        )[0]
    _check(
        len(callables) == len(sample_args),
        f"sample_args must hold a tuple for each of the {len(callables)} callables",
    )
    every = [
        _Graphed(*pair, allow_unused_input) for pair in zip(callables, sample_args, strict=True)
    ]

    synchronize()
    with stream(_graph.graph._default_stream()):
        for graphed in every:
            for _ in range(num_warmup_iters):
                graphed.warm_up()

    # The graphs share a pool, so they are captured in the order of their replays.
    pool = graph_pool_handle() if pool is None else pool
    for i, graphed in enumerate(every):
        graphed.later = every[i + 1 :]
        graphed.capture_forward(pool)
    for graphed in reversed(every):
        graphed.capture_backward(pool)
    return tuple(map(_install, every))
