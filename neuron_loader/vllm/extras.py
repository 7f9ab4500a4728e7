"""`NEURON_LOADER_OPTIONS`: our options that vLLM has no flag for, as JSON that every one of its processes inherits."""

import json
from collections.abc import Mapping
from typing import Any

from neuron_loader.errors import InputError
from neuron_loader.request.resolve import checked
from neuron_loader.settings import Options

VARIABLE = "NEURON_LOADER_OPTIONS"
NAMES = (
    "cached_only",
    "compile_memory",
    "compiler_flags",
    "for_vllm",
    "ignore_tensors",
    "instance",
    "max_memory",
    "neuron_config",
    "prompt_buckets",
    "quantize",
    "ranks",
    "target",
    "token_buckets",
)


def read_extras(environ: Mapping[str, str], given: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The variable's options with `given` on top, checked and parsed."""
    example = """Write it as a JSON object, such as {"max_memory": "1GiB"}."""
    try:
        extras = json.loads(environ.get(VARIABLE) or "{}")
    except ValueError as error:
        raise InputError(f"{VARIABLE} is not JSON: {error}.", example) from None
    if not isinstance(extras, dict):
        raise InputError(f"{VARIABLE} is not an object.", example)
    if unknown := sorted(set(extras) - set(NAMES)):
        raise InputError(f"{VARIABLE} has no option {', '.join(unknown)}.", f"It takes {', '.join(NAMES)}.")
    extras |= given or {}
    options = model_options(extras)
    return {name: value for name, value in extras.items() if name not in options} | checked(options)


def model_options(extras: Mapping[str, Any]) -> dict[str, Any]:
    """Those that change the model, as opposed to the terms on which it is prepared."""
    return {name: value for name, value in extras.items() if name in Options.__annotations__}
