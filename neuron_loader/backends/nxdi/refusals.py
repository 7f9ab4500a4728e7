"""Requests on which NxD Inference fails, or silently builds a wrong model."""

from neuron_loader.backends.nxd.refusals import common_refusals
from neuron_loader.backends.refusals import Refusal

REFUSALS = (
    Refusal(
        lambda c: not all(isinstance(name, str) for name in c.on("modules_to_not_convert") or ()),
        "--neuron-config: modules_to_not_convert holds something other than names",
        'Write it like ["lm_head"]',
    ),
    Refusal(
        lambda c: c.on("fused_qkv") and c.family in ("mistral", "mixtral"),
        "NxD Inference has no fused_qkv for {family}",
        "Leave it out",
    ),
    Refusal(
        lambda c: c.settings.quantize and (c.model.experts or c.family == "qwen2" or c.config.get("attention_bias")),
        "--quantize: NxD Inference cannot quantise a model with experts or attention biases",
        "Leave it out",
    ),
    Refusal(
        lambda c: c.settings.quantize not in (None, "s8"),
        "--quantize {settings.quantize} is not supported for NxD Inference",
        "Use --quantize s8",
    ),
    Refusal(
        lambda c: c.model.experts and c.model.tied,
        "NxD Inference cannot run a {family} model with tie_word_embeddings",
        "Use an untied model",
    ),
    *common_refusals("NxD Inference"),
)
