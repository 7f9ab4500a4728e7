"""The families that NxD Inference runs, and how far."""

from neuron_loader.backends.support import Support

_ANY_ACTIVATION = {"hidden_act": None}
_ANY_HEAD_SIZE = {**_ANY_ACTIVATION, "head_dim": None}

SUPPORTED = {
    "gemma3_text": Support("NeuronGemma3ForCausalLM", {"head_dim": None, "rope_scaling": ("linear",)}),
    "llama": Support(
        "NeuronLlamaForCausalLM",
        {**_ANY_HEAD_SIZE, "rope_scaling": ("llama3",), "attention_bias": None, "mlp_bias": None},
    ),
    "mistral": Support("NeuronMistralForCausalLM", {**_ANY_ACTIVATION, "sliding_window": None}, runs_as=("llama",)),
    "mixtral": Support("NeuronMixtralForCausalLM", _ANY_ACTIVATION),
    "phi3": Support(runs_as=("llama", "mistral")),
    "qwen2": Support("NeuronQwen2ForCausalLM", _ANY_ACTIVATION),
    "qwen3": Support("NeuronQwen3ForCausalLM", _ANY_HEAD_SIZE),
    "qwen3_moe": Support("NeuronQwen3MoeForCausalLM", _ANY_HEAD_SIZE),
}
