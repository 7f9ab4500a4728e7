"""Speculative decoding: the kinds of draft, the keywords that go with each, and the draft's own settings.

A fused draft shares its target's graphs and rank files. An EAGLE draft is a fused one that also reads the target's
hidden states. A plain draft is a second model, which the caller drives beside the first.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from neuron_loader.backends.refusals import Case, Refusal, first_on
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.errors import UnsupportedError
from neuron_loader.families.config import Architecture
from neuron_loader.options.settings import Settings

FUSED, EAGLE, INPUT_NORM = "enable_fused_speculation", "enable_eagle_speculation", "enable_eagle_draft_input_norm"
LENGTH = "speculation_length"
TARGET_PREFIX, DRAFT_PREFIX = "target_model.", "draft_model."

_IS_EAGLE = "neuron_loader_eagle"
_DEFAULT_LENGTH = 5
_OF_THE_TARGET_ALONE = (
    *(FUSED, EAGLE, INPUT_NORM, LENGTH, "spec_batch_size", "trace_tokengen_model"),
    *("quantized", "quantization_type", "quantization_dtype", "quantized_checkpoints_path", "modules_to_not_convert"),
    *("draft_model_modules_to_not_convert", "quantized_mlp_kernel_enabled", "rmsnorm_quantize_kernel_enabled"),
)


def traits_of(draft: Checkpoint) -> dict[str, bool]:
    """Return the fields to add to a draft's config. Only its tensors tell an EAGLE draft from a Llama."""
    names = {name.removeprefix("model.") for name in draft.tensors}
    if "d2t" in names or any("hidden_norm." in name for name in names):
        raise UnsupportedError(f"--draft: {draft.name} is an EAGLE-3 draft, which is not supported.", "Use EAGLE 1.")
    if "fc.weight" not in names:
        return {}
    return {_IS_EAGLE: True, "fc_bias": "fc.bias" in names, INPUT_NORM: "layers.0.input_layernorm.weight" in names}


def is_eagle(settings: Settings) -> bool:
    """Return whether the draft also reads the target's hidden states."""
    return bool(settings.draft_config and settings.draft_config.get(_IS_EAGLE))


def is_fused(settings: Settings) -> bool:
    """Return whether there is a draft that shares the target's graphs and rank files."""
    return bool(settings.draft_config and settings.neuron_config.get(FUSED))


def is_plain(settings: Settings) -> bool:
    """Return whether there is a draft that is a second model."""
    return bool(settings.draft_config) and not is_fused(settings)


def completed(settings: Settings) -> Settings:
    """Return the settings with the keywords that their draft needs.

    A draft is fused, unless the keywords ask for the library's plain kind: a length, and no word of fusing.
    """
    if not settings.draft_config:
        return settings
    given = settings.neuron_config
    added: dict[str, Any] = {LENGTH: _DEFAULT_LENGTH, FUSED: bool(settings.vllm) or LENGTH not in given}
    if is_eagle(settings):
        added |= {FUSED: True, EAGLE: True} | ({INPUT_NORM: True} if settings.draft_config[INPUT_NORM] else {})
        if given.get("sequence_parallel_enabled"):  # with any other, the library gathers the draft's input twice
            added["cc_pipeline_tiling_factor"] = 1
    return settings.with_default_keywords(added)


def of_the_draft(settings: Settings) -> Settings:
    """Return the draft's own settings. It has the target's shapes and kernels, and is never quantised."""
    keywords = {name: value for name, value in settings.neuron_config.items() if name not in _OF_THE_TARGET_ALONE}
    return replace(settings.with_only_keywords(keywords), quantize=None, draft_config=None)


def _unlike(case: Case, field: str) -> str | None:
    draft = getattr(Architecture.of(case.settings.draft_config or case.config), field)
    return None if draft == getattr(case.model, field) else f"{draft}, and the model's is {getattr(case.model, field)}"


def _window(case: Case) -> int | None:
    configs: list[Mapping[str, Any]] = [case.config, case.settings.draft_config] if case.settings.draft_config else []
    windows = (Architecture.of(config).sliding_window for config in configs)
    return min((each for each in windows if each and each < case.settings.max_model_len), default=None)


REFUSALS = (
    Refusal(
        lambda c: not c.settings.draft_config and first_on(c, (EAGLE, FUSED)),
        "--neuron-config: {found} needs a draft model",
        "Name one with --draft",
    ),
    Refusal(
        lambda c: c.settings.draft_config and (type(c.on(LENGTH)) is not int or c.on(LENGTH) < 2),
        f"--draft needs a {LENGTH} of 2 or more",
        "Leave it out of --neuron-config for the default",
    ),
    Refusal(lambda c: _unlike(c, "vocab"), "--draft: its vocab_size is {found}", "Use a draft with the same tokenizer"),
    Refusal(
        lambda c: c.on(EAGLE) and not is_eagle(c.settings),
        f"--neuron-config has {EAGLE}, but the --draft has no fc.weight, so it is no EAGLE draft",
        "Leave that keyword out",
    ),
    Refusal(
        lambda c: is_eagle(c.settings) and not (c.on(EAGLE) and c.on(FUSED)),
        f"--draft is an EAGLE draft, which needs {FUSED} and {EAGLE}",
        "Leave them out of --neuron-config",
    ),
    Refusal(
        lambda c: is_eagle(c.settings) and (c.settings.draft_config or {})["model_type"] != "llama",
        "--draft: NxD Inference takes an EAGLE draft only if its model_type is llama",
        "Use another draft",
    ),
    Refusal(
        lambda c: is_eagle(c.settings) and _unlike(c, "hidden"),
        "--draft: its hidden_size is {found}",
        "Use an EAGLE draft that was trained for this model",
    ),
    Refusal(
        lambda c: is_eagle(c.settings) and c.model.hidden % c.tp,
        "NxD Inference needs --tp to divide an EAGLE draft's hidden size, {model.hidden}",
        "Change --tp",
    ),
    Refusal(
        lambda c: c.settings.draft_config and c.settings.vllm and not c.on(FUSED),
        f"vLLM takes a draft only with {FUSED}",
        "Leave it out of --neuron-config, or give --for-vllm none",
    ),
    Refusal(
        lambda c: c.on(FUSED) and c.settings.neuron_config.get("on_device_sampling_config", {}) is None,
        f"{FUSED} samples on the device, and on_device_sampling_config is null",
        "Leave that out",
    ),
    Refusal(
        _window,
        "--draft is not supported with a sliding_window ({found}) that is shorter than --max-model-len",
        "Give --max-model-len {found}",
        UnsupportedError,
    ),
)
