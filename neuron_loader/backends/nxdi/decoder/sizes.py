"""What the decoder keeps for each sequence on a rank. The graphs and `plan`'s estimates both take it from here."""

import math
from typing import NamedTuple

from neuron_loader.backends.graph_patches import WIDEST_KERNEL_HEAD
from neuron_loader.backends.nxd.weights import heads_at
from neuron_loader.families import FAMILIES
from neuron_loader.families.config import Architecture
from neuron_loader.families.layers import LayerShape, Recurrence

QUERIES_AT_ONCE = 1024
"""A prompt's scores are made for so many tokens at a time, against only the keys that those can see."""
SPARE_POSITIONS = 128
"""After each KV cache, for the writes of a slot that a step leaves out. The library sets aside as many for that."""


class State(NamedTuple):
    """One of the tensors that a layer keeps for a sequence."""

    shape: tuple[int, int, int]
    is_float32: bool = False
    """Otherwise it has the type of the weights."""


def on_one_rank(sizes: Recurrence, tp: int) -> Recurrence:
    """Return a rank's share of a recurrence, whose heads are padded and repeated as those of attention are."""
    values, keys = heads_at(sizes, tp)
    return sizes._replace(heads=len(values) // tp, kv_heads=len(keys) // tp)


def span(shape: LayerShape, length: int) -> int:
    """Return how many tokens a layer attends to, and caches, in sequences of up to `length`."""
    return min(shape.window or length, length)


def states_of(shape: LayerShape, tp: int, length: int) -> tuple[State, ...]:
    """Return what a layer keeps: its keys and values, or its convolution's last inputs and its recurrent state."""
    if shape.recurrence:
        own = on_one_rank(shape.recurrence, tp)
        return State((1, own.taps - 1, sum(own.widths))), State((own.heads, own.key_size, own.value_size), True)
    if shape.keys_from is not None:
        return ()
    cache = State((len(heads_at(shape, tp).key_value) // tp, span(shape, length) + SPARE_POSITIONS, shape.head_dim))
    return cache, cache


def sequence_bytes(model: Architecture, tp: int, length: int, value_bytes: int) -> int:
    """Return the size of all that one rank keeps for one sequence of up to `length` tokens."""
    return sum(
        model.shapes.count(shape) * math.prod(state.shape) * (4 if state.is_float32 else value_bytes)
        for shape in set(model.shapes)
        for state in states_of(shape, tp, length)
    )


def is_plain(model: Architecture, shape: LayerShape, length: int) -> bool:
    """Return whether a layer's attention may go to the library's closed kernels.

    Those know no window and no cap, and would leave them out with no error.
    """
    is_capped = model.config.get(FAMILIES[model.family].score_cap_field or "")
    return span(shape, length) == length and not is_capped and shape.head_dim <= WIDEST_KERNEL_HEAD


def score_bytes(model: Architecture, tp: int, length: int) -> int:
    """Return the size of the largest block of float32 scores that a prompt of `length` tokens makes on a rank."""
    queries = min(QUERIES_AT_ONCE, length)
    blocks = (
        len(heads_at(shape, tp).query) // tp * queries * min(span(shape, length) + queries, length)
        for shape in set(model.shapes)
        if not shape.recurrence and not is_plain(model, shape, length)
    )
    return 4 * max(blocks, default=0)
