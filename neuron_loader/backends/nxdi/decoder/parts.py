"""The decoder's pieces that look at one token at a time: norms, linear layers, embeddings and the MLP."""

import math
from collections.abc import Callable
from typing import Any

import torch
from neuronx_distributed.parallel_layers.layers import ColumnParallelLinear, ParallelEmbedding, RowParallelLinear
from neuronx_distributed.parallel_layers.mappings import (
    gather_from_sequence_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from neuronx_distributed_inference.modules.custom_calls import CustomRMSNorm
from torch import Tensor, nn

from neuron_loader.families.traits import Traits

TOKENS = 1
"""The dimension along which sequence parallelism cuts activations."""


def scaled(x: Tensor, factor: float) -> Tensor:
    """Multiply in float32, since 16 bits would round the factor itself."""
    return x if factor == 1 else (x.float() * factor).to(x.dtype)


def capped(x: Tensor, cap: float | None) -> Tensor:
    """Squeeze values smoothly into the range from -`cap` to `cap`, if there is one."""
    return torch.tanh(x / cap) * cap if cap else x


def unit_rms(x: Tensor, epsilon: float) -> Tensor:
    """Divide by the root mean square along the last dimension."""
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + epsilon)


def whole_sequence(x: Tensor, options: Any) -> Any:
    """Return all the tokens, of which under sequence parallelism each rank has some between the layers' branches."""
    return gather_from_sequence_parallel_region(x, TOKENS) if options.sequence_parallel_enabled else x


def by_outputs(traits: Traits, width: int, options: Any, bias: bool = False) -> Any:
    """Return a linear layer that reads the residual stream. Each rank makes a share of its `width` outputs."""
    hidden = traits.model.hidden
    return ColumnParallelLinear(hidden, width, bias=bias, gather_output=False, dtype=options.torch_dtype, pad=True)


def by_inputs(traits: Traits, width: int, options: Any, bias: bool = False) -> Any:
    """Return a linear layer that gives the sum over the ranks' shares of its inputs, for the residual stream."""
    return RowParallelLinear(
        width,
        traits.model.hidden,
        bias=bias,
        input_is_parallel=True,
        dtype=options.torch_dtype,
        pad=True,
        sequence_parallel_enabled=options.sequence_parallel_enabled,
        sequence_dimension=TOKENS if options.sequence_parallel_enabled else None,
        reduce_dtype=options.rpl_reduce_dtype,
    )


class Unsharded(nn.Module):
    """A small matrix that a rank multiplies by alone, and that the library does not quantise."""

    def __init__(self, outputs: int, inputs: int, options: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, dtype=options.torch_dtype))

    def forward(self, x: Tensor) -> Tensor:
        """Multiply by it."""
        return nn.functional.linear(x, self.weight)


class KeepsTypes(nn.Module):
    """A module whose float32 tensors stay so when the library casts the whole model."""

    def _apply(self, change: Callable[[Tensor], Tensor], *arguments: Any, **keywords: Any) -> Any:
        def unless_cast(tensor: Tensor) -> Tensor:
            return changed if (changed := change(tensor)).dtype == tensor.dtype else tensor

        apply: Any = super()._apply
        return apply(unless_cast, *arguments, **keywords)


def norm(traits: Traits, size: int) -> Any:
    """Return a norm of the family's kind. A plain RMS norm is the library's, which the device has an operation for."""
    if traits.family.centres_norms or traits.norm_offset:
        return _Norm(traits, size)
    return CustomRMSNorm(size, traits.epsilon)


class _Norm(nn.Module):
    """A layer norm, or an RMS norm whose weight has an offset."""

    def __init__(self, traits: Traits, size: int) -> None:
        super().__init__()
        self.traits = traits
        self.weight = nn.Parameter(torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size)) if traits.has_bias("norm") else None

    def forward(self, x: Tensor) -> Tensor:
        y = x.float()
        if self.traits.family.centres_norms:
            y = y - y.mean(-1, keepdim=True)
        y = unit_rms(y, self.traits.epsilon) * (self.weight.float() + self.traits.norm_offset)
        return (y if self.bias is None else y + self.bias.float()).to(x.dtype)


class NormAcrossHeads(nn.Module):
    """An RMS norm over the heads of all ranks. `order` has the source of each stored head, or None for padding."""

    def __init__(self, traits: Traits, order: tuple[int | None, ...], tp: int) -> None:
        super().__init__()
        self.epsilon = traits.epsilon
        # Padding adds nothing to the sum of squares, and every head has as many copies as any other.
        self.count = (len(order) - order.count(None)) * traits.model.head_dim
        self.weight = nn.Parameter(torch.ones(len(order) // tp * traits.model.head_dim))

    def forward(self, x: Tensor) -> Tensor:
        """Normalise [batch, tokens, heads, size]."""
        y = x.float().flatten(2)
        squares = reduce_from_tensor_model_parallel_region((y * y).sum(-1, keepdim=True))
        y = y * torch.rsqrt(squares / self.count + self.epsilon) * self.weight.float()
        return y.to(x.dtype).reshape(x.shape)


class Embedding(ParallelEmbedding):
    """A table with a row for each token, cut by width, times a constant."""

    def __init__(self, rows: int, width: int, factor: float, options: Any) -> None:
        super().__init__(rows, width, dtype=options.torch_dtype, shard_across_embedding=True, pad=True)
        self.factor = factor

    def forward(self, token_ids: Tensor) -> Tensor:
        """Look the tokens up."""
        return scaled(super().forward(token_ids), self.factor)


class Mlp(nn.Module):
    """An MLP with or without a gate, of which each rank has a share of the width."""

    def __init__(self, traits: Traits, width: int, options: Any) -> None:
        super().__init__()
        self.options, self.activation, bias = options, ACTIVATIONS[traits.activation], traits.has_bias("mlp")
        self.gate_proj = by_outputs(traits, width, options, bias) if traits.family.gated else None
        self.up_proj = by_outputs(traits, width, options, bias)
        self.down_proj = by_inputs(traits, width, options, bias)

    def forward(self, x: Tensor) -> Any:
        """Return the sum of all ranks' shares."""
        x = whole_sequence(x, self.options)
        if self.gate_proj is None:
            return self.down_proj(self.activation(self.up_proj(x)))
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


def _gelu_tanh(x: Tensor) -> Tensor:
    """Return GELU's approximation by tanh, written out, as ports that have run on Inf2 have it."""
    y = x.float()
    return (0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))).to(x.dtype)


ACTIVATIONS: dict[str, Any] = {
    "silu": nn.functional.silu,
    "swish": nn.functional.silu,
    "gelu_pytorch_tanh": _gelu_tanh,
}
