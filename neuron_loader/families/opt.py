"""OPT: learned positions that start at 2, layer norms, and an ungated MLP."""

from neuron_loader.families.family import Family

FAMILY = Family(
    model_class="OPTForCausalLM",
    defaults={
        "tie_word_embeddings": True,
        "activation_function": "relu",
        "max_position_embeddings": 2048,
        "do_layer_norm_before": True,
    },
    if_absent={"bos_token_id": 2, "eos_token_id": 2, "pad_token_id": 1},
    switches={
        "activation_function": ("relu",),
        **dict.fromkeys(("do_layer_norm_before", "enable_bias", "layer_norm_elementwise_affine"), (True,)),
        "_remove_final_layer_norm": (False,),
    },
    mlp_field="ffn_dim",
    activation_field="activation_function",
    epsilon_field=None,
    prefix="model.",
    embedding="decoder.embed_tokens",
    positions="decoder.embed_positions",
    unused_positions=2,
    final_norm="decoder.final_layer_norm",
    layer="decoder.layers.{}.",
    attention_norm="self_attn_layer_norm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    mlp_in=("fc1",),
    mlp_out="fc2",
    biases="all",
)
