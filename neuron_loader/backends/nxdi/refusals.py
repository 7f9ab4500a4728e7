"""Requests on which NxD Inference fails, or silently builds a wrong model."""

from neuron_loader.backends.refusals import Case, Refusal
from neuron_loader.settings import TORCH_DTYPES


def _undivided_size(case: Case) -> str | None:
    sizes = {"vocabulary": case.model.vocab, "hidden size": case.model.hidden, "expert width": case.model.mlp}
    return next((f"{name}, {size}" for name, size in sizes.items() if size % case.tp), None)


def _disagreeing(case: Case, keyword: str, value: object) -> str | None:
    return None if case.on(keyword) in (None, value) else f"{keyword} = {case.on(keyword)}"


REFUSALS = (
    Refusal(
        lambda c: _disagreeing(c, "tp_degree", c.tp) or _disagreeing(c, "world_size", c.tp),
        "--neuron-config has {found}, but --tp makes it {tp}",
        "Leave it out",
    ),
    Refusal(
        lambda c: _disagreeing(c, "torch_dtype", TORCH_DTYPES[c.settings.dtype]),
        "--neuron-config has {found}, but --dtype makes it {settings.dtype}",
        "Leave it out",
    ),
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
        lambda c: c.config.get("mlp_bias") and c.model.mlp % c.tp,
        "NxD Inference cannot pad the biases of an MLP of {model.mlp} for --tp {tp}",
        "Choose a --tp that divides it",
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
    Refusal(
        lambda c: c.model.experts and _undivided_size(c),
        "NxD Inference needs --tp to divide a {family} model's {found}",
        "Change --tp",
    ),
)
