"""The pieces of a transformer that need no memory of earlier tokens. Each holds where its matrices are, not them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from neuron_loader.checkpoint.types import SourceTensor
from neuron_loader.reference.arithmetic import activate, rms_norm
from neuron_loader.reference.linear import Linear
from neuron_loader.reference.stored import Floats, read_vector, take_rows

Integers = NDArray[np.int64]
_Copy = TypeVar("_Copy")


def total(parts: Iterable[Floats]) -> Floats:
    """Return the sum, in the first term's array, without holding the others. Over ranks, this is the all-reduce."""
    terms = iter(parts)
    result = next(terms)
    for term in terms:
        result += term
    return result


def mean(copies: Sequence[_Copy], use: Callable[[_Copy], Floats]) -> Floats:
    """Return the mean of what each rank makes with its own copy of a weight, so that an error in any of them shows."""
    return total(map(use, copies)) / np.float32(len(copies))


def soft_capped(x: Floats, cap: float | None) -> Floats:
    """Return `x` squeezed smoothly to within `cap` of zero, if there is a cap."""
    return np.float32(cap) * np.tanh(x / np.float32(cap)) if cap else x


@dataclass(frozen=True)
class Norm:
    """Layer norm if it has a bias or `centres`, and RMS norm otherwise."""

    weight: SourceTensor
    epsilon: float
    bias: SourceTensor | None = None
    offset: float = 0.0
    centres: bool = False

    def __call__(self, x: Floats) -> Floats:
        weight, bias = self._vectors
        if bias is not None or self.centres:
            x = x - x.mean(axis=-1, keepdims=True)
        y = rms_norm(x, weight, self.epsilon)
        if bias is not None:
            y += bias
        return y

    @cached_property
    def _vectors(self) -> tuple[Floats, Floats | None]:
        return read_vector(self.weight) + np.float32(self.offset), read_vector(self.bias) if self.bias else None


@dataclass(frozen=True)
class NormAcrossRanks:
    """An RMS norm over all heads, whose weight is in a piece a rank. `padding` of the heads are zeros."""

    weights: Sequence[SourceTensor]
    epsilon: float
    padding: int = 0

    def __call__(self, x: Floats) -> Floats:
        _, heads, head_dim = x.shape
        weight = np.concatenate([read_vector(piece) for piece in self.weights]).reshape(heads, head_dim)
        mean_square = np.square(x).sum(axis=(1, 2), keepdims=True) / ((heads - self.padding) * head_dim)
        return np.asarray(x / np.sqrt(mean_square + self.epsilon) * weight, np.float32)


@dataclass(frozen=True)
class Embedding:
    """A table in one piece, or a piece a rank: each has some of its columns or, if `cut_by_row`, some of its rows."""

    shards: Sequence[SourceTensor]
    width: int
    cut_by_row: bool = False

    def __call__(self, ids: Integers) -> Floats:
        distinct, order = np.unique(ids, return_inverse=True)
        if self.cut_by_row:
            ranks, rows = np.divmod(distinct, self.shards[0].shape[0])
            table = np.vstack([take_rows(self.shards[rank], rows[ranks == rank].tolist()) for rank in np.unique(ranks)])
        else:
            table = np.hstack([take_rows(shard, distinct.tolist()) for shard in self.shards])
        return table[order, : self.width]


@dataclass(frozen=True)
class Mlp:
    """One rank's share of an MLP. With `gated`, `ins` are a gate and then an up matrix, or one that holds both."""

    ins: Sequence[Linear]
    out: Linear
    activation: Callable[[Floats], Floats]
    gated: bool = True

    def __call__(self, x: Floats) -> Floats:
        return self.out(self.inner(x))

    def inner(self, x: Floats) -> Floats:
        """Return the activations that go into `out`. They are the model's largest, so they are made in place."""
        wide = [linear(x) for linear in self.ins]
        if self.gated and len(wide) == 1:
            wide = np.hsplit(wide[0], 2)
        activate(wide[0], self.activation, wide[1] if self.gated else None)
        return wide[0]


@dataclass(frozen=True)
class Experts:
    """Experts whose inner columns lie side by side in one MLP, in equal shares."""

    ids: list[int]
    mlp: Mlp


@dataclass(frozen=True)
class Mixture:
    """One rank's share of a mixture of experts."""

    router: Linear
    groups: Sequence[Experts]
    per_token: int

    def __call__(self, x: Floats) -> Floats:
        logits = self.router(x)
        np.put_along_axis(logits, np.argsort(-logits, kind="stable")[:, self.per_token :], -np.inf, axis=1)
        affinities = np.exp(logits - logits.max(axis=1, keepdims=True))
        affinities /= affinities.sum(axis=1, keepdims=True)
        y = np.zeros_like(x)
        for group in self.groups:
            shares = affinities[:, group.ids]
            if (tokens := np.flatnonzero(shares.any(axis=1))).size:
                inner = group.mlp.inner(x[tokens])
                for expert, columns in enumerate(np.hsplit(inner, len(group.ids))):
                    columns *= shares[tokens, expert, None]
                y[tokens] += group.mlp.out(inner)
        return y
