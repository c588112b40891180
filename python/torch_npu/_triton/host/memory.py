"""Loads, stores and atomic operations, none of which can leave a tensor's storage."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torch_npu._triton.host import elementwise, formats
from torch_npu._triton.host.addresses import rows_and_columns
from torch_npu._triton.host.batch import Batch
from torch_npu._triton.host.formats import Array, spread
from torch_npu._triton.host.regions import Region
from torch_npu._triton.pointers import ANYWHERE
from torch_npu._triton.program import Op, Type

_FEW = 4096  # Up to this many elements, looking for whole rows costs more than it saves.
_ATOMIC = {
    "ADD": "add",
    "MAX": "maxsi",
    "MIN": "minsi",
    "UMAX": "maxui",
    "UMIN": "minui",
    "AND": "and",
    "OR": "or",
    "XOR": "xor",
}


class Access:
    """One operation, after `split_addresses`. Its methods take a batch, then its operands."""

    def __init__(self, op: Op, origins: set[int], is_aligned: bool) -> None:
        self._op = op
        self._terms = op.attributes[0]
        self._type: Type = op.attributes[1]
        self._bits = formats.bits_of(self._type)
        self._shift = self._type.itemsize.bit_length() - 1
        self._origins = sorted(origins - {ANYWHERE})
        self._goes_anywhere = ANYWHERE in origins
        self._is_direct = is_aligned and len(origins) == 1 and not self._goes_anywhere

    def _split(self, operands: Sequence[Array]) -> tuple[Array, Array | None, list[Array]]:
        count = len(self._terms)
        return (*rows_and_columns(self._terms, operands[:count]), list(operands[count:]))

    # Element by element

    def _pieces(
        self, batch: Batch, addresses: Array, mask: Array | None, programs: int
    ) -> Iterator[tuple[Any, Any, Array]]:
        """For each storage: its elements, which lanes go there, and to which elements."""
        addresses = spread(addresses, self._type.shape, programs)
        lanes: Any = ... if mask is None else spread(mask, self._type.shape, programs)
        regions = [batch.launch.regions[origin] for origin in self._origins]
        if self._is_direct:
            index = (addresses[lanes] - regions[0].start) >> self._shift
            if not index.size:
                return
            if index.view(np.uint64).max() < regions[0].size >> self._shift:
                yield regions[0].elements(self._bits), lanes, index
                return
        left: Array = np.ones(addresses.shape, bool) if mask is None else lanes.copy()
        while left.any():
            first = int(left.argmax())
            address = int(addresses.flat[first])
            region = next((r for r in self._near(batch, address) if self._holds(r, address)), None)
            if region is None:
                self._refuse(batch, first // self._type.numel, address, regions)
                left &= np.logical_or.reduce([self._holds(r, addresses) for r in regions])
                continue
            lanes = left & self._holds(region, addresses)
            left &= ~lanes
            index = (addresses[lanes] - region.start) >> self._shift
            yield region.elements(self._bits), lanes, index

    def _near(self, batch: Batch, address: int) -> Iterator[Region]:
        yield from (batch.launch.regions[origin] for origin in self._origins)
        if self._goes_anywhere:
            yield from batch.launch.regions.values()
            yield from batch.launch.allocations.nearest(address)

    def _holds(self, region: Region, address: Any) -> Any:
        offset, size = address - region.start, self._type.itemsize
        return (offset >= 0) & (offset <= region.size - size) & (offset % size == 0)

    def _refuse(self, batch: Batch, row: int, address: int, regions: list[Region]) -> None:
        verb, size = "loads" if self._op.name == "load" else "writes", self._type.itemsize
        deed = f"{verb} the address {address:#x}, which is in no tensor"
        if regions:
            region = min(regions, key=lambda one: abs(address - one.origin))
            first = (region.start - region.origin) // size
            deed = (
                f"{verb} element {(address - region.origin) // size} of {region.name}, whose "
                f"storage has the elements {first} to {first + region.size // size - 1}"
            )
        if address % size:
            deed = f"{verb} {self._type.element} at {address:#x}, which is not aligned"
        batch.refuse_access(self._op, row, deed)

    # Row by row

    def _whole_rows(
        self, batch: Batch, rows: Array, columns: Array | None, mask: Array | None, programs: int
    ) -> tuple[Array, Array, Array, Array | None] | None:
        """Where rows are evenly strided, gives every possible row, and the one for each row here.

        Then which rows these are valid for, and the mask of the lanes that remain, if any do.
        """
        if columns is None or rows.shape[-1] != 1 or not self._is_direct:
            return None
        region = batch.launch.regions[self._origins[0]]
        if programs * self._type.numel <= _FEW or region.gpu is not None:
            return None
        steps, width = np.diff(columns.reshape(-1)), columns.size
        if mask is not None and mask.shape[-1] > 1:  # Leave out the columns that no row wants.
            width -= int(mask.reshape(-1, width).any(0)[::-1].argmax())
        stride = int(steps[0])
        count = (region.size - (width - 1) * stride) >> self._shift
        if stride <= 0 or count <= 0 or (steps != stride).any():
            return None
        shape = self._type.shape[:-1]
        starts = spread(
            (rows[..., 0] + (columns.flat[0] - region.start)) >> self._shift, shape, programs
        )
        whole = (starts >= 0) & (starts < count)
        if mask is not None and self._op.name == "store":
            whole &= mask[..., :width].all(-1)
        rest = None
        if not whole.all() and (mask is None or (mask.any(-1) & ~whole).any()):
            rest = ~whole[..., None] if mask is None else mask & ~whole[..., None]
        strides = self._type.itemsize, stride
        table = np.ndarray((count, width), self._bits, region.elements(self._bits), 0, strides)
        return table, starts, whole, rest

    # The operations

    def load(self, batch: Batch, *operands: Array) -> Array:
        rows, columns, given = self._split(operands)
        mask, other = given if given and not given[0].all() else (None, None)
        programs = len(rows) if mask is None else max(len(rows), len(mask))
        shape, remaining = (programs, *self._type.shape), mask
        if found := self._whole_rows(batch, rows, columns, mask, programs):
            table, starts, whole, remaining = found
            bits = table[np.where(whole, starts, 0)]
            if bits.shape != shape:
                bits, some = np.zeros(shape, self._bits), bits
                bits[..., : some.shape[-1]] = some
            if remaining is not None:
                bits[~whole] = 0
        else:
            bits = np.zeros(shape, self._bits)
        if not found or remaining is not None:
            addresses = rows if columns is None else rows + columns
            for elements, lanes, index in self._pieces(batch, addresses, remaining, programs):
                bits[lanes] = elements[index]
        values = formats.decoded(bits, self._type)
        if mask is None or other is None:
            return values
        if len(other) > programs:
            return np.where(mask, values, other)
        np.copyto(values, other, where=~mask)
        return values

    def store(self, batch: Batch, *operands: Array) -> tuple[()]:
        rows, columns, (value, *masks) = self._split(operands)
        mask = masks[0] if masks and not masks[0].all() else None
        programs = max(len(rows), len(value), 1 if mask is None else len(mask))
        bits = spread(formats.encoded(value, self._type), self._type.shape, programs)
        if found := self._whole_rows(batch, rows, columns, mask, programs):
            table, starts, whole, mask = found
            chosen: Any = ... if whole.all() else whole
            table[starts[chosen]] = bits[..., : table.shape[1]][chosen]
            if mask is None:
                return ()
        addresses = rows if columns is None else rows + columns
        for elements, lanes, index in self._pieces(batch, addresses, mask, programs):
            elements[index] = bits[lanes]
        return ()

    def atomic(self, batch: Batch, *operands: Array, wants_old: bool) -> Array:
        rows, columns, given = self._split(operands)
        type_, programs = self._type, len(batch.programs)
        mask = given.pop() if self._op.name == "atomic_rmw" else None
        old = np.zeros((programs, *type_.shape), formats.dtype_of(type_))
        addresses = rows if columns is None else rows + columns
        for elements, lanes, index in self._pieces(batch, addresses, mask, programs):
            places, cells = np.unique(index.reshape(-1), return_inverse=True)
            held = formats.decoded(elements[places], type_)
            values = [spread(x, type_.shape, programs)[lanes].reshape(-1) for x in given]
            update = self._update()
            if isinstance(update, np.ufunc) and not wants_old:
                update.at(held, cells, *values)
            else:
                old[lanes] = _one_by_one(update, held, cells, values).reshape(index.shape)
            elements[places] = formats.encoded(held, type_)
        return old

    def _update(self) -> elementwise.Function:
        type_ = self._type
        if self._op.name == "atomic_cas":
            return lambda old, expected, new: np.where(
                formats.encoded(old, type_) == formats.encoded(expected, type_), new, old
            )
        kind = self._op.attributes[2].name
        if kind == "XCHG":
            return lambda _, new: new
        if kind == "FADD" and formats.is_narrow(type_):
            return lambda old, more: formats.rounded(old + more, type_)
        return np.add if kind == "FADD" else elementwise.EXACT[_ATOMIC[kind]]


def _one_by_one(
    update: elementwise.Function, held: Array, cells: Array, values: list[Array]
) -> Array:
    """Updates `held[cells]` in order, and returns what each update found."""
    order = np.argsort(cells, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(cells[order], cells[order])
    by_turn = order[np.argsort(turns, kind="stable")]
    old = np.empty(len(cells), held.dtype)
    for lanes in np.split(by_turn, np.cumsum(np.bincount(turns))[:-1]):
        old[lanes] = held[cells[lanes]]
        held[cells[lanes]] = update(old[lanes], *(value[lanes] for value in values))
    return old
