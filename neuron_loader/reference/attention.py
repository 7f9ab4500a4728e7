"""Causal self-attention over all ranks, with a key/value cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from neuron_loader.errors import NeuronLoaderError
from neuron_loader.reference.arithmetic import rms_norm, sigmoid, softmax
from neuron_loader.reference.history import History
from neuron_loader.reference.linear import Linear
from neuron_loader.reference.parts import Integers, Norm, NormAcrossRanks, soft_capped, total
from neuron_loader.reference.recipe import Recipe
from neuron_loader.reference.rotary import Rotary
from neuron_loader.reference.stored import Floats
from neuron_loader.reference.tokens import Tokens
from neuron_loader.store.formats.manifest import PREPARE_AGAIN

QUERIES_AT_ONCE = 64
"""Scores are made for so many tokens at a time, which bounds their memory and skips most that a mask would hide."""


@dataclass(frozen=True)
class RankAttention:
    """One rank's attention weights. `qkv` is those of the three matrices that it has, or one that holds them all."""

    norm: Norm | None
    qkv: Sequence[Linear]
    out: Linear
    head_norms: Sequence[Norm] = ()
    """Of the queries, and of any keys."""
    packed_by_head: bool = False
    """Whether the one matrix has each head's query, key and value together, as BLOOM's checkpoints do."""

    def project(self, x: Floats, widths: Sequence[int]) -> list[Floats]:
        """Return this rank's queries, and any keys and values, each as [tokens, columns]. `widths` has a head's."""
        normed = self.norm(x) if self.norm else x
        parts = [linear(normed) for linear in self.qkv]
        if self.packed_by_head:
            by_head = parts[0].reshape(len(x), -1, 3, widths[0])
            parts = [by_head[:, :, part].reshape(len(x), -1) for part in range(3)]
        elif len(parts) < len(widths):
            # The output matrix takes the result of each query head. Keys and values share what is left.
            queries, rest = np.hsplit(parts[0], [self.out.shape[1] * widths[0] // widths[1]])
            parts = [queries, *np.hsplit(rest, len(widths) - 1)]
        return parts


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
    projections: str = "qkv"
    """As in `LayerShape`. With no K it attends to an earlier layer's history, and with no V its keys' matrix serves."""
    values_epsilon: float | None = None
    """Of an RMS norm of each head's values, if there is one."""
    is_gated: bool = False

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        layer: int,
        ranks: Sequence[RankAttention],
        norms_across_heads: Sequence[NormAcrossRanks],
        slopes: Floats | None = None,
    ) -> "Attention":
        """Return a layer's attention, with these weights and everything else as the recipe has it."""
        shape, family = recipe.shapes[layer], recipe.family
        return cls(
            ranks,
            shape.head_dim,
            *recipe.views[layer],
            scale=recipe.scales.scores,
            slopes=slopes,
            cap=recipe.score_cap,
            norms_across_heads=norms_across_heads,
            query_growth=recipe.query_growth,
            projections=shape.projections,
            values_epsilon=recipe.epsilon if family.norms_values else None,
            is_gated=family.gates_attention,
        )

    def __call__(self, x: Floats, tokens: Tokens, history: History) -> Floats:
        queries, gates = self._project(x, tokens, history)
        context = self._attend(queries, *history.keys_and_values, tokens)
        if self.is_gated:
            context *= sigmoid(gates.reshape(context.shape))
        width = context.shape[1] // len(self.ranks)
        return total(rank.out(context[:, at * width : (at + 1) * width]) for at, rank in enumerate(self.ranks))

    def _project(self, x: Floats, tokens: Tokens, history: History) -> tuple[Floats, Floats]:
        """Add any keys and values to `history`. Return the queries, [heads, tokens, head_dim], and any gates."""
        size = self.head_dim
        widths = [2 * size if self.is_gated and letter == "q" else size for letter in self.projections]
        by_rank = zip(*(rank.project(x, widths) for rank in self.ranks), strict=True)
        queries, *made = (np.hstack(it).reshape(len(x), -1, width) for it, width in zip(by_rank, widths, strict=True))
        gates = queries[..., size:]
        rotating = [self._normed(index, part) for index, part in enumerate([queries[..., :size], *made[:1]])]
        positions, queries = tokens.positions[tokens.cached :], rotating[0]
        if self.rotary:
            self.rotary.turn(positions, *rotating)
        if self.query_growth:
            rate, length = self.query_growth
            queries *= 1 + rate * np.log1p(positions[:, None, None] // length)
        queries *= np.float32(self.scale or self.head_dim**-0.5)
        if made:
            values = made[-1]
            if self.values_epsilon:
                values = rms_norm(values, np.ones(size, np.float32), self.values_epsilon)
            history.extend(rotating[1].swapaxes(0, 1), values.swapaxes(0, 1))
        return queries.swapaxes(0, 1), gates

    def _normed(self, index: int, x: Floats) -> Floats:
        """Return the queries, for an `index` of 0, or the keys, after any norms. Each rank norms its own heads."""
        if self.norms_across_heads:
            return self.norms_across_heads[index](x)
        if not self.ranks[0].head_norms:
            return x.copy() if self.projections == "qk" else x  # where the values are this array too
        shares = zip(self.ranks, np.split(x, len(self.ranks), axis=1), strict=True)
        return np.concatenate([rank.head_norms[index](share) for rank, share in shares], axis=1)

    def _attend(self, queries: Floats, keys: Floats, values: Floats, tokens: Tokens) -> Floats:
        """Return [tokens, heads * head_dim]."""
        if len(queries) % len(keys):
            raise NeuronLoaderError(
                f"{self.ranks[0].out.weight.source.name} has {len(queries)} query heads, "
                f"which cannot be shared out among {len(keys)} key/value heads.",
                PREPARE_AGAIN,
            )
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
