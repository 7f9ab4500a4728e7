"""The steps between the CPU model's products. Each is a compiled kernel where that can run, and NumPy where not."""

import math
from collections.abc import Callable

import numpy as np

from neuron_loader import native
from neuron_loader.reference.stored import Floats

_CACHED_ELEMENTS = 1 << 16


def cached_rows(x: Floats) -> list[slice]:
    """Cut the rows of `x` into runs that stay in the processor's cache through several steps of arithmetic."""
    step = max(1, _CACHED_ELEMENTS // math.prod(x.shape[1:]))
    return [slice(start, start + step) for start in range(0, len(x), step)]


def softmax(scores: Floats, mask: Floats) -> Floats:
    """Return the softmax of [heads, tokens, keys] `scores` plus a [tokens, keys] `mask`. It may overwrite `scores`."""
    rows = scores.reshape(-1, mask.shape[1])
    if native.BUILT and native.kernels.softmax(mask, rows):
        return rows.reshape(scores.shape)
    scores += mask
    scores -= scores.max(axis=2, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=2, keepdims=True)
    return scores


def rms_norm(x: Floats, weight: Floats, epsilon: float) -> Floats:
    """Return `x` over the root mean square along its last axis, times the vector `weight`."""
    rows = x.reshape(-1, x.shape[-1])
    y = np.empty(rows.shape, np.float32)
    if not (native.BUILT and native.kernels.rms_norm(rows, weight, epsilon, y)):
        mean_square = np.einsum("ti,ti->t", rows, rows)[:, None] / rows.shape[1]
        np.multiply(rows, 1 / np.sqrt(mean_square + epsilon), out=y)
        y *= weight
    return y.reshape(x.shape)


def rotate(x: Floats, cos: Floats, sin: Floats, in_pairs: bool) -> None:
    """Rotate the start of each head of `x`, [tokens, heads, head_dim], in place, by [tokens, frequencies] angles.

    A head has all its real parts and then its imaginary ones, or with `in_pairs` one of each in turn.
    """
    suits = native.BUILT and not in_pairs and x.flags.c_contiguous
    if suits and native.kernels.rotate_halves(cos, sin, x.shape[2], x.reshape(len(x), -1)):
        return
    cos, sin, turned = cos[:, None], sin[:, None], x[..., : 2 * cos.shape[1]]
    reals, imaginaries = (turned[..., ::2], turned[..., 1::2]) if in_pairs else np.split(turned, 2, -1)
    for rows in cached_rows(x):
        real = reals[rows] * cos[rows] - imaginaries[rows] * sin[rows]
        imaginaries[rows] = imaginaries[rows] * cos[rows] + reals[rows] * sin[rows]
        reals[rows] = real


def activate(x: Floats, activation: Callable[[Floats], Floats], factors: Floats | None = None) -> None:
    """Replace `x` by its activation, times any `factors`."""
    if native.BUILT and activation is silu and factors is not None and native.kernels.silu_times(factors, x):
        return
    for rows in cached_rows(x):
        activated = activation(x[rows])
        x[rows] = activated if factors is None else activated * factors[rows]


def sigmoid(x: Floats) -> Floats:
    """Return 1 / (1 + exp(-x)), in a way that cannot overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def silu(x: Floats) -> Floats:
    """Return x times its sigmoid."""
    return _times_sigmoid(x, -x)


def gelu_tanh(x: Floats) -> Floats:
    """Return x (1 + tanh u) / 2, which is x times the sigmoid of 2u."""
    return _times_sigmoid(x, x * (1 + 0.044715 * x * x) * (-2 * math.sqrt(2 / math.pi)))


def relu(x: Floats) -> Floats:
    """Return x, or zero where it is negative."""
    return x.clip(min=0)


def _times_sigmoid(x: Floats, negated: Floats) -> Floats:
    """Return x / (1 + exp(negated)), in the array of `negated`."""
    with np.errstate(over="ignore"):  # dividing by the infinity gives the right limit
        np.exp(negated, out=negated)
    negated += 1
    return np.divide(x, negated, out=negated)
