"""SmolLM3: a Llama in which some layers, usually every fourth, have no rotary embedding."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from neuron_loader.families import llama
from neuron_loader.families.family import whole_number


def _unrotated_layers(config: Mapping[str, Any], layers: int) -> list[int]:
    rotates = config.get("no_rope_layers")
    if rotates is None:
        interval = whole_number(config, "no_rope_layer_interval", 4)
        return list(range(interval - 1, layers, interval))
    if not isinstance(rotates, list) or len(rotates) < layers or any(flag not in (0, 1) for flag in rotates):
        raise ValueError(f"no_rope_layers does not have a 0 or a 1 for each of the {layers} layers")
    return [index for index in range(layers) if not rotates[index]]  # despite the field's name, a 1 means rotary


FAMILY = replace(
    llama.FAMILY,
    model_class="SmolLM3ForCausalLM",
    defaults={
        **llama.FAMILY.defaults,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "max_position_embeddings": 32768,
    },
    if_absent={"bos_token_id": 128000, "eos_token_id": 128001, "pad_token_id": 128004, "num_key_value_heads": 4},
    switches={
        **llama.FAMILY.switches,
        "use_sliding_window": (False,),
        "no_rope_layers": (None,),
        "no_rope_layer_interval": (4,),
    },
    unrotated_layers=_unrotated_layers,
)
