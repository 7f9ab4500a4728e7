"""Reads a source tensor, stored or computed, a window of rows at a time.

Mapped pages count as our memory, so each window is soon dropped. Touching a mapped page that its file no longer has
ends the process, so the kernel is asked for each window first. A file that is cut during a copy still ends it with
SIGBUS, but nothing is published. Of a computed tensor, a worker makes just the rectangles that it asks for, so none is
ever stored.
"""

import mmap
import os
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from neuron_loader import native
from neuron_loader.checkpoint.computed.formula import FILL_COLUMNS, FILL_ELEMENTS, Computed, Operands, covering, tiles
from neuron_loader.checkpoint.types import SourceTensor
from neuron_loader.dtypes import FLOATS, Array, carrier
from neuron_loader.io.source import SourceChangedError
from neuron_loader.stream import kernels
from neuron_loader.stream.linux import populate
from neuron_loader.units import HUGE_PAGE, round_up

Windows = Generator[tuple[range, Array], None, None]

_LINE_ROWS = 64  # so many rows of any type transpose into whole cache lines, which are the fastest to write


def windows(tensor: SourceTensor, rows: range, size: int, path: Path, offset: int) -> Windows:
    """Yield some rows of `tensor`, which begins at `offset` in `path`, about `size` bytes at a time.

    Close the generator to stop.
    """
    whole, dtype = tensor.rows(rows), carrier(tensor.dtype)
    offset += whole.offset - tensor.offset
    skew, strides = offset % HUGE_PAGE, [stride * dtype.itemsize for stride in tensor.strides]
    memory = _map(path, offset - skew, skew + whole.extent, tensor.source.name)
    array = np.ndarray(whole.shape, dtype, memory, skew, strides)
    end = offset + whole.extent
    height = max(1, size // strides[0] if strides[0] else len(rows))
    if height > _LINE_ROWS:
        height -= height % _LINE_ROWS
    try:
        for top in range(0, len(rows), height):
            window, start = rows[top : top + height], top * strides[0]
            # The kernel maps a page's neighbours with it, so go back further than the last window began.
            if behind := (skew + start) // HUGE_PAGE * HUGE_PAGE:
                dropped = max(0, behind - round_up(size, HUGE_PAGE) - 2 * HUGE_PAGE)
                memory.madvise(mmap.MADV_DONTNEED, dropped, behind - dropped)
            _require_pages(memory, array.ctypes.data + start, tensor.rows(window).extent, end, tensor.source.name)
            yield window, array[top : top + height]
    finally:
        memory.madvise(mmap.MADV_DONTNEED)  # the mapping itself goes with the last view of it


def mapped(path: Path, offset: int, size: int, name: str) -> memoryview:
    """Return a short byte range of a file, with no copy. It is unmapped once nothing refers to it."""
    skew = offset % HUGE_PAGE
    memory = _map(path, offset - skew, skew + size, name)
    view = memoryview(memory)[skew : skew + size]
    _require_pages(memory, np.frombuffer(view, np.uint8).ctypes.data, size, offset + size, name)
    return view


def _require_pages(memory: mmap.mmap, address: int, size: int, file_size: int, name: str) -> None:
    """Have the kernel map these bytes now, and make sure that their file is still at least `file_size` long."""
    if not populate(address, size) or memory.size() < file_size:
        raise SourceChangedError(name, "shrank, or its disk failed, while it was being read")


def _map(path: Path, offset: int, size: int, name: str) -> mmap.mmap:
    try:
        with path.open("rb", buffering=0) as file:
            # Whole huge pages, as far as the file has them, since only a whole one can be mapped in one step.
            length = max(size, min(round_up(size, HUGE_PAGE), os.fstat(file.fileno()).st_size - offset))
            return mmap.mmap(file.fileno(), length, prot=mmap.PROT_READ, offset=offset)
    except (FileNotFoundError, ValueError) as error:
        raise SourceChangedError(name, "shrank or was removed while it was being read") from error


_WHOLE_WORDS = 8  # so many columns fill a vector, and are whole words however they are packed

Locate = Callable[[SourceTensor], tuple[Path, int]]
"""The file that holds a stored tensor, and the offset at which it begins there."""


@dataclass(frozen=True)
class ComputedWindow:
    """Some rows and columns of a computed matrix. Slicing it computes that part, and rounds it."""

    source: Computed
    rows: range
    columns: range
    operands: Operands

    def __getitem__(self, part: tuple[slice, slice]) -> Array:
        formula, rows, wanted = self.source.formula, self.rows[part[0]], self.columns[part[1]]
        words = covering(wanted, _WHOLE_WORDS)
        columns = range(formula.shape[1])[words.start * _WHOLE_WORDS : words.stop * _WHOLE_WORDS]
        result = np.empty((len(rows), len(columns)), carrier(self.source.dtype))
        self._fill(rows, columns, result)
        return result[:, wanted.start - columns.start :][:, : len(wanted)]

    def make_in(self, part: tuple[slice, slice], target: Array) -> bool:
        """Compute a part in `target` itself, which saves a copy. False if it does not suit the kernels."""
        rows, columns = self.rows[part[0]], self.columns[part[1]]
        has_rows = target.strides[1] == target.itemsize
        is_whole_words = columns.start % _WHOLE_WORDS == len(columns) % _WHOLE_WORDS == 0
        if suits := has_rows and is_whole_words and target.dtype == carrier(self.source.dtype):
            self._fill(rows, columns, target)
        return suits

    def _fill(self, rows: range, columns: range, result: Array) -> None:
        formula = self.source.formula

        def at(down: range, across: range) -> Array:
            return result[down.start - rows.start :, across.start - columns.start :][: len(down), : len(across)]

        with np.errstate(all="ignore"):  # a NaN or an infinity is looked for in the result
            for large in tiles(rows, columns, FILL_COLUMNS, FILL_ELEMENTS):
                if native.BUILT and formula.fill(*large, self.operands, at(*large)):
                    continue
                for tile in tiles(*large):
                    values = formula.tile(*tile, self.operands)
                    if not kernels.is_finite(values):
                        raise kernels.NotFinite(self._first_not_finite())
                    if self.source.dtype == "F32":
                        at(*tile)[...] = values
                    else:
                        kernels.narrow(values, at(*tile))

    def _first_not_finite(self) -> SourceTensor:
        """Return the factor or the scales that hold a NaN or an infinity, or else the tensor that they apply to."""
        for side in self.source.formula.sides:
            parts = tiles(range(side.shape[0]), range(side.shape[1]))
            if side.dtype in FLOATS and not all(kernels.is_finite(self.operands.read(side, *part)) for part in parts):
                return side
        return self.source.formula.bulk


def stored_parts(tensor: SourceTensor, rows: range) -> list[tuple[SourceTensor, range]]:
    """Return the rows of stored tensors that these rows are made from. Those of a stored tensor are their own."""
    if not isinstance(computed := tensor.source, Computed):
        return [(tensor, rows)]
    formula, (top, _) = computed.formula, computed.corner(tensor)
    bulk = formula.bulk, formula.bulk_rows(range(top + rows.start, top + rows.stop))
    return [bulk, *((side, range(side.shape[0])) for side in formula.sides)]


def computed_windows(
    tensor: SourceTensor, rows: range, size: int, locate: Locate
) -> Generator[tuple[range, ComputedWindow], None, None]:
    """Yield windows on some rows of a computed tensor. Its bulk is mapped, and its other operands are read."""
    computed = tensor.source
    assert isinstance(computed, Computed)
    formula, (top, left) = computed.formula, computed.corner(tensor)
    bulk, spread = formula.bulk, formula.rows_in_bulk_row
    wanted, columns = range(top + rows.start, top + rows.stop), range(left, left + tensor.shape[1])
    bulk_row = bulk.rows(range(1)).extent
    bulk_size = (
        size * bulk_row // max(bulk_row, spread * computed.row_bytes)
    )  # neither it nor what it makes passes `size`
    with ExitStack() as stack:

        @cache
        def opened(operand: SourceTensor) -> tuple[int, int]:
            path, offset = locate(operand)
            return stack.enter_context(path.open("rb", buffering=0)).fileno(), offset

        def read_bytes(operand: SourceTensor, start: int, length: int) -> bytes:
            file, offset = opened(operand)
            if len(data := os.pread(file, length, offset + start)) < length:
                raise SourceChangedError(operand.source.name, "shrank while it was being read")
            return data

        operands = Operands(read_bytes)
        bulk_windows = windows(bulk, formula.bulk_rows(wanted), bulk_size, *locate(bulk))
        for held, values in stack.enter_context(closing(bulk_windows)):
            operands.hold(bulk, held, values)
            made = range(max(wanted.start, held.start * spread), min(wanted.stop, held.stop * spread))
            yield range(made.start - top, made.stop - top), ComputedWindow(computed, made, columns, operands)
