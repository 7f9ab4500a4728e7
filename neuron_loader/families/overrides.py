"""Applies vLLM's overrides of a model's RoPE, with which model cards lengthen its context."""

from collections.abc import Mapping
from typing import Any

from neuron_loader.errors import InputError, UnsupportedError
from neuron_loader.families import FAMILIES
from neuron_loader.families.config import QUERY_GROWTH, SHARED_WITH_ROPE, Architecture, normalise, rope_kind
from neuron_loader.families.family import ROPE_FIELDS, with_one_position

_FLAG = "--hf-overrides"
_FIELDS = (*ROPE_FIELDS, "rope_theta", "max_position_embeddings")


def rope_fields(overrides: Mapping[str, Any], flag: str) -> dict[str, Any]:
    """Return the text model's overridden fields, and refuse any that is not about RoPE."""
    nested = overrides.get("text_config")
    fields = {**overrides, **nested} if isinstance(nested, dict) else dict(overrides)
    if isinstance(nested, dict):
        del fields["text_config"]
    if other := next((name for name in fields if name not in _FIELDS), None):
        raise InputError(
            f"{flag} has {other}, and on Neuron only {', '.join(_FIELDS)} can be overridden.",
            "Give that value as --max-model-len."
            if other == "max_model_len"
            else "Put that value in the config.json of a copy of the checkpoint, and serve that copy.",
        )
    return fields


def overridden(config: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a normalised config with these fields in place of its own. As in vLLM, a new scaling replaces the old."""
    family = FAMILIES[Architecture.of(config).family]
    replaced: set[str | None] = set()
    for rope in (fields[name] for name in ROPE_FIELDS if name in fields):
        given = rope if isinstance(rope, dict) else {}
        if "factor" in given and not (given.get("rope_type") or given.get("type")):
            raise InputError(f"{_FLAG} has a factor but no rope_type.", 'Add one, such as "rope_type": "yarn".')
        replaced |= {"rope_scaling", QUERY_GROWTH, *given.keys() & SHARED_WITH_ROPE}
        if "full_attention" in given:  # by layer type
            replaced |= {"rope_theta", family.local_theta_field}
    kept = {name: value for name, value in config.items() if name not in replaced}
    try:
        result = normalise(kept | with_one_position(fields), _FLAG)
        Architecture.of(result, _FLAG)
    except UnsupportedError:
        raise
    except InputError as error:  # whose remedy is for a file
        raise InputError(error.message, f"Correct {_FLAG}.") from error
    if rope_kind(config) == "proportional" and rope_kind(result) != "proportional":
        raise InputError(
            f"{_FLAG} would replace this model's proportional RoPE, and rotate what it was trained to leave still.",
            "Leave out rope_scaling and rope_parameters.",
        )
    return result
