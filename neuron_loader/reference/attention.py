"""Causal self-attention over all ranks, with a key/value cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neuron_loader.errors import NeuronLoaderError
from neuron_loader.reference.arithmetic import softmax
from neuron_loader.reference.linear import Linear
from neuron_loader.reference.parts import Integers, Norm, NormAcrossRanks, soft_capped, total
from neuron_loader.reference.rotary import Rotary
from neuron_loader.reference.stored import Floats
from neuron_loader.reference.tokens import Tokens
from neuron_loader.store.formats.manifest import PREPARE_AGAIN

QUERIES_AT_ONCE = 64
"""Scores are made for so many tokens at a time, which bounds their memory and skips most that a mask would hide."""
_ROOM = 64


class History:
    """One layer's keys and values so far, each [heads, tokens, head_dim], with room for more."""

    def __init__(self) -> None:
        self._held: Floats = np.empty((2, 0, 0, 0), np.float32)
        self._length = 0

    def extend(self, keys: Floats, values: Floats) -> tuple[Floats, Floats]:
        """Add the keys and values of new tokens, and return all so far."""
        heads, count, head_dim = keys.shape
        start, end = self._length, self._length + count
        if end > self._held.shape[2]:
            earlier, self._held = self._held, np.empty((2, heads, end + _ROOM, head_dim), np.float32)
            if start:
                self._held[:, :, :start] = earlier[:, :, :start]
        self._held[0, :, start:end], self._held[1, :, start:end], self._length = keys, values, end
        return self._held[0, :, :end], self._held[1, :, :end]


@dataclass(frozen=True)
class RankAttention:
    """One rank's attention weights. `qkv` is three matrices, or one that holds all three."""

    norm: Norm | None
    qkv: Sequence[Linear]
    out: Linear
    head_norms: tuple[Norm, Norm] | None = None
    packed_by_head: bool = False
    """Whether the one matrix has each head's query, key and value together, as BLOOM's checkpoints do."""

    def project(self, x: Floats, head_dim: int) -> tuple[Floats, Floats, Floats]:
        """Return this rank's queries, keys and values."""
        normed = self.norm(x) if self.norm else x
        parts = [linear(normed) for linear in self.qkv]
        if self.packed_by_head:
            by_head = parts[0].reshape(len(x), -1, 3, head_dim)
            parts = [by_head[:, :, part].reshape(len(x), -1) for part in range(3)]
        elif len(parts) == 1:
            # The output matrix takes one input for each query column. Keys and values share what is left.
            queries, rest = np.hsplit(parts[0], [self.out.shape[1]])
            parts = [queries, *np.hsplit(rest, 2)]
        queries, keys, values = parts
        if self.head_norms:
            queries, keys = _per_head(self.head_norms[0], queries), _per_head(self.head_norms[1], keys)
        return queries, keys, values


@dataclass(frozen=True)
class Attention:
    """One layer's attention, over all ranks.

    With the ranks' columns side by side, each key/value head serves an equal run of adjacent query heads.

    The device does the same under every strategy: within a rank when ranks hold whole heads, and after an
    exchange between ranks when a head is split (all-gather-heads, shard-over-batch). Padding heads and
    copies take part like any other, so one in the wrong place spoils the result here as it would there.
    """

    ranks: Sequence[RankAttention]
    head_dim: int
    rotary: Rotary | None
    window: int | None
    scale: float | None = None
    """Of the scores, if it is not one over the root of `head_dim`."""
    slopes: Floats | None = None
    """ALiBi: what each head takes off a score for each position of distance."""
    cap: float | None = None
    norms_across_heads: Sequence[NormAcrossRanks] = ()
    """Of the queries and of the keys, in a family that has these in place of each rank's `head_norms`."""
    query_growth: Sequence[float] | None = None
    """As in `Traits`."""

    def __call__(self, x: Floats, tokens: Tokens, history: History) -> Floats:
        context = self._attend(*self._project(x, tokens), tokens, history)
        width = context.shape[1] // len(self.ranks)
        return total(rank.out(context[:, at * width : (at + 1) * width]) for at, rank in enumerate(self.ranks))

    def _project(self, x: Floats, tokens: Tokens) -> tuple[Floats, Floats, Floats]:
        """Return every rank's queries, keys and values, each as [heads, tokens, head_dim]."""
        projections = zip(*(rank.project(x, self.head_dim) for rank in self.ranks), strict=True)
        queries, keys, values = (np.hstack(columns).reshape(len(x), -1, self.head_dim) for columns in projections)
        if queries.shape[1] % keys.shape[1]:
            raise NeuronLoaderError(
                f"{self.ranks[0].out.weight.source.name} has {queries.shape[1]} query heads, "
                f"which cannot be shared out among {keys.shape[1]} key/value heads.",
                PREPARE_AGAIN,
            )
        if self.norms_across_heads:
            queries, keys = self.norms_across_heads[0](queries), self.norms_across_heads[1](keys)
        if self.rotary:
            self.rotary.turn(tokens.positions[tokens.cached :], queries, keys)
        if self.query_growth:
            rate, length = self.query_growth
            queries *= 1 + rate * np.log1p(tokens.positions[tokens.cached :, None, None] // length)
        queries *= np.float32(self.scale or self.head_dim**-0.5)
        return queries.swapaxes(0, 1), keys.swapaxes(0, 1), values.swapaxes(0, 1)

    def _attend(self, queries: Floats, keys: Floats, values: Floats, tokens: Tokens, history: History) -> Floats:
        """Return [tokens, heads * head_dim]."""
        keys, values = history.extend(keys, values)
        heads, count, _ = queries.shape
        context = np.empty((count, heads, self.head_dim), np.float32)
        for start in range(0, count, QUERIES_AT_ONCE):
            rows = slice(start, min(count, start + QUERIES_AT_ONCE))
            seen, mask, distances = self._view(tokens, rows)
            grouped = queries[:, rows].reshape(len(keys), -1, self.head_dim)
            scores = soft_capped(grouped @ keys[:, seen].swapaxes(1, 2), self.cap).reshape(heads, *mask.shape)
            if self.slopes is not None:
                scores -= self.slopes[:, None, None] * distances.astype(np.float32)
            mixed = softmax(scores, mask).reshape(len(keys), -1, mask.shape[1]) @ values[:, seen]
            context[rows] = mixed.reshape(heads, -1, self.head_dim).swapaxes(0, 1)
        return context.reshape(count, -1)

    def _view(self, tokens: Tokens, rows: slice) -> tuple[slice, Floats, Integers]:
        """Return the run of keys that these new tokens may see, a mask to add to their scores, and the distances."""
        stop = tokens.cached + rows.stop
        own = np.arange(tokens.cached + rows.start, stop)[:, None]
        distances = tokens.positions[own] - tokens.positions[:stop]
        visible = (np.arange(stop) <= own) & (own < tokens.ends[:stop])
        if self.window:
            visible &= distances < self.window
        seen = slice(int(visible.any(axis=0).argmax()), stop)
        return seen, np.where(visible[:, seen], np.float32(0), np.float32(-np.inf)), distances[:, seen]


def _per_head(norm: Norm, x: Floats) -> Floats:
    return norm(x.reshape(len(x), -1, norm.weight.shape[0])).reshape(x.shape)
