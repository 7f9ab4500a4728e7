"""The decoder: tokens in, logits out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from neuron_loader.checkpoint.types import SourceTensor
from neuron_loader.errors import InputError
from neuron_loader.events import Event, Progress
from neuron_loader.reference.history import History
from neuron_loader.reference.linear import Linear
from neuron_loader.reference.parts import Embedding, Norm, mean, soft_capped, total
from neuron_loader.reference.per_layer import PerLayerBranch, PerLayerEmbedding
from neuron_loader.reference.recipe import Recipe
from neuron_loader.reference.stored import Floats, read_vector
from neuron_loader.reference.tokens import Tokens

TOKENS_AT_ONCE = 1024
"""`feed` takes a longer prompt in pieces, so that activations stay small."""


@dataclass
class Cache:
    """What one sequence has been fed so far."""

    layers: list[History]
    length: int = 0


@dataclass(frozen=True)
class DecoderLayer:
    """Attention or a recurrence, and then an MLP, each added to the residual stream."""

    attention: Callable[[Floats, Tokens, History], Floats]
    mlps: Sequence[tuple[Norm | None, Callable[[Floats], Floats]]]
    """For each rank, its copy of the norm, if there is one, and its share of the MLP."""
    branch_scale: float = 1.0
    after_attention: Sequence[Norm] = ()
    """Each rank's copy of a norm, if there is one."""
    after_mlp: Sequence[Norm] = ()
    is_parallel: bool = False
    """Whether the MLP gets the stream as it was before attention."""
    own_embedding: Sequence[PerLayerBranch] = ()
    """This and the next have each rank's copy, in a model that has them."""
    scalars: Sequence[SourceTensor] = ()

    def add_to(self, x: Floats, tokens: Tokens, history: History, own_embedding: Floats) -> None:
        """Add the layer's results to the residual stream `x`."""
        for_mlp = x.copy() if self.is_parallel else x
        x += self.branch_scale * _normed(self.attention(x, tokens, history), self.after_attention)
        shares = (mlp(norm(for_mlp) if norm else for_mlp) for norm, mlp in self.mlps)
        x += self.branch_scale * _normed(total(shares), self.after_mlp)
        if self.own_embedding:
            x += mean(self.own_embedding, lambda branch: branch(x, own_embedding))
        if self.scalars:
            x *= mean(self.scalars, lambda scalar: read_vector(scalar).copy())


def _normed(x: Floats, copies: Sequence[Norm]) -> Floats:
    return mean(copies, lambda norm: norm(x)) if copies else x


@dataclass(frozen=True)
class Model:
    """A decoder whose weights stay in a prepared folder or a checkpoint.

    To decode, `feed` it tokens with a cache. To score many tokens while reading each weight once, and without ever
    holding all their logits:

        states = model.states(Tokens.following(0, token_ids))
        logits = model.logits(states, range(0, 16384))
    """

    recipe: Recipe
    tokens: Embedding
    layers: Sequence[DecoderLayer]
    heads: Sequence[tuple[Norm, Linear]]
    """For each rank, its copy of the final norm and its share of the vocabulary."""
    positions: Embedding | None = None
    embedding_norms: Sequence[Norm] = ()
    per_layer: PerLayerEmbedding | None = None

    def new_cache(self) -> Cache:
        """Start an empty sequence."""
        return Cache([History() for _ in self.layers])

    def feed(self, token_ids: Sequence[int], cache: Cache, *, last_only: bool = False) -> Floats:
        """Add tokens to the sequence in `cache`. Returns [tokens, vocabulary] logits, or only the last row."""
        if not len(token_ids):
            raise InputError("The prompt has no tokens.", "Give --prompt some text.")
        if (length := cache.length + len(token_ids)) > self.recipe.max_positions:
            raise InputError(
                f"The sequence has {length} tokens, and the model takes {self.recipe.max_positions}.",
                "Shorten --prompt.",
            )
        pieces = []
        for start in range(0, len(token_ids), TOKENS_AT_ONCE):
            tokens = Tokens.following(cache.length, token_ids[start : start + TOKENS_AT_ONCE])
            pieces.append(self.states(tokens, cache.layers))
            cache.length += len(tokens.ids)
        return self.logits(pieces[-1][-1:] if last_only else np.vstack(pieces), range(self.recipe.vocab))

    def states(
        self, tokens: Tokens, histories: Sequence[History] = (), progress: Progress | None = None, stage: str = ""
    ) -> Floats:
        """Return what the last layer gives for each token. With no `histories`, only what layers share is kept."""
        if (strays := tokens.ids[(tokens.ids < 0) | (tokens.ids >= self.recipe.vocab)]).size:
            raise InputError(
                f"Token {strays[0]} is outside the model's vocabulary of {self.recipe.vocab}.",
                "Check that the tokenizer belongs to this model.",
            )
        x = _normed(self.tokens(tokens.ids) * self.recipe.scales.embedding, self.embedding_norms)
        if self.positions:
            x += self.positions(tokens.positions[tokens.cached :] + self.recipe.family.unused_positions)
        own = self.per_layer(tokens.ids, x) if self.per_layer else np.empty((len(x), len(self.layers), 0), np.float32)
        kept = dict(enumerate(histories)) or {index: History() for index in self.recipe.lending_layers}
        for index, (layer, shape) in enumerate(zip(self.layers, self.recipe.shapes, strict=True)):
            history = kept.get(index if shape.keys_from is None else shape.keys_from)
            layer.add_to(x, tokens, history or History(), own[:, index])
            if progress:
                progress(Event("progress", stage, index + 1, len(self.layers), unit="layers"))
        return x

    def logits(self, states: Floats, vocabulary: range) -> Floats:
        """Return [tokens, vocabulary] logits for a range of the vocabulary."""
        parts, first = [], 0
        for norm, head in self.heads:
            if own := range(max(0, vocabulary.start - first), min(head.shape[0], vocabulary.stop - first)):
                parts.append(head(norm(states), own))
            first += head.shape[0]
        logits = parts[0] if len(parts) == 1 else np.hstack(parts)
        logits /= self.recipe.scales.logits_divisor
        return soft_capped(logits, self.recipe.logit_cap)
