"""The text model of Gemma 4 12B: a Gemma 4 that never has per-layer embeddings."""

from dataclasses import replace

from neuron_loader.families import gemma4_text

FAMILY = replace(
    gemma4_text.FAMILY,
    model_class="Gemma4UnifiedForCausalLM",
    defaults={
        **{field: value for field, value in gemma4_text.FAMILY.defaults.items() if "per_layer" not in field},
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
    },
    per_layer_inputs=None,
)
