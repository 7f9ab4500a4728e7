"""Which of NxD Inference's classes runs each model family, and where our own decoder does."""

from collections.abc import Mapping
from typing import Any

from neuron_loader.backends.backend import Support, best_match
from neuron_loader.families import granite
from neuron_loader.families.config import QUERY_GROWTH

_ANY_ACTIVATION = {"hidden_act": None}
_ANY_HEAD_SIZE = {**_ANY_ACTIVATION, "head_dim": None}
_BIASES = dict.fromkeys(("attention_bias", "mlp_bias"))
# For our own decoder.
_STRETCHED: dict[str, Any] = {"head_dim": None, "rope_scaling": ("linear", "llama3", "yarn")}
_WINDOWED = {**_STRETCHED, "sliding_window": None}
_GEMMA_4 = {**_STRETCHED, "rope_scaling": ("linear", "proportional")}

SUPPORTED = {
    "cohere2": Support(own_decoder={}),
    "gemma2": Support(own_decoder={"head_dim": None}),
    "gemma3_text": Support(own_decoder=_STRETCHED),
    "gemma4_text": Support(own_decoder=_GEMMA_4),
    "gemma4_unified_text": Support(own_decoder=_GEMMA_4),
    "glm4": Support(own_decoder={**_STRETCHED, "partial_rotary_factor": None, "attention_bias": None}),
    "granite": Support(own_decoder={**_STRETCHED, **_BIASES, **dict.fromkeys(granite.MULTIPLIERS)}),
    "granitemoehybrid": Support(runs_as=("granite",)),
    "llama": Support(
        "NeuronLlamaForCausalLM",
        {**_ANY_HEAD_SIZE, "rope_scaling": ("llama3",), **_BIASES},
        own_decoder={**_STRETCHED, **_BIASES},
    ),
    "ministral3": Support(runs_as=("mistral",)),
    "mistral": Support(
        "NeuronMistralForCausalLM",
        {**_ANY_ACTIVATION, "sliding_window": None},
        runs_as=("llama",),
        own_decoder={**_WINDOWED, QUERY_GROWTH: None},
    ),
    "mixtral": Support("NeuronMixtralForCausalLM", _ANY_ACTIVATION),
    "olmo2": Support(own_decoder=_STRETCHED),
    "olmo3": Support(own_decoder=_STRETCHED),
    "phi3": Support(
        runs_as=("llama", "mistral"),
        own_decoder={**_WINDOWED, "rope_scaling": ("longrope",), "partial_rotary_factor": None},
    ),
    "qwen2": Support("NeuronQwen2ForCausalLM", _ANY_ACTIVATION, own_decoder=_STRETCHED),
    "qwen3": Support("NeuronQwen3ForCausalLM", _ANY_HEAD_SIZE, own_decoder=_STRETCHED),
    "qwen3_5_text": Support(own_decoder={**_STRETCHED, "partial_rotary_factor": None}),
    "qwen3_moe": Support("NeuronQwen3MoeForCausalLM", _ANY_HEAD_SIZE),
    "smollm3": Support(
        own_decoder={**_STRETCHED, **_BIASES, **dict.fromkeys(("no_rope_layers", "no_rope_layer_interval"))}
    ),
    "starcoder2": Support(own_decoder=_WINDOWED),
}


def has_no_class(config: Mapping[str, Any]) -> bool:
    """Return whether our own decoder runs the model, and not a class of the library's."""
    return best_match(config, SUPPORTED).is_own_decoder
