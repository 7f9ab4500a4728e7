"""What a layer of the CPU model remembers of the tokens so far."""

from typing import NamedTuple

import numpy as np

from neuron_loader.reference.stored import Floats

_ROOM = 64


class Carried(NamedTuple):
    """What a recurrent layer carries from one token to the next."""

    inputs: Floats
    """The last few of its convolution, [tokens, channels]."""
    state: Floats


class History:
    """One layer's keys and values, with room for more, or what each rank of a recurrent layer carries."""

    def __init__(self) -> None:
        self.carried: dict[int, Carried] = {}
        self._held: Floats = np.empty((2, 0, 0, 0), np.float32)
        self._length = 0

    @property
    def keys_and_values(self) -> tuple[Floats, Floats]:
        """All so far, each as [heads, tokens, head_dim]."""
        return self._held[0, :, : self._length], self._held[1, :, : self._length]

    def extend(self, keys: Floats, values: Floats) -> None:
        """Add the keys and values of new tokens."""
        heads, count, head_dim = keys.shape
        start, end = self._length, self._length + count
        if end > self._held.shape[2]:
            earlier, self._held = self._held, np.empty((2, heads, end + _ROOM, head_dim), np.float32)
            if start:
                self._held[:, :, :start] = earlier[:, :, :start]
        self._held[0, :, start:end], self._held[1, :, start:end], self._length = keys, values, end
