"""What a config asks for beyond the plain form of its family.

Whatever runs a model lists the features that it honours. Any other is refused, so a field that is added here is
refused everywhere until someone shows that it works.
"""

import json
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from neuron_loader.families import FAMILIES
from neuron_loader.families.config import QUERY_GROWTH, Architecture, rope_kind

Honoured = Mapping[str, Container[object] | None]
"""For each field, the values that are computed rightly, or None for all of them."""

EXACT_UP_TO = "neuron_loader_exact_up_to"
"""In a folder's config: the fields that were left out, each with the longest sequence in which it changes nothing."""

# transformers reads these in code that all families share.
_EVERY_FAMILY = {"is_causal": (True,), "attention_chunk_size": (None,), "is_encoder_decoder": (False,)}


class Feature(NamedTuple):
    """A config field whose value departs from the family's plain form."""

    field: str
    value: object
    plain: tuple[object, ...]
    idle_up_to: int = 0
    """It changes nothing in a sequence of this many tokens."""

    def __str__(self) -> str:
        return f"{self.field} = {json.dumps(self.value)}, not {' or '.join(map(json.dumps, self.plain))}"


def unhonoured(config: Mapping[str, Any], honoured: Honoured) -> list[Feature]:
    """Return the features of a normalised config that are not among `honoured`."""

    def is_honoured(feature: Feature) -> bool:
        values = honoured.get(feature.field, ())
        return values is None or feature.value in values

    asked = (each for each in _candidates(config) if each.value is not None and each.value not in each.plain)
    return [feature for feature in asked if not is_honoured(feature)]


def config_warnings(config: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning for each field that both transformers and we ignore, perhaps against the author's wish."""
    name = config["model_type"]
    family = FAMILIES[name]
    has_windows = family.windowed or family.local_theta_field or "use_sliding_window" in family.switches
    if config.get("sliding_window") and not has_windows:
        yield f"config.json has a sliding_window, which a {name} model does not use. Every token sees all before it."
    own_code = config["auto_map"].get("AutoModelForCausalLM") if isinstance(config.get("auto_map"), dict) else None
    if own_code and not str(own_code).endswith(f".{family.model_class}"):
        yield (
            f"config.json's auto_map names code of the model's own, {own_code}, which is never run. "
            f"It is served as a plain {name} model, which is wrong if that code computes anything else."
        )


def _candidates(config: Mapping[str, Any]) -> Iterator[Feature]:
    model = Architecture.of(config)
    family = FAMILIES[model.family]
    config = {**family.defaults, **config}
    window = config.get("sliding_window") or 0
    for field, plain in {**_EVERY_FAMILY, **family.switches}.items():
        yield Feature(field, config.get(field), plain, window if field == "use_sliding_window" else 0)
    yield Feature(QUERY_GROWTH, config.get(QUERY_GROWTH), (None,))
    yield Feature("head_dim", config.get("head_dim"), (model.even_head_dim,))
    yield Feature("word_embed_proj_dim", config.get("word_embed_proj_dim"), (model.hidden,))
    if family.rotary:
        kind = rope_kind(config)
        yield Feature("rope_scaling", kind, ("default",), (model.max_positions or 0) if kind == "dynamic" else 0)
        yield from _rope_details(config, model)
    if family.windowed and window:
        yield Feature("sliding_window", window, (None,), window)
    if family.local_theta_field or family.shaped:  # its layer_types are in the layers' shapes
        return
    usual = "sliding_attention" if family.windowed and window else family.full_layer_type
    if others := [kind for kind in config.get("layer_types") or () if kind != usual]:
        by_window = set(others) <= {"sliding_attention", "full_attention"}
        yield Feature("layer_types", others[0], (usual,), window if by_window else 0)


def _rope_details(config: Mapping[str, Any], model: Architecture) -> Iterator[Feature]:
    """Yield what would make a rotary embedding other than the one that `Rope` describes."""
    kind, scaling = rope_kind(config), config.get("rope_scaling") or {}
    if config.get("partial_rotary_factor", 1) != 1 and model.rotary_width not in range(2, model.head_dim + 1, 2):
        yield Feature("a rotary width", model.rotary_width, (model.head_dim,))
    if kind == "yarn":
        yield Feature("rope_scaling.extrapolation_factor", scaling.get("extrapolation_factor"), (1,))
        yield Feature("rope_scaling.llama_4_scaling_beta", scaling.get("llama_4_scaling_beta"), (0,))
    if kind == "proportional":
        yield Feature("rope_scaling.factor", scaling.get("factor"), (1,))
    if kind == "longrope":
        count = len(factors) if isinstance(factors := scaling.get("short_factor"), list) else 0
        yield Feature("a count of short_factor", count, (model.rotary_width // 2,))
        for field in sorted(scaling.keys() - {"type", "short_factor", "long_factor"}):
            yield Feature(f"rope_scaling.{field}", scaling[field], (None,))
