"""Qwen3: a Llama that normalises each query and key head."""

from dataclasses import replace

from neuron_loader.families import qwen2

FAMILY = replace(
    qwen2.FAMILY,
    model_class="Qwen3ForCausalLM",
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
    switches={**qwen2.FAMILY.switches, "attention_bias": (False,)},
    head_norms=("self_attn.q_norm", "self_attn.k_norm"),
    biases="none",
)
