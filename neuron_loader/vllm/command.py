"""The command that serves a prepared folder with exactly the settings that it was prepared for."""

import json
import os

from neuron_loader.request.vllm_presets import buckets_for, neuron_config_for
from neuron_loader.settings import Settings


def serve_command(path: str | os.PathLike[str], settings: Settings) -> list[str]:
    """Spells out whatever vLLM would not ask for by itself, so that it needs nothing from the environment."""
    preset = neuron_config_for(settings.vllm, settings, {}) if settings.vllm else {}
    usual_buckets = buckets_for(settings.vllm, settings, {}) if settings.vllm else (None, None)
    changes = {key: value for key, value in settings.neuron_config.items() if preset.get(key, ...) != value}
    flags = {
        "--tp": settings.tp,
        "--max-model-len": settings.max_model_len,
        "--max-num-seqs": settings.max_num_seqs,
        "--quantize": settings.quantize,
        "--neuron-config": changes and json.dumps(changes),
        "--prompt-buckets": _unless_usual(settings.prompt_buckets, usual_buckets[0]),
        "--token-buckets": _unless_usual(settings.token_buckets, usual_buckets[1]),
        "--target": settings.target,
        "--compiler-flags": settings.compiler_flags,
    }
    words = [str(word) for flag, value in flags.items() if value for word in (flag, value)]
    return ["neuron-prep", "serve", os.fspath(path), *words]


def _unless_usual(buckets: tuple[int, ...] | None, usual: tuple[int, ...] | None) -> str | None:
    return ",".join(map(str, buckets)) if buckets and buckets != usual else None
