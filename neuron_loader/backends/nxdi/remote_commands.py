"""The way out for a host that is too small to compile: the commands that do it on another machine."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path

from neuron_loader.compiling.sets import Request

_STORE = "s3://BUCKET/PREFIX"


def compile_elsewhere(request: Request) -> str:
    """A remedy that spells out every setting, so that both machines arrive at the same key."""
    settings, source = request.settings, request.folder.manifest.source
    weights = {
        "--revision": source.get("commit"),
        "--layout": settings.layout,
        "--tp": settings.tp,
        "--dtype": settings.dtype,
        "--quantize": settings.quantize,
        "--ranks": settings.ranks and f"{min(settings.ranks)}-{max(settings.ranks)}",
    }
    shapes = {
        "--for-vllm": settings.vllm or "none",
        "--max-model-len": settings.max_model_len,
        "--max-num-seqs": settings.max_num_seqs,
        "--prompt-buckets": ",".join(map(str, settings.prompt_buckets or ())),
        "--token-buckets": ",".join(map(str, settings.token_buckets or ())),
        "--target": settings.target,
        "--compiler-flags": settings.compiler_flags,
        "--neuron-config": settings.neuron_config and json.dumps(settings.neuron_config),
    }
    ignored = [f"--ignore-tensor={pattern}" for pattern in settings.ignore_tensors]
    versions = ", ".join(f"{name} {version}" for name, version in request.toolchain.versions.items())
    return "\n".join(
        [
            "Raise --compile-memory if this host has more to give. Otherwise compile on a larger machine, which needs "
            f"no Neuron device but the same versions ({versions}). Run there:",
            _command(source["model"], *_flags(weights), *ignored, *_flags(shapes), "--compile=require"),
            _command("cache", "push", _STORE, "--only=graphs"),
            f"Then here, with a folder in place of {_STORE} if you prefer:",
            _command("cache", "pull", _STORE, "--only=graphs"),
            _command("compile", request.folder.path, *_flags(shapes), "--cached-only"),
        ]
    )


def _flags(values: Mapping[str, object]) -> list[str]:
    return [f"{flag}={value}" for flag, value in values.items() if value]


def _command(*words: str | Path) -> str:
    return "  " + shlex.join(["neuron-prep", *map(str, words)])
