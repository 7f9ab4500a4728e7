"""The sizes of one decoder layer, for models whose layers are not all alike."""

from typing import NamedTuple


class Recurrence(NamedTuple):
    """The sizes of a gated delta rule, which mixes tokens through a state of fixed size, in place of attention.

    Each value head keeps a matrix of `key_size` by `value_size`. Neighbouring value heads share a query and a key, as
    query heads share a KV head in attention.
    """

    heads: int
    """Value heads."""
    kv_heads: int
    """Key heads, of which there are as many for queries."""
    key_size: int
    value_size: int
    taps: int
    """How many tokens the convolution before it sees."""

    @property
    def widths(self) -> tuple[int, int, int]:
        """The widths of its queries, its keys and its values."""
        return self.kv_heads * self.key_size, self.kv_heads * self.key_size, self.heads * self.value_size


class LayerShape(NamedTuple):
    """One layer's sizes, and where its keys and values come from."""

    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    window: int | None = None
    keys_from: int | None = None
    """The earlier layer whose keys and values it attends to, if it makes none."""
    values_are_keys: bool = False
    """Whether its values come from the matrix of its keys."""
    recurrence: Recurrence | None = None
    """What it has in place of attention."""

    @property
    def projections(self) -> str:
        """The letters of those among Q, K and V that it has a matrix for."""
        if self.recurrence:
            return ""
        if self.keys_from is not None:
            return "q"
        return "qk" if self.values_are_keys else "qkv"
