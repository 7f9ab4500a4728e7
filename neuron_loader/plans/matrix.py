"""Matrices that are described and never held: rectangles of source data placed on a field of zeros.

Transposing, padding, repeating heads, fusing and cutting into ranks are all arithmetic on those rectangles.
None is ever changed. The commonest are not declared frozen, as that triples the cost of making one, and a model with
many experts makes millions.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from neuron_loader.checkpoint.computed.formula import as_row
from neuron_loader.checkpoint.types import SourceTensor
from neuron_loader.errors import NeuronLoaderError

_Axis = Literal[0, 1, None]
_OTHER_AXIS: dict[_Axis, _Axis] = {0: 1, 1: 0, None: None}


class PlanError(NeuronLoaderError):
    """A family or a back end has its arithmetic wrong."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The plan for this model {cause}.", "Nothing was written. This is a bug: please report it.")


@dataclass(frozen=True, slots=True)
class Constant:
    """One row of values that the checkpoint does not hold, such as rank numbers."""

    values: Sequence[float]


@dataclass(frozen=True, slots=True)
class Scheme:
    """How a library quantises: scale = max(|w|) / `limit` for each output feature, and w becomes w / scale."""

    dtype: str
    limit: float
    rounded_to: str | None = None
    """The type that w is rounded to first, if any."""
    least_scale: float = 0.0
    by_reciprocal: bool = False
    """w * (1 / scale), which rounds about one value in 13,000 differently."""
    per_tensor: bool = False
    """Every feature gets the largest scale."""
    keeps_codes: bool = False
    """A matrix that is stored in `dtype` already, with such scales, is not quantised again."""
    halving: bool = False
    """The scale is 2 for a feature that passes `limit`, and 1 for any other."""


@dataclass(frozen=True, slots=True)
class Scales:
    """One row: the scale of each index along `axis` of a tensor."""

    tensor: SourceTensor
    axis: int
    scheme: Scheme


@dataclass(frozen=True, slots=True)
class Quantized:
    """The tensor of `scales`, divided by them and rounded."""

    scales: Scales


@dataclass(frozen=True, slots=True)
class Rescaled:
    """One row: the scales that a quantised tensor was stored with, times those that it is divided by now."""

    stored: SourceTensor
    scales: Scales


Source = SourceTensor | Constant | Scales | Quantized | Rescaled


@dataclass(slots=True, unsafe_hash=True)
class Block:
    """These rows and columns of a source, perhaps transposed, with their first element at (`top`, `left`)."""

    source: Source
    rows: range
    columns: range
    transposed: bool = False
    top: int = 0
    left: int = 0

    @property
    def T(self) -> "Block":
        """The same block in the transposed matrix."""
        return Block(self.source, self.rows, self.columns, not self.transposed, self.left, self.top)

    @property
    def bottom(self) -> int:
        """The row after its last."""
        return self.top + len(self.columns if self.transposed else self.rows)

    @property
    def right(self) -> int:
        """The column after its last."""
        return self.left + len(self.rows if self.transposed else self.columns)

    @property
    def tensor(self) -> SourceTensor | None:
        """The tensor whose bytes it reads, if any."""
        if isinstance(self.source, SourceTensor):
            return self.source
        if isinstance(self.source, Quantized):
            return self.source.scales.tensor
        return self.source.stored if isinstance(self.source, Rescaled) else None

    @property
    def scales(self) -> Scales | None:
        """The scales that it holds, or is divided by."""
        source = self.source.scales if isinstance(self.source, (Quantized, Rescaled)) else self.source
        return source if isinstance(source, Scales) else None

    def within(self, rows: range, columns: range, top: int = 0, left: int = 0) -> "Block | None":
        """Return the part inside a window, once the window's corner is moved to (`top`, `left`)."""
        down, across = (self.columns, self.rows) if self.transposed else (self.rows, self.columns)
        if rows.stop <= self.top or columns.stop <= self.left:
            return None
        if (above := rows.start - self.top) < 0:
            top, above = top - above, 0
        if (before := columns.start - self.left) < 0:
            left, before = left - before, 0
        down, across = down[above : rows.stop - self.top], across[before : columns.stop - self.left]
        if not down or not across:
            return None
        if self.transposed:
            down, across = across, down
        return Block(self.source, down, across, self.transposed, top, left)


def clip(blocks: Iterable[Block], rows: range, columns: range, top: int = 0, left: int = 0) -> list[Block]:
    """Return the parts of blocks inside a window, once the window's corner is moved to (`top`, `left`)."""
    return [part for block in blocks if (part := block.within(rows, columns, top, left))]


@dataclass(slots=True, unsafe_hash=True)
class Matrix:
    """A matrix described as blocks of source data on a field of zeros. No operation reads a value.

    >>> heads = Matrix.column([10, 11, 20, 21])  # two heads of two rows
    >>> padded = heads.pick([1, None, 0], size=2)  # swapped, with a head of zeros between
    >>> padded.height, [(block.top, block.bottom) for block in padded.blocks]
    (6, [(0, 2), (4, 6)])
    """

    height: int
    width: int
    blocks: tuple[Block, ...]

    @classmethod
    def whole(cls, source: Source, height: int, width: int) -> "Matrix":
        """Describe all of a source as one block."""
        return cls(height, width, (Block(source, range(height), range(width)),))

    @classmethod
    def of(cls, tensor: SourceTensor) -> "Matrix":
        """Describe a matrix as it is, and a vector as a column.

        Every block's rows then lie in the order of the file.
        """
        if len(tensor.shape) == 1:
            row = as_row(tensor)
            return cls.whole(row, *row.shape).T
        if tensor.strides[0] < tensor.strides[1]:
            return cls.of(tensor.T).T
        return cls.whole(tensor, *tensor.shape)

    @classmethod
    def column(cls, values: Sequence[float]) -> "Matrix":
        """Describe a column of constants."""
        return cls.whole(Constant(values), 1, len(values)).T

    @property
    def T(self) -> "Matrix":
        """The transposed matrix."""
        return Matrix(self.width, self.height, tuple([block.T for block in self.blocks]))

    def pick(self, groups: Sequence[int | None], size: int) -> "Matrix":
        """Rearrange the rows, taken in groups of `size`. None stands for a group of zeros."""
        blocks: list[Block] = []
        start = 0
        for stop, last in enumerate(groups, 1):
            if last is not None and stop < len(groups) and groups[stop] == last + 1:
                continue  # neighbours stay one block
            if last is not None:
                rows = range((last + 1 - (stop - start)) * size, (last + 1) * size)
                if rows.start < 0 or rows.stop > self.height:
                    raise PlanError(f"reads rows {rows.start} to {rows.stop} of a matrix that has {self.height}")
                blocks += clip(self.blocks, rows, range(self.width), start * size)
            start = stop
        return Matrix(len(groups) * size, self.width, tuple(blocks))

    def rows(self, rows: range) -> "Matrix":
        """Take a run of rows."""
        return Matrix(len(rows), self.width, tuple(clip(self.blocks, rows, range(self.width))))

    def padded(self, height: int) -> "Matrix":
        """Add rows of zeros below, up to `height`."""
        return Matrix(height, self.width, self.blocks)

    def quantized(self, scheme: Scheme) -> "tuple[Matrix, Matrix]":
        """Return a whole tensor with one scale for each row, and those scales as a column."""
        (block,) = self.blocks
        assert isinstance(block.source, SourceTensor)
        scales = Scales(block.source, 1 if block.transposed else 0, scheme)
        values = Matrix(self.height, self.width, (replace(block, source=Quantized(scales)),))
        return values, Matrix.whole(scales, 1, self.height).T


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """Put matrices one above the other."""
    blocks: list[Block] = []
    top = 0
    for matrix in matrices:
        blocks += clip(matrix.blocks, range(matrix.height), range(matrix.width), top)
        top += matrix.height
    return Matrix(top, matrices[0].width, tuple(blocks))


@dataclass(slots=True, unsafe_hash=True)
class _Window:
    """Rank r sees `height` by `width` of the blocks, from r steps along `axis`. Past their end it sees zeros."""

    blocks: tuple[Block, ...]
    height: int
    width: int
    axis: _Axis
    top: int = 0
    left: int = 0

    def transposed(self, down: int = 0, right: int = 0) -> "_Window":
        """And then moved by so many rows and columns."""
        axis = _OTHER_AXIS[self.axis]
        blocks = tuple([block.T for block in self.blocks])
        return _Window(blocks, self.width, self.height, axis, self.left + down, self.top + right)

    def lowered(self, rows: int) -> "_Window":
        return _Window(self.blocks, self.height, self.width, self.axis, self.top + rows, self.left)

    def seen_by(self, rank: int) -> list[Block]:
        row = rank * self.height if self.axis == 0 else 0
        column = rank * self.width if self.axis == 1 else 0
        rows, columns = range(row, row + self.height), range(column, column + self.width)
        return clip(self.blocks, rows, columns, self.top, self.left)

    def seen_by_any(self, tp: int) -> Sequence[Block]:
        rows, columns = self.height * (tp if self.axis == 0 else 1), self.width * (tp if self.axis == 1 else 1)
        for block in self.blocks:
            if block.bottom > rows or block.right > columns:
                return clip(self.blocks, range(rows), range(columns))
        return self.blocks


@dataclass(slots=True, unsafe_hash=True)
class Split:
    """Each rank's share of a matrix, all of one shape. Its size does not grow with the number of ranks.

    >>> split = cut_rows(Matrix.column([1, 2, 3, 4, 5]), tp=2)
    >>> split.height, [block.bottom for block in split.blocks(rank=1)]  # the last row of rank 1 is padding
    (3, [2])
    """

    height: int
    width: int
    windows: tuple[_Window, ...]

    @property
    def T(self) -> "Split":
        """Every rank's share, transposed."""
        return Split(self.width, self.height, tuple([window.transposed() for window in self.windows]))

    @property
    def tensors(self) -> set[SourceTensor]:
        """The tensors whose bytes any rank reads."""
        return {tensor for window in self.windows for block in window.blocks if (tensor := block.tensor)}

    @property
    def scales(self) -> set[Scales]:
        """The scales that any rank holds or is divided by."""
        return {scales for window in self.windows for block in window.blocks if (scales := block.scales)}

    def padded(self, height: int) -> "Split":
        """Add rows of zeros below each rank's share, up to `height`."""
        return Split(height, self.width, self.windows)

    def blocks(self, rank: int) -> list[Block]:
        """Return the blocks of one rank's share."""
        return [block for window in self.windows for block in window.seen_by(rank)]

    def blocks_of_all(self, tp: int) -> list[Block]:
        """Return what `tp` ranks hold between them, at the cost of one."""
        return [block for window in self.windows for block in window.seen_by_any(tp)]


def cut_rows(matrix: Matrix, tp: int) -> Split:
    """Give each rank an equal share of the rows, with zeros at the end if they do not divide."""
    return _split(matrix, -(-matrix.height // tp), 0)


def cut_columns(matrix: Matrix, tp: int) -> Split:
    """Give each rank an equal share of the columns, with zeros at the end if they do not divide."""
    width = -(-matrix.width // tp)
    return Split(matrix.height, width, (_Window(matrix.blocks, matrix.height, width, 1),))


def copied(matrix: Matrix) -> Split:
    """Give every rank the whole matrix."""
    return _split(matrix, matrix.height, None)


def first_rank_only(matrix: Matrix) -> Split:
    """Give rank 0 the matrix and the others zeros, for a bias that is added before their results are summed."""
    return _split(matrix, matrix.height, 0)


def fuse(splits: Sequence[Split]) -> Split:
    """Put each rank's share of the first split above its share of the second, and so on."""
    windows: list[_Window] = []
    top = 0
    for split in splits:
        windows += [window.lowered(top) for window in split.windows]
        top += split.height
    return Split(top, splits[0].width, tuple(windows))


def fuse_transposed(groups: Sequence[Sequence[Split]]) -> Split:
    """Do `fuse([fuse(group).T for group in groups])` in one step, which is far quicker with many experts."""
    windows: list[_Window] = []
    top = 0
    for group in groups:
        left = 0
        for split in group:
            for window in split.windows:
                windows.append(window.transposed(top, left))
            left += split.height
        top += group[0].width
    return Split(top, sum(split.height for split in groups[0]), tuple(windows))


def _split(matrix: Matrix, height: int, axis: Literal[0, None]) -> Split:
    return Split(height, matrix.width, (_Window(matrix.blocks, height, matrix.width, axis),))
