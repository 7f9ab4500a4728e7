"""Measures how far two models' predictions for one text lie apart, a slice of the vocabulary at a time.

All the logits of 1,024 tokens of Llama 3 would take 501 MiB for each model, so only running sums are kept.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from neuron_loader.checkpoint.computed.formula import cut
from neuron_loader.events import Event, Progress
from neuron_loader.reference.arithmetic import cached_rows
from neuron_loader.reference.model import Model
from neuron_loader.reference.parts import Integers
from neuron_loader.reference.stored import Floats
from neuron_loader.reference.tokens import Tokens

Doubles = NDArray[np.float64]

LOGITS_AT_ONCE = 1 << 23


class Divergence(NamedTuple):
    """What two models predict after each token of a text."""

    kl: Doubles
    """Of the folder's distribution from the source's, in nats."""
    top: Integers
    source_top: Integers
    perplexity: float
    source_perplexity: float


def measure(model: Model, source: Model, token_ids: Sequence[int], progress: Progress | None) -> Divergence:
    """Feed the tokens through both models, reading each one's weights once. Only their common vocabulary counts."""
    tokens = Tokens.following(0, token_ids)
    vocabulary = range(min(model.recipe.vocab, source.recipe.vocab))
    with np.errstate(all="ignore"):  # a NaN shows in the result
        states = model.states(tokens, progress=progress, stage="Running the folder")
        source_states = source.states(tokens, progress=progress, stage="Running the source")
        ours, theirs, gaps = _Softmax(tokens.ids), _Softmax(tokens.ids), np.zeros(len(token_ids))
        for part in cut(vocabulary, max(1, LOGITS_AT_ONCE // len(token_ids))):
            _add_slice(ours, theirs, gaps, model.logits(states, part), source.logits(source_states, part), part)
            if progress:
                progress(Event("progress", "Comparing", part.stop, len(vocabulary), unit="vocabulary entries"))
        kl = gaps / theirs.sums - theirs.log_sums + ours.log_sums
        return Divergence(np.maximum(kl, 0), ours.top, theirs.top, ours.perplexity, theirs.perplexity)


class _Softmax:
    """For each position, the sum of exp(logit - highest) over the vocabulary so far."""

    def __init__(self, ids: Integers) -> None:
        self.highest, self.sums = np.full(len(ids), -np.inf), np.zeros(len(ids))
        self.top = np.zeros(len(ids), np.int64)
        self._following, self._following_logits = ids[1:], np.zeros(len(ids) - 1)

    def note_following(self, logits: Floats, part: range) -> None:
        """Keep the logit of the token that the text has next, wherever this slice has it."""
        rows = np.flatnonzero((part.start <= self._following) & (self._following < part.stop))
        self._following_logits[rows] = logits[rows, self._following[rows] - part.start]

    def add(self, rows: slice, logits: Floats, part: range) -> tuple[Doubles, Doubles]:
        """Add some positions' logits. Return their terms of the sum, and the factor by which earlier terms shrank."""
        best, before = logits.max(axis=1), self.highest[rows].copy()
        self.top[rows] = np.where(best > before, part.start + logits.argmax(axis=1), self.top[rows])
        self.highest[rows] = np.maximum(before, best)
        terms, shrinking = np.exp(logits - self.highest[rows, None]), np.exp(before - self.highest[rows])
        self.sums[rows] = self.sums[rows] * shrinking + terms.sum(axis=1)
        return terms, shrinking

    @property
    def log_sums(self) -> Doubles:
        """What turns each position's logits into log-probabilities."""
        return np.asarray(self.highest + np.log(self.sums))

    @property
    def perplexity(self) -> float:
        """That of the text, from its second token on."""
        return float(np.exp(np.mean(self.log_sums[:-1] - self._following_logits)))


def _add_slice(
    ours: _Softmax, theirs: _Softmax, gaps: Doubles, logits: Floats, source_logits: Floats, part: range
) -> None:
    """Add to both sums, and to `gaps`, which weighs the difference of the logits by the source's terms."""
    ours.note_following(logits, part)
    theirs.note_following(source_logits, part)
    for rows in cached_rows(logits):
        ours.add(rows, logits[rows], part)
        terms, shrinking = theirs.add(rows, source_logits[rows], part)
        gaps[rows] = gaps[rows] * shrinking + np.einsum("ij,ij->i", terms, source_logits[rows] - logits[rows])
