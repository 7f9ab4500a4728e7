"""Measures how far rounding can move the logits at each position of one sequence.

At a few positions a model is on a knife's edge, as when a token may or may not become an attention sink. There bfloat16
moves the logits twenty times as far as it usually does, so no fixed tolerance is both tight and safe.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from neuron_loader.events import Progress
from neuron_loader.reference.model import Model
from neuron_loader.reference.stored import Floats
from neuron_loader.reference.tokens import Tokens

_DRAWS = 8
_MOST_TOKENS = 2048
"""A long sequence gets fewer draws, so that this takes no more time or memory than the first pass may."""
_RIVALS = 6


def measure_movement(
    model: Model, ids: Sequence[int], logits: Floats, error: float, progress: Progress | None
) -> Floats:
    """Return for each row of `logits` the most by which random relative errors moved two of its best apart.

    `logits` are the model's own for the last tokens of `ids`, and `error` bounds what is done to its activations.
    """
    draws = min(_DRAWS, max(1, _MOST_TOKENS // len(ids)))
    states = _with_errors(model, error).states(Tokens.copies(ids, draws), progress=progress, stage="Checking again")
    last = states.reshape(draws, len(ids), -1)[:, -len(logits) :].reshape(draws * len(logits), -1)
    moved = model.logits(last, range(model.recipe.vocab)).reshape(draws, *logits.shape)
    moved -= logits
    rivals = np.argsort(logits)[None, :, -_RIVALS:]
    return np.asarray(np.ptp(np.take_along_axis(moved, rivals, axis=2), axis=2).max(axis=0))


def _with_errors(model: Model, error: float) -> Model:
    """Return the model with seeded random errors in what enters and leaves each MLP."""
    chance = np.random.default_rng(0)

    def jittered(x: Floats) -> Floats:
        return x * chance.uniform(1 - error, 1 + error, x.shape).astype(np.float32)

    def inexact(mlp: Callable[[Floats], Floats]) -> Callable[[Floats], Floats]:
        return lambda x: jittered(mlp(jittered(x)))

    layers = [replace(layer, mlps=[(norm, inexact(mlp)) for norm, mlp in layer.mlps]) for layer in model.layers]
    return replace(model, layers=layers)
