"""Shows a model as a Llama, to software that needs only its sizes and would refuse its own config.

That is vLLM under transformers 4, for a family that came later, and NxD Inference around our own decoder.
"""

from collections.abc import Mapping
from typing import Any

from neuron_loader.families import FAMILIES, llama
from neuron_loader.families.config import Architecture

OWN_CONFIG = "neuron_loader_model"
"""In a prepared folder's config.json that shows a Llama: the model's own config."""


def as_llama(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config of a Llama that has this model's sizes, length and special tokens."""
    model = Architecture.of(config)
    return {
        "model_type": "llama",
        "architectures": [llama.FAMILY.model_class],
        "hidden_size": model.hidden,
        "intermediate_size": model.mlp,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "num_hidden_layers": model.layers,
        "vocab_size": model.vocab,
        "max_position_embeddings": model.max_positions,
        **{name: config.get(name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")},
    }


def for_config_json(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return what a prepared folder's config.json holds, which transformers 4 must be able to read."""
    if FAMILIES[config["model_type"]].is_in_transformers_4:
        return config
    return as_llama(config) | {
        "torch_dtype": config.get("torch_dtype"),
        "tokenizer_class": "PreTrainedTokenizerFast",  # or a tokenizer that names no class would be taken for Llama's
        "transformers_version": "4.57.0",  # or transformers urges Mistral's regex on any large vocabulary
        OWN_CONFIG: config,
    }


def own_config(config_json: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model's own config, from what a prepared folder's config.json holds."""
    return dict(config_json.get(OWN_CONFIG, config_json))
