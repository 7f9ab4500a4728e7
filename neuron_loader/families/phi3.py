"""Phi-3 and Phi-4: a Mistral that packs Q, K and V into one matrix, and gate and up into another."""

from dataclasses import replace

from neuron_loader.families import mistral

FAMILY = replace(
    mistral.FAMILY,
    model_class="Phi3ForCausalLM",
    defaults={**mistral.FAMILY.defaults, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
    if_absent={"bos_token_id": 1, "eos_token_id": 32000, "pad_token_id": 32000},
    qkv=("self_attn.qkv_proj",),
    qkv_packing="in turn",
    mlp_in=("mlp.gate_up_proj",),
    mlp_packed=True,
)
