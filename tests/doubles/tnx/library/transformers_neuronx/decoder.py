"""The device tensors of a layer and of the head, under the real library's names, and the arithmetic on them."""

import json
from types import SimpleNamespace

import torch
from torch.nn import functional

from transformers_neuronx import ops
from transformers_neuronx.utils import heads_per_rank


def wanted(config, *shape, dtype=None):
    """Ask for a device tensor. It has no data, so only a load that supplies the weights itself can succeed."""
    return ops.parallel_to_nc(
        [torch.empty(shape, dtype=dtype or config.weight_dtype, device="meta")] * config.tp_degree
    )


def share(size, config):
    return -(-size // config.tp_degree)


def norm(x, weight, config):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + config.rms_norm_eps) * weight


def rotated(x, positions, config):
    size = x.shape[-1]
    angles = positions[:, None, None] * config.rope_theta ** -(torch.arange(0, size, 2) / size)
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


class DecoderLayer:
    def __init__(self, config, neuron_config):
        self.config, self.fused = config, neuron_config.fuse_qkv
        self.attention_head_size = config.hidden_size // config.num_attention_heads
        self.heads = heads_per_rank(config.num_attention_heads, config.num_key_value_heads, config.tp_degree)

    def to_neuron(self):
        config, hidden, mlp = self.config, self.config.hidden_size, share(self.config.intermediate_size, self.config)
        query, kv = (count * self.attention_head_size for count in self.heads)
        self.pre_attn_ln_weight = wanted(config, hidden, dtype=torch.float32)
        self.pre_mlp_ln_weight = wanted(config, hidden, dtype=torch.float32)
        self.attn_q_weight = wanted(config, hidden, query + 2 * kv if self.fused else query)
        self.attn_k_weight, self.attn_v_weight = (None if self.fused else wanted(config, hidden, kv) for _ in "kv")
        self.attn_out_weight = wanted(config, hidden, query)
        # Gate, up and down, each followed by a slot for its scales.
        self.extra_parameters = [slot for _ in range(3) for slot in (wanted(config, hidden, mlp), None)]
        cache = max(config.n_positions), config.batch_size, self.heads[1], self.attention_head_size
        self.attn_k_cache, self.attn_v_cache = ({config.batch_size: wanted(config, *cache)} for _ in "kv")

    def reset(self):
        """The real layer zeroes its caches here."""

    def __call__(self, x, positions, slot):
        ranks = range(self.config.tp_degree)
        x = x + sum(self._attention(x, positions, slot, rank) for rank in ranks)
        return x + sum(self._mlp(x, rank) for rank in ranks)

    def _attention(self, x, positions, slot, rank):
        x = norm(x, self.pre_attn_ln_weight.shards[rank], self.config)
        matrices = [each for each in (self.attn_q_weight, self.attn_k_weight, self.attn_v_weight) if each is not None]
        qkv = torch.cat([x @ matrix.shards[rank].float() for matrix in matrices], -1)
        queries, kvs = self.heads
        query, key, value = qkv.unflatten(-1, (-1, self.attention_head_size)).split([queries, kvs, kvs], 1)
        seen, history = int(positions[-1]) + 1, []
        for caches, new in ((self.attn_k_cache, rotated(key, positions, self.config)), (self.attn_v_cache, value)):
            cache = caches[self.config.batch_size].shards[rank]
            cache[positions, slot] = new.to(cache.dtype)
            history.append(cache[:seen, slot].float().repeat_interleave(queries // kvs, 1).transpose(0, 1))
        query = rotated(query, positions, self.config).transpose(0, 1)
        mixed = functional.scaled_dot_product_attention(query, *history, positions[:, None] >= torch.arange(seen))
        return mixed.transpose(0, 1).flatten(1) @ self.attn_out_weight.shards[rank].float().T

    def _mlp(self, x, rank):
        x = norm(x, self.pre_mlp_ln_weight.shards[rank], self.config)
        gate, up, down = (matrix.shards[rank].float() for matrix in self.extra_parameters[::2])
        return (functional.silu(x @ gate) * (x @ up)) @ down.T


class Decoder:
    """The layers and the head. There is one for tokens, and one for prompts that shares its tensors."""

    def __init__(self, config, neuron_config):
        self.config, hidden, vocab = config, config.hidden_size, share(config.vocab_size, config)
        self.layers = [DecoderLayer(config, neuron_config) for _ in range(config.num_hidden_layers)]
        for layer in self.layers:
            layer.to_neuron()
        self.ln_f_weight = wanted(config, hidden, dtype=torch.float32)
        self.lm_head_weight = wanted(config, hidden, vocab)
        self.pre_layer_parameters = []
        if neuron_config.on_device_embedding:
            table = wanted(config, config.vocab_size, share(hidden, config), dtype=torch.float32)
            self.pre_layer_parameters.append(table)
        if neuron_config.on_device_generation:
            indices = torch.arange(vocab * config.tp_degree, dtype=torch.int32)
            self.logits_indices = ops.parallel_to_nc(list(indices.chunk(config.tp_degree)))

    def __call__(self, x, positions, slot):
        """The logits after the last position."""
        for layer in self.layers:
            x = layer(x, positions, slot)
        ranks = zip(self.ln_f_weight.shards, self.lm_head_weight.shards, strict=True)
        logits = [norm(x[-1], weight, self.config) @ head.float() for weight, head in ranks]
        return torch.cat(logits)[: self.config.vocab_size]


class Kernel:
    """A graph that only describes itself, so that it changes when a real one would."""

    def __init__(self, tag, repetitions, facts):
        self.tag, self.num_exec_repetition, self.neff_bytes = tag, repetitions, None
        self.graph = json.dumps([tag, repetitions, facts], default=vars).encode()
        self.hlo_module = SimpleNamespace(SerializeToString=lambda: self.graph)
