"""Each kernel fills `target`, which may be a transposed view, and returns whether it did.

It declines where the processor, a type or the strides do not suit it, and where a result is not finite or does not fit.
The caller then has NumPy do the same work, so NaNs and overflow are dealt with in one place.
"""

from neuron_loader.dtypes import Array

HAS_AVX2: bool
"""Without it, every kernel but `transpose` and `copy_finite` declines."""

def transpose(source: Array, target: Array, /) -> bool:
    """Copy a matrix that lies by rows to one that lies by columns."""

def copy_finite(source: Array, target: Array, /) -> bool:
    """Copy a matrix of floats, to rows or to columns, checking on the way that each is finite."""

def cast(source: Array, target: Array, /) -> bool:
    """Round a matrix to the type of `target`, to the nearest and ties to even."""

def quantize(source: Array, factors: Array, multiply: bool, rounded_to: str | None, target: Array, /) -> bool:
    """`source`, perhaps rounded to F16 or BF16, divided or multiplied by `factors`, which have its shape."""

def largest(source: Array, axis: int, target: Array, /) -> bool:
    """Raise `target`, a float32 vector, to the largest magnitude at each index along `axis`."""

def expand(
    codes: tuple[Array, bytes, int, int, int],
    table: Array | None,
    scales: Array,
    zeros: Array | None,
    blocks: tuple[Array, Array],
    target: Array,
    /,
) -> bool:
    """(code - zero) * scale, or with a `table` of 16 values, (table[code] - zero) * scale.

    `codes` are the words, the order of their fields, the axis along which they are packed, the field at which the
    first row lies if that axis is 0, and an offset to take from each field. `blocks` give, in int32, the row of
    `scales` and `zeros` for each row, and their column for each column.
    """

def add_low_rank(base: Array, left: Array, right: Array, bits: int, target: Array, /) -> bool:
    """base + left @ right, where `left` is on its grid and each column of `right` is yet to be put on one of `bits`."""

def add_product(inputs: Array, weights: Array, inputs_first: bool, target: Array, /) -> bool:
    """Add `inputs @ weights`, or unless `inputs_first` `inputs @ weights.T`, to `target`, summing in float32.

    It is for the CPU model. It sums in another order than BLAS, and lets a NaN through.
    """

def softmax(mask: Array, target: Array, /) -> bool:
    """Add `mask`, whose rows repeat, to `target`, and replace each row by its softmax.

    This and those below are for the CPU model too. They take float32, agree with NumPy to within its rounding, and
    let a NaN through.
    """

def rms_norm(source: Array, weight: Array, epsilon: float, target: Array, /) -> bool:
    """Divide each row by its root mean square, and multiply it by the vector `weight`."""

def rotate_halves(cos: Array, sin: Array, head_dim: int, target: Array, /) -> bool:
    """Rotate each head of a row by that row's angles. A head has a real part for each angle, and then the imaginary."""

def silu_times(factors: Array, target: Array, /) -> bool:
    """Replace `target` by its SiLU times `factors`."""
