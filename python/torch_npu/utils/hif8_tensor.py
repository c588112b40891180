"""A tensor that is kept in HiFloat8 and used as float32, float16 or bfloat16."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_npu._dtype_codes import DTYPE_CODES
from torch_npu._records import record_of
from torch_npu.npu._calls import by_name
from torch_npu.utils import _restoring
from torch_npu.utils._error_code import ErrCode, pta_error

__all__: list[str] = []

aten = torch.ops.aten

_HIFLOAT8 = DTYPE_CODES["hifloat8"]
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _encode(values: Tensor) -> Tensor:
    codes: Tensor = torch.ops.npu.npu_dtype_cast(values, _HIFLOAT8)
    return codes


def _decode(codes: Tensor, dtype: torch.dtype) -> Tensor:
    values: Tensor = torch.ops.npu.npu_dtype_cast(codes, dtype, _HIFLOAT8)
    return values


def _on_npu(tensor: Tensor) -> Tensor:
    return tensor if tensor.device.type == "npu" else tensor.to("npu")


class _StraightThrough(torch.autograd.Function):
    """`convert(tensor)`, with the gradient of the identity."""

    @staticmethod
    def forward(_context: Any, tensor: Tensor, convert: Any) -> Any:
        return convert(tensor)

    @staticmethod
    def backward(_context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


# These would make a HiFloat8Tensor's codes another tensor's elements, or the reverse.
_REINTERPRETING = (aten.view.dtype, aten._neg_view.default, aten.view_as_complex.default)
# These address their input's whole storage.
_BY_STRIDES = (aten.as_strided_copy, aten.as_strided_scatter, aten._reshape_alias_copy)


def _refusal(op: Any, rule: str) -> RuntimeError:
    return RuntimeError(
        f"{op.name()}: {rule}. Call from_hifloat8() first" + pta_error(ErrCode.NOT_SUPPORT)
    )


def _keeps_codes(op: Any) -> bool:
    copies = aten.clone.default, aten._unsafe_view.default, aten.record_stream.default
    return op.is_view or torch.Tag.inplace_view in op.tags or op in copies


def _written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Also what batch norms, collectives and our operators write, where schemas do not say so."""
    given = by_name(op, args, kwargs)
    if op.namespace == "c10d":
        return tree_leaves(args[0]) if op._schema.name.endswith("_") else []
    if record := record_of(op):
        return tree_leaves([given.get(name) for name in record.writes])
    info = torch._C._SchemaInfo(op._schema)
    info.add_argument_values({name: on for name, on in given.items() if isinstance(on, bool)})
    return tree_leaves([value for name, value in given.items() if info.is_mutable(name)])


class _HiFloat8Tensor(Tensor):
    """Holds one-byte codes in `_data`, with no scale, and reports the nominal `dtype`.

    Views and clones keep the codes. Other operators decode first, and encode what they write.
    """

    _data: Tensor

    def __new__(cls, *, data: Tensor, dtype: torch.dtype = torch.float32) -> "_HiFloat8Tensor":
        if data.element_size() != 1 or data.requires_grad or dtype not in _FLOATS:
            raise ValueError(
                "HiFloat8Tensor takes data of 1-byte elements that needs no gradient, and a dtype "
                f"of float32, float16 or bfloat16, got {data.dtype} data with "
                f"requires_grad={data.requires_grad} and {dtype}" + pta_error(ErrCode.VALUE)
            )
        with torch.inference_mode(data.is_inference()):  # A view is of its base's kind.
            codes = _on_npu(data).view(torch.uint8)
            geometry = codes.shape, codes.stride(), codes.storage_offset()
            self = Tensor._make_wrapper_subclass(cls, *geometry, dtype=dtype, device=codes.device)
        self._data = codes
        return self

    @classmethod
    def make_like(
        cls, tensor: "_HiFloat8Tensor", *, data: Tensor, **kwargs: Any
    ) -> "_HiFloat8Tensor":
        """Other codes, with the dtype of `tensor` unless one is given."""
        return cls(data=data, **{"dtype": tensor.dtype, **kwargs})

    @classmethod
    def to_hifloat8(cls, tensor: Tensor) -> "_HiFloat8Tensor":
        """Rounds to nearest, with ties away from zero. From 40960 on, that is infinity."""
        values = _on_npu(tensor if tensor.dtype in _FLOATS else tensor.float())
        encoded: _HiFloat8Tensor = _StraightThrough.apply(
            values, lambda values: cls(data=_encode(values), dtype=values.dtype)
        )
        return encoded

    def from_hifloat8(self, dtype: torch.dtype | None = None) -> Tensor:
        """The exact values, as a plain tensor."""
        dtype = dtype or self.dtype
        exact = dtype if dtype in _FLOATS else torch.float32
        values: Tensor = _StraightThrough.apply(self, lambda self: _decode(self._data, exact))
        return values.to(dtype)

    def to_dtype(self, dtype: torch.dtype) -> "_HiFloat8Tensor":
        """The same codes under another nominal dtype."""
        relabelled: _HiFloat8Tensor = _StraightThrough.apply(
            self, lambda self: type(self)(data=self._data, dtype=dtype)
        )
        return relabelled

    def float(self, **layout: Any) -> Tensor:
        return self.from_hifloat8(torch.float32).float(**layout)

    def half(self, **layout: Any) -> Tensor:
        return self.from_hifloat8(torch.float16).half(**layout)

    def bfloat16(self, **layout: Any) -> Tensor:
        return self.from_hifloat8(torch.bfloat16).bfloat16(**layout)

    def tolist(self) -> Any:
        return self.from_hifloat8().tolist()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, tensor: Tensor) -> None:
        tensor = tensor.detach()
        encoded = tensor if isinstance(tensor, _HiFloat8Tensor) else self.to_hifloat8(tensor)
        Tensor.data.__set__(self, encoded)  # type: ignore[attr-defined]
        self._data = encoded._data

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"HiFloat8Tensor(data={_decode(self._data, self.dtype)})"

    # Ascend's files name this method, so it must keep its name and its class's.
    @classmethod
    def _make_in_reduce_ex(cls, data: Tensor, dtype: torch.dtype) -> "_HiFloat8Tensor":
        if data.device.type != "npu":
            data = _restoring.moved(data, lambda storage: storage.npu())
        return cls(data=data, dtype=dtype)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        make, arguments = _HiFloat8Tensor._make_in_reduce_ex, (self._data, self.dtype)
        state = {name: value for name, value in vars(self).items() if name != "_data"}
        state |= {"requires_grad": True} if self.requires_grad else {}
        if not state:
            return make, arguments
        return torch._tensor._rebuild_from_type_v2, (make, type(self), arguments, state)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["_data"], self.dtype

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], dtype: torch.dtype, *_: object) -> Tensor:
        return _HiFloat8Tensor(data=parts["_data"], dtype=dtype)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, _types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode, composites such as to() and reshape() arrive whole.
        if op.is_view and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op is aten.set_.source_Tensor and type(args[0]) is type(args[1]):
            return args[0]._take_codes(args[1]._data)
        if op in _REINTERPRETING or op.overloadpacket is aten.set_:
            raise _refusal(op, "a HiFloat8Tensor shares its codes only with its own kind")
        if _keeps_codes(op) and isinstance(self := args[0], cls):
            codes = op(self._data, *args[1:], **kwargs)
            if torch.Tag.inplace_view in op.tags:
                return self._take_codes(codes)
            result = tree_map_only(Tensor, lambda data: cls.make_like(self, data=data), codes)
            return return_and_correct_aliasing(op, args, kwargs, result) if op.is_view else result

        written = [tensor for tensor in _written(op, args, kwargs) if isinstance(tensor, cls)]
        if written and "c10d" in op.namespace:
            raise _refusal(op, "a collective cannot write to a HiFloat8Tensor")
        ours = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)}
        whole = op.overloadpacket in _BY_STRIDES
        values = {key: tensor._values_for(whole) for key, tensor in ours.items()}
        plain_args, plain_kwargs = tree_map_only(cls, lambda t: values[id(t)], (args, kwargs))
        result = op(*plain_args, **plain_kwargs)

        for tensor in {id(tensor): tensor for tensor in written}.values():
            codes = _encode(values[id(tensor)])
            if codes.shape != tensor.shape:  # An out= argument that was resized.
                tensor._take_codes(tensor._data.resize_(codes.shape))
            tensor._data.copy_(codes)
        owners = {id(values[id(tensor)]): tensor for tensor in written}
        return tree_map_only(Tensor, lambda tensor: owners.get(id(tensor), tensor), result)

    def _values_for(self, whole_storage: bool) -> Tensor:
        codes = self._data
        if not whole_storage:
            return _decode(codes, self.dtype)
        flat = _decode(codes.as_strided((codes.untyped_storage().nbytes(),), (1,), 0), self.dtype)
        return flat.as_strided(codes.shape, codes.stride(), codes.storage_offset())

    def _take_codes(self, codes: Tensor) -> "_HiFloat8Tensor":
        """Takes their shape too."""
        other = self.make_like(self, data=codes)
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self._data = other._data
        return self
