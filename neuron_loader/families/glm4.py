"""GLM-4-0414: four norms a layer, gate and up in one matrix, and half of each head rotated, in pairs."""

from dataclasses import replace

from neuron_loader.families import llama

FAMILY = replace(
    llama.FAMILY,
    model_class="Glm4ForCausalLM",
    defaults={
        **llama.FAMILY.defaults,
        "rms_norm_eps": 1.5625e-07,
        "max_position_embeddings": 131072,
        "head_dim": 128,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
    },
    if_absent={"eos_token_id": [151329, 151336, 151338], "pad_token_id": 151329, "num_key_value_heads": 2},
    switches={**llama.GATED, "attention_bias": (False,)},
    mlp_in=("mlp.gate_up_proj",),
    mlp_packed=True,
    branch_norms=("post_self_attn_layernorm", "post_mlp_layernorm"),
    biases="qkv as configured",
    rotates_pairs=True,
    overflows_float16=True,
)
