"""Mixtral: a Mistral whose MLP is a mixture of experts."""

from dataclasses import replace

from neuron_loader.families import mistral

FAMILY = replace(
    mistral.FAMILY,
    model_class="MixtralForCausalLM",
    defaults={
        **mistral.FAMILY.defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    if_absent={"bos_token_id": 1, "eos_token_id": 2, "num_key_value_heads": 8},
    experts_field="num_local_experts",
    router="block_sparse_moe.gate",
    mlp_in=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
    mlp_out="block_sparse_moe.experts.{}.w2",
)
