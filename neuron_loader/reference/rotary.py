"""The rotary embedding, with its kinds of scaling."""

import math
from dataclasses import dataclass

import numpy as np

from neuron_loader.families.traits import Rope
from neuron_loader.reference.arithmetic import rotate
from neuron_loader.reference.parts import Integers
from neuron_loader.reference.stored import Floats


@dataclass(frozen=True)
class Rotary:
    """Turns two of a head's dimensions for each frequency, and leaves any others alone."""

    frequencies: Floats
    gain: float
    in_pairs: bool

    @classmethod
    def of(cls, rope: Rope) -> "Rotary":
        """Work out the frequencies and the gain."""
        exponents = np.arange(0, rope.width, 2, dtype=np.float32) / rope.width
        frequencies = np.asarray(1 / np.float32(rope.theta) ** exponents, np.float32)
        frequencies[int(rope.proportion * len(frequencies)) :] = 0
        return cls(_scaled(frequencies, rope), rope.gain or _gain(rope), rope.in_pairs)

    def turn(self, positions: Integers, *arrays: Floats) -> None:
        """Rotate each of `arrays`, which are [tokens, heads, head_dim], in place."""
        angles = positions[:, None].astype(np.float32) * self.frequencies
        cos, sin = np.cos(angles) * np.float32(self.gain), np.sin(angles) * np.float32(self.gain)
        for x in arrays:
            rotate(x, cos, sin, self.in_pairs)


def _scaled(frequencies: Floats, rope: Rope) -> Floats:
    """Under Llama 3's scaling and YaRN, slow waves are stretched, fast ones are kept, and those between are blended."""
    if rope.kind == "longrope":
        return np.asarray(frequencies / rope.short_factors, np.float32)
    turns = rope.original_length * frequencies / (2 * math.pi)
    kept = np.zeros(len(turns))
    if rope.kind == "llama3":
        kept = np.clip((turns - rope.few_turns) / (rope.many_turns - rope.few_turns), 0, 1)
    if rope.kind == "yarn":  # it blends by a wave's index, along which the logarithm of its turns falls evenly
        ends = np.log(turns[0] / np.array([rope.many_turns, rope.few_turns])) * len(turns) / math.log(rope.theta)
        low, high = (math.floor(ends[0]), math.ceil(ends[1])) if rope.truncates else ends
        low, high = max(low, 0), min(high, rope.width - 1)
        kept = 1 - np.clip((np.arange(len(turns)) - low) / (high - low if high != low else 0.001), 0, 1)
    return np.asarray(frequencies * (kept + (1 - kept) / rope.factor), np.float32)


def _gain(rope: Rope) -> float:
    if rope.kind == "longrope" and rope.factor > 1:
        return math.sqrt(1 + math.log(rope.factor, rope.original_length))
    if rope.kind == "yarn" and rope.factor > 1:
        tenth, (above, below) = math.log(rope.factor) / 10, rope.gain_weights
        return (1 + tenth * above) / (1 + tenth * below) * rope.extra_gain
    return rope.extra_gain
