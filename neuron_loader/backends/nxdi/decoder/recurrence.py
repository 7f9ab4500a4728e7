"""The gated delta rule, which `RecurrentModules` describes. A prompt goes through it in chunks, as matrix products.

Every product has three axes, as in the ports that the Neuron compiler is known to take.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from neuronx_distributed_inference.modules.custom_calls import CustomRMSNorm
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from neuron_loader.backends.nxdi.decoder.parts import KeepsTypes, Unsharded, by_inputs, by_outputs, whole_sequence
from neuron_loader.backends.nxdi.decoder.sizes import on_one_rank
from neuron_loader.backends.nxdi.decoder.state import Step
from neuron_loader.families.layers import Recurrence
from neuron_loader.families.traits import Traits

CHUNK = 128
"""Tokens. A graph has a few operations for each chunk, and a NeuronCore multiplies matrices of this size at once."""
_LENGTH_EPSILON = 1e-6


class DeltaRule(nn.Module):
    """One rank's heads of a recurrent layer."""

    def __init__(self, traits: Traits, sizes: Recurrence, options: Any) -> None:
        super().__init__()
        self.options, self.sizes = options, on_one_rank(sizes, options.tp_degree)
        heads, widths, tp = self.sizes.heads, self.sizes.widths, options.tp_degree
        self.in_proj_qkv = by_outputs(traits, sum(widths) * tp, options)
        self.convolution = Unsharded(sum(widths), sizes.taps, options)
        self.rates = Unsharded(2 * heads, traits.model.hidden, options)
        self.decay = _Decay(heads)
        self.norm = CustomRMSNorm(sizes.value_size, traits.epsilon)
        self.in_proj_z = by_outputs(traits, widths[2] * tp, options)
        self.out_proj = by_inputs(traits, widths[2] * tp, options)

    def forward(self, x: Tensor, held: Sequence[Tensor], step: Step) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the layer's result, and what it holds afterwards. A prompt starts from zeros, whatever was held."""
        x, sizes = whole_sequence(x, self.options), self.sizes
        batch, length, _ = x.shape
        inputs, state = (it.new_zeros(batch, *it.shape[1:]) for it in held) if step.is_prompt else held

        convolved, inputs = self._convolved(inputs[:, 0], self.in_proj_qkv(x), step)
        queries, keys, values = (convolved[..., a:b] for a, b in pairwise(accumulate(sizes.widths, initial=0)))
        queries, keys = self._unit_heads(queries) * sizes.key_size**-0.5, self._unit_heads(keys)

        rates = self.rates(x).float()
        strength, log_decay = torch.sigmoid(rates[..., : sizes.heads]), self.decay(rates[..., sizes.heads :])
        if step.is_prompt:  # padding neither writes nor decays
            is_token = (torch.arange(length, device=x.device) <= step.last)[:, :, None]
            strength, log_decay = strength * is_token, log_decay * is_token

        by_head = (it.reshape(batch, length, sizes.heads, -1) for it in (queries, keys, values, strength, log_decay))
        read, state = _delta_rule(state.flatten(0, 1), *(it.transpose(1, 2).flatten(0, 1) for it in by_head))
        read = self.norm(read.reshape(batch, sizes.heads, length, -1).transpose(1, 2).to(x.dtype)).flatten(2)
        result = self.out_proj((read.float() * silu(self.in_proj_z(x).float())).to(x.dtype))
        state = state.reshape(batch, sizes.heads, sizes.key_size, sizes.value_size)
        return result, [step.written(held[0], inputs[:, None]), step.written(held[1], state)]

    def _convolved(self, earlier: Tensor, new: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Return the activated convolution in float32, and the inputs that the next token's will need."""
        inputs, weight, taps = torch.cat([earlier, new], 1), self.convolution.weight.float(), self.sizes.taps
        terms = [inputs[:, tap : tap + new.shape[1]].float() * weight[:, tap] for tap in range(taps)]
        convolved = silu(sum(terms[1:], terms[0]))
        if not step.is_prompt:
            return convolved, inputs[:, 1:]
        recent = step.last + torch.arange(1, taps, device=new.device)
        return convolved, inputs.gather(1, recent[:, :, None].expand(-1, -1, new.shape[2]))

    def _unit_heads(self, x: Tensor) -> Tensor:
        """Scale each query or key to length 1, and give each value head a copy of its own."""
        x = x.reshape(*x.shape[:2], self.sizes.kv_heads, 1, -1)
        x = x * torch.rsqrt((x * x).sum(-1, keepdim=True) + _LENGTH_EPSILON)
        return x.expand(-1, -1, -1, self.sizes.heads // self.sizes.kv_heads, -1)


class _Decay(KeepsTypes):
    """Gives the logarithm of the factor by which each head's state decays. It is an exponent, so it stays float32."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.bias, self.log_rate = (nn.Parameter(torch.empty(heads, dtype=torch.float32)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.bias
        softplus = x.clamp(min=0) + torch.log1p(torch.exp(-x.abs()))
        return -torch.exp(self.log_rate) * softplus


def _delta_rule(state: Tensor, *per_token: Tensor) -> tuple[Tensor, Tensor]:
    """Return what each token reads, and the state after the last.

    `per_token` is the queries, keys, values, strengths and log decays, each as [heads, tokens, size]. Within a chunk,
    what a token writes depends on what the earlier ones wrote, which is a triangular system of equations. Only the
    state is passed from chunk to chunk.
    """
    heads, length, _ = per_token[0].shape
    size = min(CHUNK, length)
    chunks = -(-length // size)
    padded = (pad(it, (0, 0, 0, chunks * size - length)) for it in per_token)
    queries, keys, values, strength, log_decay = (it.reshape(heads * chunks, size, -1) for it in padded)

    index = torch.arange(size, device=keys.device)
    up_to, before = (index[:, None] >= index).float(), (index[:, None] > index).float()
    # Each entry sums the log decays after one token and up to another. Differences of running sums would lose digits.
    between = torch.exp(up_to.expand(len(keys), -1, -1) @ (log_decay * before)) * up_to
    since_start, until_end = between[:, :, :1] * torch.exp(log_decay[:, :1]), between[:, -1:].transpose(1, 2)

    solved = _inverse_of_one_plus(strength * (keys @ keys.transpose(1, 2)) * between * before)
    parts = (
        solved @ (strength * values),
        solved @ (strength * since_start * keys),
        (keys * until_end).transpose(1, 2),
        since_start[:, -1:],
    )
    starts, writes = [], []
    by_chunk = (part.reshape(heads, chunks, *part.shape[1:]).unbind(1) for part in parts)
    for from_values, from_state, decayed_keys, decay in zip(*by_chunk, strict=True):
        starts.append(state)
        writes.append(from_values - from_state @ state)
        state = state * decay + decayed_keys @ writes[-1]

    start, written = (torch.stack(each, 1).flatten(0, 1) for each in (starts, writes))
    read = (queries * since_start) @ start + (queries @ keys.transpose(1, 2) * between) @ written
    return read.reshape(heads, chunks * size, -1)[:, :length], state


def _inverse_of_one_plus(lower: Tensor) -> Tensor:
    """Return the inverse of the identity plus a strictly lower triangular matrix.

    Each round doubles the blocks along the diagonal that are inverted. A power series overflows where keys are alike.
    """
    index = torch.arange(lower.shape[1], device=lower.device)

    def within(block: int) -> Tensor:
        starts = index - index % block
        return (starts[:, None] == starts).float()

    inverse, block = within(1).expand_as(lower), 1
    while block < len(index):
        inverse = inverse - inverse @ (lower * (within(2 * block) - within(block))) @ inverse
        block *= 2
    return inverse
