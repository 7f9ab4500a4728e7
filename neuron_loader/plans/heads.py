"""How attention heads are padded and repeated so that every rank gets the same number."""

from typing import NamedTuple, Protocol

from neuron_loader.units import round_up

HeadOrder = tuple[int | None, ...]
"""For each stored head, the source head that it holds, or None for a head of zeros."""


class HeadCounts(Protocol):
    """A model or a layer, in which each of `kv_heads` serves an equal run of `heads`."""

    @property
    def heads(self) -> int:
        """The number of query heads."""

    @property
    def kv_heads(self) -> int:
        """The number of KV heads."""


class Heads(NamedTuple):
    """The order in which query heads and KV heads are stored."""

    query: HeadOrder
    key_value: HeadOrder


def as_stored(count: int) -> HeadOrder:
    """Return the checkpoint's own order of `count` heads."""
    return tuple(range(count))


def repeated(count: int, times: int) -> HeadOrder:
    """Return an order in which each head comes `times` times in a row."""
    return tuple(head for head in range(count) for _ in range(times))


def end_padded(order: HeadOrder, tp: int) -> HeadOrder:
    """Add zero heads at the end until the ranks can share them equally."""
    return order + (None,) * (round_up(len(order), tp) - len(order))


def group_padded(order: HeadOrder, groups: int, tp: int) -> HeadOrder:
    """Share the zero heads among the groups, so that each query head stays on a rank that has its KV head."""
    size = len(order) // groups
    zeros = (None,) * ((round_up(len(order), tp) - len(order)) // groups)
    return tuple(head for start in range(0, len(order), size) for head in order[start : start + size] + zeros)


def one_kv_head_each(model: HeadCounts, tp: int) -> Heads:
    """Give every query head its own copy of its KV head. That works at any TP degree, and has the largest KV cache."""
    copies = repeated(model.kv_heads, model.heads // model.kv_heads)
    return Heads(end_padded(as_stored(model.heads), tp), end_padded(copies, tp))


def one_kv_head_a_rank(model: HeadCounts, tp: int) -> Heads:
    """Give every rank one KV head, at a TP degree that is a multiple of their number."""
    query = group_padded(as_stored(model.heads), model.kv_heads, tp)
    return Heads(query, repeated(model.kv_heads, tp // model.kv_heads))
