"""Mistral: a Llama with a sliding window and no biases."""

from dataclasses import replace

from neuron_loader.families import llama

FAMILY = replace(
    llama.FAMILY,
    model_class="MistralForCausalLM",
    defaults={**llama.FAMILY.defaults, "max_position_embeddings": 131072},
    if_absent={**llama.FAMILY.if_absent, "num_key_value_heads": 8, "sliding_window": 4096},
    switches=llama.GATED,
    biases="none",
    windowed=True,
)
