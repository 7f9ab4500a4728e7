"""The gated delta rule, which `RecurrentModules` describes, computed one token after another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from neuron_loader.checkpoint.types import SourceTensor
from neuron_loader.reference.arithmetic import sigmoid, silu
from neuron_loader.reference.history import Carried, History
from neuron_loader.reference.linear import Linear
from neuron_loader.reference.parts import Norm, total
from neuron_loader.reference.stored import Floats, read_vector
from neuron_loader.reference.tokens import Tokens

_LENGTH_EPSILON = 1e-6


@dataclass(frozen=True)
class RankRecurrence:
    """One rank's heads of a recurrent layer. `rates` is the strength's and the decay's matrices, or one with both."""

    norm: Norm
    qkv: Linear
    taps: SourceTensor
    rates: Sequence[Linear]
    decay_bias: SourceTensor
    decay_log_rate: SourceTensor
    head_norm: Norm
    gate: Linear
    out: Linear
    key_size: int

    def __call__(self, x: Floats, tokens: Tokens, carried: Carried | None) -> tuple[Floats, Carried]:
        """Return this rank's share of the result, and what it carries after the last token."""
        x, taps = self.norm(x), read_vector(self.taps).reshape(self.taps.shape)
        inputs, (strengths, decays) = self.qkv(x), np.hsplit(np.hstack([linear(x) for linear in self.rates]), 2)
        strengths = sigmoid(strengths)
        softplus = np.logaddexp(0, decays + read_vector(self.decay_bias))
        decays = np.exp(-np.exp(read_vector(self.decay_log_rate)) * softplus)

        read = np.empty((len(x), strengths.shape[1], self.head_norm.weight.shape[0]), np.float32)
        before = np.zeros((taps.shape[1] - 1, len(taps)), np.float32)
        empty = Carried(before, np.zeros((read.shape[1], self.key_size, read.shape[2]), np.float32))
        # Tokens come depth first, so a run continues the last one that ended just before its position.
        at_position = {tokens.cached: carried or empty}
        for run in tokens.unbranched_runs():
            first = int(tokens.positions[tokens.cached + run.start])
            earlier, state = at_position[first]
            window = np.vstack([earlier, inputs[run]])
            convolved = silu(np.einsum("tck,ck->tc", sliding_window_view(window, taps.shape[1], axis=0), taps))
            state = state.copy()
            self._advance(state, convolved, strengths[run], decays[run], read[run])
            carried = at_position[first + len(convolved)] = Carried(window[len(convolved) :].copy(), state)
        assert carried
        return self.out(self.head_norm(read).reshape(len(x), -1) * silu(self.gate(x))), carried

    def _advance(self, state: Floats, convolved: Floats, strengths: Floats, decays: Floats, read: Floats) -> None:
        """Take `state`, [heads, key size, value size], through a run of tokens, and fill in what each one reads."""
        count, heads, value_size = read.shape
        both, values = np.hsplit(convolved, [convolved.shape[1] - heads * value_size])
        both = both.reshape(count, 2, -1, 1, self.key_size)
        both = both / np.sqrt(np.square(both).sum(axis=-1, keepdims=True) + _LENGTH_EPSILON)
        values = values.reshape(count, heads, 1, value_size)
        for token in range(count):
            query, key = both[token].repeat(heads // both.shape[2], axis=1)
            state *= decays[token, :, None, None]
            state += key.swapaxes(1, 2) * (strengths[token, :, None, None] * (values[token] - key @ state))
            read[token] = (query @ state)[:, 0]
        read /= np.sqrt(self.key_size)


@dataclass(frozen=True)
class Recurrent:
    """One recurrent layer, over all ranks."""

    ranks: Sequence[RankRecurrence]

    def __call__(self, x: Floats, tokens: Tokens, history: History) -> Floats:
        def share(index: int, rank: RankRecurrence) -> Floats:
            result, history.carried[index] = rank(x, tokens, history.carried.get(index))
            return result

        return total(share(index, rank) for index, rank in enumerate(self.ranks))
