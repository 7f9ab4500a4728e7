"""The families that transformers-neuronx runs, and how far."""

from neuron_loader.backends.support import Support

_PARTLY_ROTARY = {"rotary_percentage": (1,)}

SUPPORTED = {
    "llama": Support(
        "LlamaForSampling", {"rope_scaling": ("llama3", "linear")}, {**_PARTLY_ROTARY, "is_eagle": (False,)}
    ),
    "mistral": Support(
        "MistralForSampling", {"rope_scaling": ("linear",), "sliding_window": None}, _PARTLY_ROTARY, runs_as=("llama",)
    ),
    "mixtral": Support("MixtralForSampling", misreads=_PARTLY_ROTARY),
    "phi3": Support(runs_as=("llama", "mistral")),
    "gpt2": Support("GPT2ForSamplingWithContextBroadcasting"),
    "opt": Support("OPTForSampling", {"activation_function": ("gelu_new", "silu")}),
    "bloom": Support("BloomForSampling"),
}
