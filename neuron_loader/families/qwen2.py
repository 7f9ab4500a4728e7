"""Qwen2 and Qwen2.5: a Llama with biases on Q, K and V."""

from dataclasses import replace

from neuron_loader.families import llama

FAMILY = replace(
    llama.FAMILY,
    model_class="Qwen2ForCausalLM",
    defaults={**llama.FAMILY.defaults, "max_position_embeddings": 32768},
    if_absent={},
    switches={**llama.GATED, "use_sliding_window": (False,)},
    biases="qkv",
)
