"""The handlers' base class and registry, and the handler of attention's lengths."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

_Spec = tuple[str, int | str, str]
_Handler = TypeVar("_Handler", bound="type[NpuGraphOpHandler]")


class NpuGraphOpHandler:
    """Tells `auto_dispatch_capture` how to update an operator. Handlers are never instantiated."""

    # For each operator's name: ("arg", position, key) or ("kwarg", name, key), where `key` is
    # what the dict given to NPUGraph.update calls that argument.
    UPDATE_SPECS: ClassVar[dict[str, list[_Spec]]] = {}

    @classmethod
    def get_update_specs(cls, op_name: str) -> list[_Spec]:
        return cls.UPDATE_SPECS.get(op_name, [])

    @classmethod
    def prepare_capture(
        cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, Sequence[Any], dict[str, Any]]:
        """The call to capture in place of this one."""
        return func, args, kwargs

    @classmethod
    def postprocess_result(cls, result: Any, kwargs: dict[str, Any]) -> Any:
        """What the caller gets in place of the captured call's result."""
        return result

    @classmethod
    def record_wrap_kwarg(cls, key: str, value: Any, tensor_param_names: Sequence[str]) -> Any:
        """What the record keeps of a keyword argument."""
        return value

    @classmethod
    def update_args(cls, dispatch_record: Any, update_input: dict[str, Any]) -> None:
        """Changes the record's `args` and `kwargs`. Its `op_cache_entry` is the operator."""
        func = dispatch_record.op_cache_entry
        names = [argument.name for argument in func._schema.arguments]
        for _, place, key in cls._specs_of(func):
            if key not in update_input:
                continue
            position = place if isinstance(place, int) else names.index(place)
            value = update_input[key]
            if "List" in str(func._schema.arguments[position].type) and hasattr(value, "tolist"):
                value = value.tolist()
            if position < len(dispatch_record.args):
                dispatch_record.args[position] = value
            else:
                dispatch_record.kwargs[names[position]] = value

    @classmethod
    def _specs_of(cls, func: Any) -> list[_Spec]:
        specs = cls.get_update_specs
        return specs(func.__name__) or specs(func.overloadpacket.__name__)


_NPU_GRAPH_OP_HANDLERS: dict[str, type[NpuGraphOpHandler]] = {}


def register_npu_graph_handler(op_names: str | Iterable[str]) -> Callable[[_Handler], _Handler]:
    """A class decorator. A name is an overload's, such as "my_op.default", or all of "my_op"."""

    def register(handler: _Handler) -> _Handler:
        for name in [op_names] if isinstance(op_names, str) else op_names:
            _NPU_GRAPH_OP_HANDLERS[name] = handler
        return handler

    return register


def lengths_of(func: Any) -> list[str]:
    """The arguments in which an operator takes the lengths of its sequences from the host."""
    names = [argument.name for argument in func._schema.arguments]
    if func.__name__.partition(".")[0].endswith("_workspace"):  # Only sizes a buffer.
        return []
    return [name for name in names if name.startswith("actual_seq_") or name == "context_lens"]


class _Lengths(NpuGraphOpHandler):
    @classmethod
    def _specs_of(cls, func: Any) -> list[_Spec]:
        return [("kwarg", name, name) for name in lengths_of(func)]


def handler_of(func: Any, args: Sequence[Any]) -> type[NpuGraphOpHandler] | None:
    """Ascend updates attention that can write to given outputs, and packed training attention."""
    handlers = _NPU_GRAPH_OP_HANDLERS
    if handler := handlers.get(func.__name__) or handlers.get(func.overloadpacket.__name__):
        return handler
    if func.namespace not in ("npu", "atb") or not lengths_of(func):
        return None
    has_out = func._schema.is_mutable or "out" in func.overloadpacket.overloads()
    is_packed = any(isinstance(value, str) and value.upper() == "TND" for value in args)
    return _Lengths if has_out or is_packed else None
