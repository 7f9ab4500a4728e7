"""Applies vLLM's overrides of a model's RoPE, with which model cards lengthen its context."""

from collections.abc import Mapping
from typing import Any

from neuron_loader.errors import InputError
from neuron_loader.families import FAMILIES
from neuron_loader.families.config import QUERY_GROWTH, normalise

_ROPES = ("rope_scaling", "rope_parameters")
_FIELDS = (*_ROPES, "rope_theta", "max_position_embeddings")


def rope_fields(overrides: Mapping[str, Any], flag: str) -> dict[str, Any]:
    """Return the text model's overridden fields, and refuse any that is not about RoPE."""
    nested = overrides.get("text_config")
    fields = {**overrides, **nested} if isinstance(nested, dict) else dict(overrides)
    if isinstance(nested, dict):
        del fields["text_config"]
    if other := next((name for name in fields if name not in _FIELDS), None):
        raise InputError(
            f"{flag} has {other}, and on Neuron only {', '.join(_FIELDS)} can be overridden.",
            "Put that value in the config.json of a copy of the checkpoint, and serve that copy.",
        )
    return fields


def overridden(config: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a normalised config with these fields in place of its own. As in vLLM, a new scaling replaces the old."""
    replaced: set[str | None] = set()
    for rope in (fields[name] for name in _ROPES if name in fields):
        given = rope if isinstance(rope, dict) else {}
        replaced |= {"rope_scaling", QUERY_GROWTH, *given}
        if "full_attention" in given and (family := FAMILIES.get(str(config.get("model_type")))):  # by layer type
            replaced |= {"rope_theta", family.local_theta_field}
    return normalise({name: it for name, it in config.items() if name not in replaced} | dict(fields), "--hf-overrides")
