"""BLOOM: ALiBi in place of positions, and Q, K and V packed head by head."""

from neuron_loader.families.family import Family

FAMILY = Family(
    model_class="BloomForCausalLM",
    defaults={"tie_word_embeddings": True, "layer_norm_epsilon": 1e-5},
    if_absent={"bos_token_id": 1, "eos_token_id": 2},
    switches={"layer_norm_epsilon": (1e-5,), "apply_residual_connection_post_layernorm": (False,)},
    mlp_field="n_inner",
    epsilon_field="layer_norm_epsilon",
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
)
