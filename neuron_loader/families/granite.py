"""Granite: a Llama that scales its embedding, attention scores, residual branches and logits by constants."""

from dataclasses import replace

from neuron_loader.families import llama
from neuron_loader.families.family import Multipliers

MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
"""In the order of `Multipliers`."""

FAMILY = replace(
    llama.FAMILY,
    model_class="GraniteForCausalLM",
    defaults={**llama.FAMILY.defaults, **dict.fromkeys(MULTIPLIERS, 1.0)},
    switches={**llama.FAMILY.switches, **dict.fromkeys(MULTIPLIERS, (1.0,))},
    scales=lambda config: Multipliers(*(config[field] for field in MULTIPLIERS)),
)
