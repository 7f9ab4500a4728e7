"""The decoder's attention: the library's arithmetic where that is right, with our rotation, windows and soft cap.

A layer's KV cache is a ring as long as its window, in which a token lies at its position modulo that length.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from neuronx_distributed_inference.modules.attention.attention_base import FlashAttentionStrategy, NeuronAttentionBase
from neuronx_distributed_inference.modules.attention.utils import repeat_kv
from torch import Tensor, nn

from neuron_loader.backends.nxd.weights import heads_at
from neuron_loader.backends.nxdi.decoder.parts import (
    NormAcrossHeads,
    by_outputs,
    capped,
    norm,
    unit_rms,
    whole_sequence,
)
from neuron_loader.backends.nxdi.decoder.rotary import rotated
from neuron_loader.backends.nxdi.decoder.sizes import QUERIES_AT_ONCE, is_plain, span
from neuron_loader.backends.nxdi.decoder.state import Step
from neuron_loader.families.traits import Traits


class Attention(NeuronAttentionBase):
    """One layer's attention. Queries, keys and values are [batch, heads, tokens, size]."""

    def __init__(self, config: Any, traits: Traits, layer: int) -> None:
        model, shape, options = traits.model, traits.model.shapes[layer], config.neuron_config
        super().__init__(
            config,
            hidden_size=model.hidden,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            o_bias=traits.has_bias("out"),
            rms_norm_eps=traits.epsilon,
        )
        self.traits, self.layer, self.shape, self.rope = traits, layer, shape, traits.ropes[layer]
        self.span, self.is_plain = span(shape, options.max_length), is_plain(model, shape, options.max_length)

        queries, keys = self.num_heads * shape.head_dim, self.num_key_value_heads * shape.head_dim
        widths = {"q": 2 * queries if traits.family.gates_attention else queries, "k": keys, "v": keys}
        self.qkv_proj = _Projections(traits, {letter: widths[letter] for letter in shape.projections}, options)
        orders = heads_at(shape, options.tp_degree)
        for letter, order, _ in zip("qk", orders, model.head_norm_sizes(layer), strict=False):
            across = traits.family.norms_span_heads
            module = NormAcrossHeads(traits, order, options.tp_degree) if across else norm(traits, shape.head_dim)
            setattr(self, f"{letter}_layernorm", module)

    def forward(self, x: Tensor, held: Sequence[Tensor], step: Step) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the layer's result, and its KV cache with the new tokens in it."""
        queries, *projected = self.qkv_proj(whole_sequence(x, self.neuron_config))
        queries, gates = queries.reshape(*queries.shape[:2], self.num_heads, -1), None
        if self.traits.family.gates_attention:
            queries, gates = queries[..., : self.head_dim], queries[..., self.head_dim :]
        queries = self._queries(queries, step.positions)

        if self.shape.keys_from is None:
            keys, values = self._keys_and_values(projected, step.positions)
            step.lent[self.layer] = keys, values, held
            updated = [self._cached(held[0], keys, step), self._cached(held[1], values, step)]
        else:
            (keys, values, held), updated = step.lent[self.shape.keys_from], []

        if step.is_prompt:
            mixed, *_ = self.attention_context_encode(queries, keys, values, queries.shape[2], len(queries), step.mask)
        else:
            mixed = self._attend_to_cache(queries, keys, values, held, step).transpose(1, 2)
        if gates is not None:
            mixed = mixed * torch.sigmoid(gates)
        return self.o_proj(mixed.flatten(2)), updated

    def perform_prefill(self, queries: Tensor, keys: Tensor, values: Tensor, *rest: Any, **named: Any) -> Any:
        """Attend within a prompt, for the library. Its padding is at the end, where no real token looks."""
        if self.is_plain:
            return super().perform_prefill(queries, keys, values, *rest, **named)
        length, blocks = queries.shape[2], []
        for start in range(0, length, QUERIES_AT_ONCE):
            stop, first = min(start + QUERIES_AT_ONCE, length), max(start - self.span + 1, 0)
            own, seen = (torch.arange(begin, stop, device=queries.device) for begin in (start, first))
            visible = (seen[None, :] <= own[:, None]) & (seen[None, :] > own[:, None] - self.span)
            weights = _masked(self._scores(queries[:, :, start:stop], keys[:, :, first:stop]), visible).softmax(-1)
            blocks.append(self._mixed(weights, values[:, :, first:stop]))
        return torch.cat(blocks, 2), FlashAttentionStrategy.NONE

    def _queries(self, projected: Tensor, positions: Tensor) -> Tensor:
        queries = self._normed_and_rotated(projected, self.q_layernorm, positions)
        if self.traits.query_growth:
            rate, length = self.traits.query_growth
            queries = queries * (1 + rate * torch.log(1 + torch.floor(positions[:, None, :, None].float() / length)))
        if scale := self.traits.scales.scores:
            queries = queries * (scale * math.sqrt(self.head_dim))  # scores are divided by that root later
        return queries.to(projected.dtype)

    def _keys_and_values(self, projected: Sequence[Tensor], positions: Tensor) -> tuple[Tensor, Tensor]:
        """`projected` has the keys and then the values, or one tensor that is both."""
        keys, values = (it.reshape(*it.shape[:2], -1, self.head_dim) for it in (projected[0], projected[-1]))
        if self.traits.family.norms_values:
            values = unit_rms(values.float(), self.traits.epsilon).to(values.dtype)
        return self._normed_and_rotated(keys, self.k_layernorm, positions).to(keys.dtype), values.transpose(1, 2)

    def _normed_and_rotated(self, x: Tensor, head_norm: Any, positions: Tensor) -> Tensor:
        """Take [batch, tokens, heads, size], and return it in float32 with the heads first."""
        x = (head_norm(x) if head_norm else x).transpose(1, 2).float()
        return rotated(x, positions, self.rope) if self.rope else x

    def _cached(self, ring: Tensor, new: Tensor, step: Step) -> Any:
        """Return a ring of keys or of values with the new ones in it."""
        if not step.is_prompt:
            places = torch.where(step.is_real, step.positions[:, None, :, None] % self.span, ring.shape[2] - 1)
            return ring.scatter(2, places.expand_as(new), new)
        if new.shape[2] > self.span:  # each place gets the last of the prompt's tokens that falls on it
            places = torch.arange(self.span, device=new.device)
            later = (step.last - places).clamp(min=0)
            tokens = places + later - later % self.span
            new = new.gather(2, tokens[:, None, :, None].expand(-1, new.shape[1], -1, new.shape[3]))
        return step.written(ring, new)

    def _attend_to_cache(
        self, queries: Tensor, keys: Tensor, values: Tensor, held: Sequence[Tensor], step: Step
    ) -> Any:
        """Attend from one new token to itself and to the ring. The token in its own place has left the window."""
        places = torch.arange(min(self.span, step.bucket), device=queries.device)
        position = step.positions[:, None, :, None]
        visible = (places < position) & (places != position % self.span)
        cache = [ring[:, :, : len(places)] for ring in held]
        if not self.traits.score_cap:
            return self.compute_for_token_gen(queries, keys, values, step.positions, cache, visible, None)
        scores = _masked(self._scores(queries, cache[0]), visible), self._scores(queries, keys)
        weights = torch.cat(scores, -1).softmax(-1)
        return self._mixed(weights[..., :-1], cache[1]) + self._mixed(weights[..., -1:], values)

    def _scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        products = queries @ repeat_kv(keys, self.num_key_value_groups).transpose(2, 3)
        return capped(products.float() / math.sqrt(self.head_dim), self.traits.score_cap)

    def _mixed(self, weights: Tensor, values: Tensor) -> Any:
        return weights.to(values.dtype) @ repeat_kv(values, self.num_key_value_groups)


class _Projections(nn.Module):
    """Those among Q, K and V that a layer has, under the library's names. `widths` has each one's on a rank."""

    def __init__(self, traits: Traits, widths: dict[str, int], options: Any) -> None:
        super().__init__()
        self.is_fused, self.edges = options.fused_qkv, list(accumulate(widths.values(), initial=0))
        apart = {f"{letter}_proj": width for letter, width in widths.items()}
        for name, width in ({"Wqkv": self.edges[-1]} if self.is_fused else apart).items():
            self.add_module(name, by_outputs(traits, width * options.tp_degree, options, traits.has_bias("qkv")))

    def forward(self, x: Tensor) -> list[Tensor]:
        results = [linear(x) for linear in self.children()]
        return [results[0][..., start:stop] for start, stop in pairwise(self.edges)] if self.is_fused else results


def _masked(scores: Tensor, visible: Tensor) -> Tensor:
    return torch.where(visible, scores, torch.finfo(scores.dtype).min)
