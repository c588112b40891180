"""Teaches Dynamo `torch.npu`, for which it has hooks only in part."""

import inspect
from typing import Any

import torch
from torch._dynamo import trace_rules
from torch._dynamo.utils import common_constant_types
from torch._dynamo.variables import TorchInGraphFunctionVariable, UserDefinedClassVariable
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.ctx_manager import AutocastModeVariable

from torch_npu import npu
from torch_npu._compile import (
    chip_rules,
    control_flow,
    formats,
    options,
    quantiles,
    random_state,
    results,
    traced_forms,
)
from torch_npu._patches import Patch
from torch_npu.npu._devices import _NPUDeviceProperties
from torch_npu.utils import _dynamo_device  # noqa: F401  (registers the device)

_CONSTANT = (
    "current_device",
    "device_count",
    "get_device_name",
    "get_device_properties",
    "get_soc_version",
    "is_available",
    "is_bf16_supported",
)

# A call to one of these modules' other functions breaks the graph, as one to torch.cuda's does.
_OPAQUE = ("_devices", "_graph", "_state", "graphs", "memory", "random", "streams")

_PATCH = Patch("Dynamo knows a device's functions and classes by fixed tables.")


def install() -> None:
    for module in _OPAQUE:
        trace_rules.add(f"torch_npu.npu.{module}")
    _fold_queries()
    _trace_streams()
    _trace_autocast()
    chip_rules.install()
    control_flow.install()
    formats.install()
    options.handle_shapes()
    quantiles.install()
    random_state.install()
    results.install()
    traced_forms.install()


def _trace_in_graph(*names: str) -> None:
    # The first is what Dynamo builds its table from, and the second is that table.
    rule = TorchInGraphFunctionVariable
    _PATCH.add(trace_rules.torch_name_rule_map, [{f"torch_npu.npu.{name}": rule for name in names}])
    _PATCH.add(trace_rules.get_torch_obj_rule_map(), {getattr(npu, name): rule for name in names})


def _fold_queries() -> None:
    _trace_in_graph(*_CONSTANT)
    tables: Any = torch_variables
    _PATCH.add(tables.constant_fold_functions, {getattr(npu, name): None for name in _CONSTANT})
    _PATCH.add(tables.constant_fold_functions_need_guards, {npu.current_device: None})
    _PATCH.add(common_constant_types, [_NPUDeviceProperties])


def _trace_streams() -> None:
    _trace_in_graph("stream")
    TorchInGraphFunctionVariable._get_handlers.cache_clear()
    _PATCH.add(UserDefinedClassVariable._in_graph_classes(), [npu.Stream, npu.Event])

    handlers = TorchInGraphFunctionVariable._get_handlers()
    _PATCH.add(handlers, {npu.current_stream: handlers[torch.accelerator.current_stream]})
    _trace_in_graph("current_stream")


def _trace_autocast() -> None:
    """Dynamo knows the subclasses of torch.autocast by a fixed list."""
    variable: Any = torch_variables.TorchCtxManagerClassVariable
    stock = variable.call_function

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if self.value is not npu.amp.autocast:
            return stock(self, tx, args, kwargs)
        bound = inspect.signature(self.value).bind(*args, **kwargs)
        bound.apply_defaults()
        create: Any = AutocastModeVariable.create
        return create(torch.autocast, ["npu"], dict(bound.arguments))

    _PATCH.set(variable, call_function=call_function)
    _PATCH.add(torch_variables.supported_ctx_manager_classes, {npu.amp.autocast: None})
