"""The rotary embedding in the decoder's graphs. Its frequencies are worked out while tracing, and are constants."""

import math

import torch
from torch import Tensor

from neuron_loader.families.traits import Rope


def rotated(x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    """Rotate float32 queries or keys, [batch, heads, tokens, size], by their positions, [batch, tokens].

    Neighbours that turn together are first moved half a turn apart. Queries and keys move alike, so no score changes.
    """
    frequencies = torch.tensor(_frequencies(rope), dtype=torch.float32).to(x.device)
    angles = positions[:, None, :, None].float() * frequencies
    cos, sin = angles.cos() * _gain(rope), angles.sin() * _gain(rope)
    half = rope.width // 2
    # Only slices and unbind: `split` with a list of sizes gives wrong values under XLA.
    if rope.in_pairs:
        first, second = x[..., : rope.width].reshape(*x.shape[:-1], half, 2).unbind(-1)
    else:
        first, second = x[..., :half], x[..., half : rope.width]
    parts = [first * cos - second * sin, second * cos + first * sin]
    if rope.width < x.shape[-1]:
        parts.append(x[..., rope.width :])
    return torch.cat(parts, -1)


def _frequencies(rope: Rope) -> list[float]:
    turning = int(rope.proportion * rope.width / 2)
    plain = [rope.theta ** (-2 * index / rope.width) if index < turning else 0 for index in range(rope.width // 2)]
    if rope.kind == "longrope":
        return [frequency / factor for frequency, factor in zip(plain, rope.short_factors, strict=True)]
    shares = (_stretched_share(rope, index, frequency) for index, frequency in enumerate(plain))
    return [frequency * (1 - share + share / rope.factor) for frequency, share in zip(plain, shares, strict=True)]


def _stretched_share(rope: Rope, index: int, frequency: float) -> float:
    """Return how much of a wave is stretched by the scaling's factor, from 0 to 1."""
    if rope.kind == "llama3":
        turns = rope.original_length * frequency / math.tau
        share = (rope.many_turns - turns) / (rope.many_turns - rope.few_turns)
    elif rope.kind == "yarn":
        first, last = (_index_that_turns(rope, turns) for turns in (rope.many_turns, rope.few_turns))
        if rope.truncates:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rope.width - 1)
        share = (index - first) / (last - first or 0.001)
    else:
        share = 1
    return min(max(share, 0), 1)


def _index_that_turns(rope: Rope, turns: float) -> float:
    """Return the index of the wave that turns so many times within the original length."""
    return rope.width / 2 * math.log(rope.original_length / (turns * math.tau), rope.theta)


def _gain(rope: Rope) -> float:
    """Return the factor by which the rotated part of each query and key grows."""
    if rope.gain:
        return rope.gain
    growth = math.log(max(rope.factor, 1))
    if rope.kind == "yarn":
        above, below = (1 + 0.1 * weight * growth for weight in rope.gain_weights)
        return rope.extra_gain * above / below
    return math.sqrt(1 + growth / math.log(rope.original_length)) if rope.kind == "longrope" else 1
