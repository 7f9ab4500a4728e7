"""The formulas of quantised editions: small codes, made floats again by their scales."""

import math
from dataclasses import dataclass

import numpy as np

from neuron_loader.checkpoint.computed.arithmetic import expand, unpack
from neuron_loader.checkpoint.computed.operands import Operands
from neuron_loader.checkpoint.computed.place import TILE_COLUMNS, Formula, covering
from neuron_loader.checkpoint.text import DOWNLOAD_AGAIN
from neuron_loader.checkpoint.types import SourceTensor
from neuron_loader.dtypes import Array, itemsize, widen
from neuron_loader.errors import InputError


@dataclass(frozen=True)
class Codes:
    """A matrix of small numbers, each an element of `tensor` or a field of one."""

    tensor: SourceTensor
    order: tuple[int, ...] = ()
    """Where in an element each of its values lies, counting fields from the lowest. Empty if nothing is packed."""
    axis: int = 1
    """The axis along which values share an element."""
    offset: int = 0
    """Taken from each field."""
    word_offset: int = 0
    """Added to each element before it is unpacked."""

    @property
    def shape(self) -> tuple[int, ...]:
        count = len(self.order) or 1
        return tuple(size * count if axis == self.axis else size for axis, size in enumerate(self.tensor.shape))

    def fields(self, rows: range, columns: range, operands: Operands) -> Array:
        """Packed values, as bytes."""
        count, size = len(self.order), itemsize(self.tensor.dtype)
        tensor, lines, along = (self.tensor, rows, columns) if self.axis else (self.tensor.T, columns, rows)
        words = operands.read(tensor, lines, covering(along, count)).view(f"u{size}")
        if self.word_offset:
            words = words + words.dtype.type(self.word_offset)
        codes = unpack(words, 8 * size // count, self.order)[:, along.start % count :][:, : len(along)]
        return codes if self.axis else codes.T

    def numbers(self, rows: range, columns: range, operands: Operands) -> Array:
        """As a new float32 array."""
        if not self.order:
            return widen(operands.read(self.tensor, rows, columns))
        numbers: Array = np.subtract(self.fields(rows, columns, operands), self.offset, dtype=np.float32, order="C")
        return numbers


@dataclass(frozen=True)
class Expanded(Formula):
    """(code - zero) * scale, where each block of codes has one scale and one zero."""

    codes: Codes
    scales: SourceTensor
    block: tuple[int, ...]
    zeros: Codes | None = None
    groups: SourceTensor | None = None
    """For act-order: one row or one column, which says what block each of our columns or rows belongs to."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def bulk(self) -> SourceTensor:
        return self.codes.tensor

    @property
    def sides(self) -> tuple[SourceTensor, ...]:
        return tuple(filter(None, (self.scales, self.zeros.tensor if self.zeros else None, self.groups)))

    @property
    def scratch(self) -> int:
        """With act-order, a tile may need the scales of every group."""
        return 12 * TILE_COLUMNS * self.scales.shape[self.groups.shape[0] == 1] if self.groups else 0

    def tile(self, rows: range, columns: range, operands: Operands) -> Array:
        blocks = [self._blocks(axis, indexes, operands) for axis, indexes in enumerate((rows, columns))]
        down, across = (range(int(each.min()), int(each.max()) + 1) for each in blocks)

        def spread(per_block: Array) -> Array:
            if len(across) > 1:
                per_block = per_block.take(blocks[1] - across.start, axis=1)
            return per_block.take(blocks[0] - down.start, axis=0) if len(down) > 1 else per_block

        scales = spread(widen(operands.read(self.scales, down, across)))
        zeros = spread(self.zeros.numbers(down, across, operands)) if self.zeros else None
        return expand(self.codes.numbers(rows, columns, operands), scales, zeros)

    def _blocks(self, axis: int, indexes: range, operands: Operands) -> Array:
        """The block that each index along `axis` belongs to."""
        if self.groups is None or self.groups.shape[axis] == 1:
            return np.arange(indexes.start, indexes.stop) // self.block[axis]
        groups: Array = operands.read(self.groups if axis else self.groups.T, range(1), indexes)[0]
        if groups.min() < 0 or groups.max() >= self.scales.shape[axis]:
            raise InputError(
                f"{self.groups.place.name}: tensor {self.groups.name} names a group that has no scale.", DOWNLOAD_AGAIN
            )
        return groups


@dataclass(frozen=True)
class NestedScales:
    """bitsandbytes' double quantisation: scale = table[code] * outer scale + offset, each step in float32."""

    table: SourceTensor
    scales: SourceTensor
    block: int
    offset: float


@dataclass(frozen=True)
class LookedUp(Formula):
    """table[code] * scale, with one scale for each run of `block` elements, which may cross from row to row."""

    codes: Codes
    table: SourceTensor
    scales: SourceTensor
    block: int
    nested: NestedScales | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def bulk(self) -> SourceTensor:
        return self.codes.tensor

    @property
    def sides(self) -> tuple[SourceTensor, ...]:
        return self.table, self.scales, *((self.nested.table, self.nested.scales) if self.nested else ())

    def tile(self, rows: range, columns: range, operands: Operands) -> Array:
        run = math.gcd(self.shape[1], self.block)  # so many columns always share a scale
        runs = covering(columns, run)
        starts = np.arange(rows.start, rows.stop)[:, None] * self.shape[1] + np.arange(runs.start, runs.stop) * run
        blocks = starts // self.block
        scales = _pick(self.scales, blocks, operands)
        if nested := self.nested:
            outer = widen(_pick(nested.scales, blocks // nested.block, operands))
            scales = expand(_whole(nested.table, operands).take(scales), outer) + np.float32(nested.offset)
        scales = widen(scales).repeat(run, axis=1)[:, columns.start % run :][:, : len(columns)]
        return expand(_whole(self.table, operands).take(self.codes.fields(rows, columns, operands)), scales)


def _pick(row: SourceTensor, indexes: Array, operands: Operands) -> Array:
    """The elements of a row at a matrix of rising indexes."""
    first, last = int(indexes[0, 0]), int(indexes[-1, -1])
    picked: Array = operands.read(row, range(1), range(first, last + 1))[0].take(indexes - first)
    return picked


def _whole(row: SourceTensor, operands: Operands) -> Array:
    return widen(operands.read(row, range(1), range(row.shape[1])))
