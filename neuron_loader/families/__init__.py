"""What each model family calls its tensors. A family is a row of this table, and has no code of its own."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Family:
    """Names of modules, less `.weight` and `.bias`. Those after `layer` lie inside a layer."""

    prefix: str
    """Checkpoints are found both with and without it."""
    embedding: str
    final_norm: str
    layer: str
    attention_norm: str
    qkv: tuple[str, ...]
    """Three modules, or one that is packed as `qkv_packing` says."""
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]
    """Gate and up, or the one input matrix of an ungated MLP."""
    mlp_out: str
    qkv_packing: Literal["thirds", "by head", None] = None
    router: str | None = None
    head_norms: tuple[str, ...] = ()
    positions: str | None = None
    unused_positions: int = 0
    embedding_norm: str | None = None
    alibi: bool = False
    biases: Literal["none", "qkv", "as configured", "all"] = "none"
    """With "all", norms have them too."""
    inputs_first: bool = False
    """Matrices are stored as [in, out]."""


_LLAMA = Family(
    prefix="model.",
    embedding="embed_tokens",
    final_norm="norm",
    layer="layers.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
)
_QWEN3 = replace(_LLAMA, head_norms=("self_attn.q_norm", "self_attn.k_norm"))

FAMILIES = {
    "llama": replace(_LLAMA, biases="as configured"),
    "mistral": _LLAMA,
    "mixtral": replace(
        _LLAMA,
        router="block_sparse_moe.gate",
        mlp_in=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
        mlp_out="block_sparse_moe.experts.{}.w2",
    ),
    "qwen2": replace(_LLAMA, biases="qkv"),
    "qwen3": _QWEN3,
    "qwen3_moe": replace(
        _QWEN3,
        router="mlp.gate",
        mlp_in=("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
        mlp_out="mlp.experts.{}.down_proj",
    ),
    "gpt2": Family(
        prefix="transformer.",
        embedding="wte",
        positions="wpe",
        final_norm="ln_f",
        layer="h.{}.",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        qkv_packing="thirds",
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        mlp_in=("mlp.c_fc",),
        mlp_out="mlp.c_proj",
        biases="all",
        inputs_first=True,
    ),
    "opt": Family(
        prefix="model.",
        embedding="decoder.embed_tokens",
        positions="decoder.embed_positions",
        unused_positions=2,
        final_norm="decoder.final_layer_norm",
        layer="decoder.layers.{}.",
        attention_norm="self_attn_layer_norm",
        qkv=_LLAMA.qkv,
        attention_out="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        mlp_in=("fc1",),
        mlp_out="fc2",
        biases="all",
    ),
    "bloom": Family(
        prefix="transformer.",
        embedding="word_embeddings",
        embedding_norm="word_embeddings_layernorm",
        alibi=True,
        final_norm="ln_f",
        layer="h.{}.",
        attention_norm="input_layernorm",
        qkv=("self_attention.query_key_value",),
        qkv_packing="by head",
        attention_out="self_attention.dense",
        mlp_norm="post_attention_layernorm",
        mlp_in=("mlp.dense_h_to_4h",),
        mlp_out="mlp.dense_4h_to_h",
        biases="all",
    ),
}

BUFFERS = ("*rotary_emb.inv_freq", "*rotary_emb.*_cached", "*.attn.bias", "*.attn.masked_bias")
"""Saved by old versions of transformers, and computed from the config by everything that runs the model."""
