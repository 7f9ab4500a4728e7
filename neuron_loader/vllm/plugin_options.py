"""Reads NEURON_LOADER_OPTIONS: our options that vLLM has no flag for, as JSON that all its processes inherit."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from neuron_loader.errors import InputError
from neuron_loader.host.instances import find_instance
from neuron_loader.host.vllm_eras import numbered
from neuron_loader.options.table import MODEL_OPTIONS, PLUGIN_OPTIONS, checked

VARIABLE = "NEURON_LOADER_OPTIONS"
CONFIG_OVERRIDES = ("hf_overrides", "rope_scaling", "rope_theta")
"""vLLM's arguments that change its copy of config.json. It does not pass them on to the Neuron libraries."""

_from_vllm: ContextVar[Mapping[str, Any] | None] = ContextVar("from_vllm", default=None)


def overrides_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return our option for those of `CONFIG_OVERRIDES` that vLLM was given, as values or as they were typed."""
    fields = checked({"hf_overrides": arguments.get("hf_overrides") or {}})["hf_overrides"]
    for name in CONFIG_OVERRIDES[1:]:
        try:
            value = json.loads(given) if isinstance(given := arguments.get(name), str) else given
        except ValueError as error:
            raise InputError(f"--{name.replace('_', '-')} is not JSON: {error}.", "Correct it.") from None
        if value:
            fields[name] = value
    return {"hf_overrides": fields} if fields else {}


@contextmanager
def adding(options: Mapping[str, Any]) -> Iterator[None]:
    """Have `read` add these options meanwhile, which vLLM knows and does not tell `load_weights`."""
    token = _from_vllm.set(options)
    try:
        yield
    finally:
        _from_vllm.reset(token)


def read(environ: Mapping[str, str], given: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the variable's options with `given` on top, checked and parsed."""
    example = """Write it as a JSON object, such as {"max_memory": "1GiB"}."""
    try:
        extras = json.loads(environ.get(VARIABLE) or "{}")
    except ValueError as error:
        raise InputError(f"{VARIABLE} is not JSON: {error}.", example) from None
    if not isinstance(extras, dict):
        raise InputError(f"{VARIABLE} is not an object.", example)
    if unknown := sorted(set(extras) - set(PLUGIN_OPTIONS)):
        raise InputError(f"{VARIABLE} has no option {', '.join(unknown)}.", f"It takes {', '.join(PLUGIN_OPTIONS)}.")
    extras = checked({**extras, **(_from_vllm.get() or {}), **(given or {})})
    if extras.get("for_vllm") == "none":
        raise InputError("--for-vllm none makes no sense when serving with vLLM.", "Leave it out.")
    # Looked up now, so that a mistake in one stops the start whoever loads the model.
    for name, look_up in (("for_vllm", numbered), ("instance", find_instance)):
        if name in extras:
            look_up(extras[name])
    return extras


def model_options(extras: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that change the model, as opposed to how the work is done."""
    return {name: value for name, value in extras.items() if name in MODEL_OPTIONS and name not in ("for_vllm", "sdk")}


def lost_on_stock(extras: Mapping[str, Any]) -> bool:
    """Return whether vLLM's own loader would do something other than what these ask for."""
    return any(model_options(extras).values()) or bool(extras.get("cached_only"))
