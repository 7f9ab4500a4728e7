"""Lays out the tokens of one pass of the CPU model: one sequence, or many that share their beginnings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

import numpy as np

from neuron_loader.reference.parts import Integers


@dataclass(frozen=True)
class Tokens:
    """A tree of tokens in depth-first order, in which each sees only itself and those on its path from a root.

    Sequences that begin alike share those tokens, so a long prompt with many answers is computed once:

        tokens, rows = Tokens.merged([(7, 8, 9), (7, 8, 5)])
        tokens.ids, tokens.positions  # [7, 8, 5, 9], [0, 1, 2, 2]
        rows[7, 8, 9]  # [0, 1, 3]
    """

    ids: Integers
    """Those to compute. The other fields begin with any earlier tokens, whose keys and values are cached."""
    positions: Integers
    ends: Integers
    """For each token, the index after the last one that sees it."""

    @classmethod
    def following(cls, cached: int, ids: Sequence[int]) -> "Tokens":
        """Lay out tokens that continue a sequence of `cached` others."""
        length = cached + len(ids)
        return cls(np.array(ids), np.arange(length), np.full(length, length))

    @classmethod
    def copies(cls, ids: Sequence[int], count: int) -> "Tokens":
        """Lay out a sequence `count` times, so that no copy sees another."""
        ends = np.repeat(len(ids) * np.arange(1, count + 1), len(ids))
        return cls(np.tile(ids, count), np.tile(np.arange(len(ids)), count), ends)

    @classmethod
    def merged(cls, sequences: Iterable[tuple[int, ...]]) -> tuple["Tokens", dict[tuple[int, ...], list[int]]]:
        """Lay out several sequences, and return with them the index of each token of each."""
        ids: list[int] = []
        positions: list[int] = []
        rows: dict[tuple[int, ...], list[int]] = {(): []}
        previous: tuple[int, ...] = ()
        for sequence in sorted(set(sequences)):
            shared = shared_length(previous, sequence)
            rows[sequence] = [*rows[previous][:shared], *range(len(ids), len(ids) + len(sequence) - shared)]
            ids += sequence[shared:]
            positions += range(shared, len(sequence))
            previous = sequence
        ends = np.zeros(len(ids), np.int64)
        for path in rows.values():
            ends[path] = max(path, default=0) + 1  # a later sequence ends later, and overwrites
        return cls(np.array(ids), np.array(positions), ends), rows

    @property
    def cached(self) -> int:
        """How many tokens came before `ids`."""
        return len(self.positions) - len(self.ids)

    def unbranched_runs(self) -> list[slice]:
        """Cut `ids` into runs in which each token follows the last, and only the last may have several successors."""
        positions = self.positions[self.cached :]
        branches = positions[1:][np.diff(positions) != 1]
        cuts = {0, *np.flatnonzero(np.isin(positions, branches)).tolist(), len(positions)}
        return [slice(*ends) for ends in pairwise(sorted(cuts))]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Return how many tokens two sequences begin with alike."""
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))
