"""Llama, from which most other families differ in a few lines."""

from neuron_loader.families.family import Family

GATED = {"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1,)}
"""The switches of every family that is built like it."""

FAMILY = Family(
    model_class="LlamaForCausalLM",
    defaults={
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "max_position_embeddings": 2048,
    },
    if_absent={"bos_token_id": 1, "eos_token_id": 2},
    switches={**GATED, "attention_bias": (False,), "mlp_bias": (False,)},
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
    biases="as configured",
)
