"""config.json in one spelling, and the few numbers in it that decide every tensor's shape."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from typing import Any

from neuron_loader.errors import InputError, UnsupportedError
from neuron_loader.families import FAMILIES
from neuron_loader.families.family import ROPE_FIELDS, Family
from neuron_loader.families.layers import LayerShape

QUERY_GROWTH = "neuron_loader_query_growth"
"""In a normalised config: the rate at which queries grow, and the length of each step.

It is a field of its own so that it outlasts a change of model_type, which transformers 4 needs for such a family.
"""

SHARED_WITH_ROPE = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
"""The fields that a config may have both at its top and among its RoPE's parameters."""

_MEANINGFUL_NULLS = ("sliding_window", "bos_token_id", "eos_token_id", "pad_token_id")

_SPELLINGS = {
    "hidden": ("hidden_size", "n_embd", "n_embed"),
    "heads": ("num_attention_heads", "n_head"),
    "layers": ("num_hidden_layers", "n_layer"),
}
_COUNTS = ("_size", "_embeddings", "_heads", "_layers", "_experts", "_dim", "_window", "n_positions")
"""The endings of fields that count something."""
_LIMITS = {"hidden": 1 << 17, "heads": 1 << 11, "layers": 1 << 10}
_MOST_EXPERTS = 1 << 11
_ROPE_NUMBERS = {
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "linear": ("factor",),
    "yarn": ("factor",),
    "proportional": ("proportion",),
}
_OPTIONAL_YARN_NUMBERS = (
    *("original_max_position_embeddings", "beta_fast", "beta_slow"),
    *("attention_factor", "attn_factor", "mscale", "mscale_all_dim"),
)
_PHIS_ORIGINAL_LENGTH = 4096
_KINDS = {float: "a positive number", int: "a whole number", bool: "true or false", str: "text", list: "a list"}
_MEND = "Mend the file, or download it again."


def normalise(raw: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Respell transformers 5's fields as 4's, which both read: 4 would silently ignore them and use other values."""
    config = dict(raw)
    if dtype := config.pop("dtype", None):
        config["torch_dtype"] = dtype
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        return config
    family = FAMILIES[kind]
    config = family.respelled(config)
    if family.local_theta_field:
        _respell_local_rope(config, family.local_theta_field, name)
    if family.query_growth_field and QUERY_GROWTH not in config:
        _respell_query_growth(config, family.query_growth_field, name)
    _respell_rope(config, name)
    for synonym in family.synonyms.keys() & config.keys():
        config.setdefault(family.synonyms[synonym], config.pop(synonym))
    given = {
        field: int(value) if type(value) is float and value.is_integer() and field.endswith(_COUNTS) else value
        for field, value in {**family.if_absent, **config}.items()
        if value is not None or field in (*_MEANINGFUL_NULLS, *family.soft_caps)
    }
    if family.rotary and "num_attention_heads" in given:
        given.setdefault("num_key_value_heads", given["num_attention_heads"])
    return {**family.defaults, **given}


def rope_kind(config: Mapping[str, Any]) -> str | None:
    """Return the kind of a normalised config's rope_scaling, if it has one."""
    scaling = config.get("rope_scaling") or {}
    kind: str | None = scaling.get("rope_type") or scaling.get("type")
    return kind


def _respell_local_rope(config: dict[str, Any], theta_field: str, name: str) -> None:
    """transformers 5 gives rope_parameters by layer type. Only the global layers' stay there."""
    match config.get("rope_parameters"):
        case {"sliding_attention": dict(local), "full_attention": dict(rest)}:
            if local.get("rope_type", "default") != "default":
                raise UnsupportedError(f"{name}: the local layers' RoPE is scaled.", "Use a model where it is not.")
            config |= {"rope_parameters": rest} | ({theta_field: local["rope_theta"]} if "rope_theta" in local else {})


def _respell_query_growth(config: dict[str, Any], rate_field: str, name: str) -> None:
    field = "rope_parameters" if config.get("rope_parameters") else "rope_scaling"
    config[field] = rope = _pop_rope(config, field, name)
    rate, step = rope.pop(rate_field, None), rope.get("original_max_position_embeddings")
    if type(rate) not in (int, float) or not 0 <= rate < math.inf or type(step) is not int or step < 1:
        raise InputError(f"{name}: {field} needs numbers for {rate_field} and original_max_position_embeddings.", _MEND)
    config[QUERY_GROWTH] = [rate, step]


def _respell_rope(config: dict[str, Any], name: str) -> None:
    """Join rope_scaling and rope_parameters. Guides have people add the first to a config that has the second."""
    scaling, parameters = (_pop_rope(config, field, name) for field in ROPE_FIELDS)
    if parameters.get("rope_type") == "default":
        del parameters["rope_type"]
    rope = {**scaling, **parameters}
    for field, value in rope.items():
        for other in (scaling.get(field), config.get(field) if field in SHARED_WITH_ROPE else None):
            if value is not None and other not in (None, value):
                raise InputError(
                    f"{name} gives {field} as both {other!r} and, under "
                    f"{'rope_parameters' if field in parameters else 'rope_scaling'}, {value!r}.",
                    "Remove the wrong one.",
                )
    config |= {field: value for field in SHARED_WITH_ROPE[:2] if (value := rope.pop(field, None)) is not None}
    if rope.get("rope_type") == "longrope":  # transformers 4 takes only `type` beside its two lists
        config |= {field: value for field in SHARED_WITH_ROPE[2:] if (value := rope.pop(field, None)) is not None}
        rope["type"] = rope.pop("rope_type")
        config["rope_scaling"] = rope
    elif rope.get("rope_type", "default") != "default":
        config["rope_scaling"] = rope


def _pop_rope(config: dict[str, Any], field: str, name: str) -> dict[str, Any]:
    rope = config.pop(field, None)
    if not isinstance(rope, dict | None):
        raise InputError(f"{name}: {field} is {rope!r}, not an object.", _MEND)
    rope = dict(rope or {})
    if nested := next((key for key, value in rope.items() if isinstance(value, dict)), None):
        raise UnsupportedError(
            f"{name}: {field} is given by layer type ({nested}), which a {config['model_type']} model cannot take.",
            f"If all layers use the same, move those values up into {field} itself.",
        )
    if kind := rope.pop("rope_type", None) or rope.get("type"):
        rope["rope_type"] = kind
    return rope


@dataclass(frozen=True)
class Architecture:
    """The sizes and kinds of a model's layers."""

    family: str
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: int
    mlp: int
    """The width of the MLP, or of one expert."""
    vocab: int
    experts: int
    """0 for a dense model."""
    max_positions: int | None
    """None where the model has no limit, as with ALiBi."""
    tied: bool
    shapes: tuple[LayerShape, ...]
    """Each layer's own sizes. In most families they are those above."""
    config: Mapping[str, Any] = dataclass_field(compare=False, repr=False)
    per_layer_width: int = 0
    """Of the embedding that each layer has of its own, if it has one."""
    sliding_window: int | None = None
    """Where it applies to every layer."""
    local_layers: tuple[int, ...] = ()
    """Those that see `local_window` tokens, although the others see all."""
    local_window: int = 0
    unrotated_layers: tuple[int, ...] = ()
    dense_layers: tuple[int, ...] = ()
    """Those that have one MLP, `dense_mlp` wide, although the others have experts."""
    dense_mlp: int = 0
    rotary_width: int = 0
    """How many of a head's dimensions RoPE turns."""
    rope_changes_at: int | None = None
    """The length past which LongRoPE takes other frequencies, for the whole sequence."""

    @property
    def even_head_dim(self) -> float:
        """What `head_dim` would be if the heads shared the hidden size."""
        return self.hidden / self.heads if self.hidden % self.heads else self.hidden // self.heads

    @property
    def lending_layers(self) -> set[int]:
        """Those whose keys and values later layers attend to as well."""
        return {shape.keys_from for shape in self.shapes if shape.keys_from is not None}

    def query_key_value_widths(self, layer: int) -> list[int]:
        """Return the outputs of those among Q, K and V that a layer has. Q's include any gates."""
        shape, times = self.shapes[layer], 2 if FAMILIES[self.family].gates_attention else 1
        return [shape.head_dim * (times * shape.heads if it == "q" else shape.kv_heads) for it in shape.projections]

    def head_norm_sizes(self, layer: int) -> list[int]:
        """Return the sizes of a layer's norms of queries and of keys, as far as it has them."""
        shape, family = self.shapes[layer], FAMILIES[self.family]
        counts = (shape.heads, shape.kv_heads) if family.norms_span_heads else (1, 1)
        return [
            count * shape.head_dim for count, _, _ in zip(counts, family.head_norms, shape.projections, strict=False)
        ]

    @classmethod
    def of(cls, config: Mapping[str, Any], name: str = "config.json") -> "Architecture":
        """Validate a normalised config, such as a prepared folder's, and take the sizes from it."""
        kind = _supported_family(config, name)
        family = FAMILIES[kind]
        _require_types(config, family.defaults, name)

        def count(*spellings: str, default: int | None = None, most: int = (1 << 31) - 1) -> int:
            field = next((field for field in spellings if config.get(field) is not None), spellings[0])
            value = default if config.get(field) is None else config[field]
            if type(value) is not int or value < 1:
                found = "missing" if value is None else f"{value!r}, not a positive whole number"
                raise InputError(f"{name}: {field} is {found}.", _MEND)
            if value > most:
                raise InputError(f"{name}: {field} is {value}, and no model has more than {most}.", _MEND)
            return value

        hidden, heads, layers = (count(*spellings, most=_LIMITS[what]) for what, spellings in _SPELLINGS.items())
        kv_heads = count("num_key_value_heads", default=heads)
        if heads % kv_heads:
            raise InputError(f"{name}: num_key_value_heads ({kv_heads}) does not divide the {heads} heads.", _MEND)
        if hidden % heads and config.get("head_dim") is None:
            raise InputError(f"{name}: the {heads} attention heads do not divide hidden_size ({hidden}).", _MEND)
        head_dim, scaling = count("head_dim", default=hidden // heads), config.get("rope_scaling") or {}
        mlp = count(family.mlp_field, default=4 * hidden if family.mlp_field == "n_inner" else None)
        vocab = count("vocab_size", most=1 << 24)
        sliding_window = (config.get("sliding_window") or None) if family.windowed else None
        local_window = count("sliding_window") if family.local_theta_field else 0
        plain = LayerShape(heads, kv_heads, head_dim, mlp, sliding_window)
        try:
            unrotated, dense = family.unrotated_layers(config, layers), family.dense_layers(config, layers)
            local = family.local_layers(config, layers)
            shapes = [plain._replace(window=local_window) if index in local else plain for index in range(layers)]
            shapes = _own_shapes(family, config, shapes)
            per_layer_width = _per_layer_width(family, config, vocab)
        except ValueError as error:
            raise InputError(f"{name}: {error}.", _MEND) from error
        rotary_width = int(head_dim * config.get("partial_rotary_factor", 1))
        max_positions = None if family.alibi else count("max_position_embeddings", "n_positions")
        rope_changes_at = None
        if family.rotary and rope_kind(config) == "yarn" and max_positions:  # vLLM works this length out too
            original = scaling.get("original_max_position_embeddings") or max_positions
            max_positions = max(max_positions, int(min(original * scaling["factor"], 1 << 30)))
        if family.rotary and rope_kind(config) == "longrope":
            rope_changes_at = count("original_max_position_embeddings", default=_PHIS_ORIGINAL_LENGTH)
        return cls(
            family=kind,
            hidden=hidden,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            layers=layers,
            mlp=mlp,
            vocab=vocab,
            experts=count(family.experts_field, most=_MOST_EXPERTS) if family.experts_field else 0,
            max_positions=max_positions,
            tied=config.get("tie_word_embeddings", family.defaults["tie_word_embeddings"]),
            shapes=tuple(shapes),
            config=config,
            per_layer_width=per_layer_width,
            sliding_window=sliding_window,
            local_layers=tuple(local),
            local_window=local_window,
            unrotated_layers=tuple(unrotated),
            dense_layers=tuple(dense),
            dense_mlp=count("intermediate_size") if dense else 0,
            rotary_width=rotary_width,
            rope_changes_at=rope_changes_at,
        )


def _own_shapes(family: Family, config: Mapping[str, Any], plain: list[LayerShape]) -> list[LayerShape]:
    if not family.shaped:
        return plain
    shapes = list(family.shaped({**family.defaults, **config}, plain))
    if uneven := next((shape for shape in shapes if shape.heads % shape.kv_heads), None):
        raise ValueError(f"a layer's {uneven.kv_heads} KV heads do not divide the {uneven.heads} heads")
    return shapes


def _per_layer_width(family: Family, config: Mapping[str, Any], vocab: int) -> int:
    if not (names := family.per_layer_inputs):
        return 0
    width, rows = (config.get(field, family.defaults[field]) for field in (names.width_field, names.rows_field))
    if width < 0:
        raise ValueError(f"{names.width_field} is negative")
    if width and rows < vocab:
        raise ValueError(f"{names.rows_field} is {rows}, which leaves some of the {vocab} tokens without a row")
    return int(width)


def _supported_family(config: Mapping[str, Any], name: str) -> str:
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "bitsandbytes") if isinstance(quantization, dict) else quantization
        raise UnsupportedError(
            f"{name}: the weights are already quantised, with {method} (quantization_config).",
            "Use the original bf16, f16 or f32 model; --quantize then makes the 8-bit form that Neuron runs.",
        )
    family = config.get("model_type")
    supported = f"The supported ones are {', '.join(FAMILIES)}."
    if family in ("gptj", "gpt_neox"):
        raise UnsupportedError(
            f"{name}: {family} models have no presharded form in transformers-neuronx.",
            f"Load it with the library's own from_pretrained, or choose another architecture. {supported}",
        )
    if not isinstance(family, str) or family not in FAMILIES:
        if family is None:
            raise UnsupportedError(f"{name}: model_type is missing.", f"Add the model's own. {supported}")
        raise UnsupportedError(f"{name}: the architecture {family!r} is not supported.", supported)
    return family


def _require_types(config: Mapping[str, Any], defaults: Mapping[str, Any], name: str) -> None:
    """A quoted "false" or "1e-5" would be read as something else further on."""
    expected = [(field, config.get(field, default), type(default)) for field, default in defaults.items()]
    rope = config.get("rope_scaling") or {}
    numbers = _ROPE_NUMBERS.get(str(rope.get("rope_type")), ())
    expected += [(f"rope_scaling.{field}", rope.get(field), float) for field in numbers]
    if rope_kind(config) == "yarn":
        given = (field for field in _OPTIONAL_YARN_NUMBERS if rope.get(field) not in (None, 0))
        expected += [(f"rope_scaling.{field}", rope[field], float) for field in given]
    if rope_kind(config) == "longrope" and isinstance(factors := rope.get("short_factor"), list):
        expected += [("rope_scaling.short_factor", factor, float) for factor in factors]
    optional = {"sliding_window": int, "layer_types": list, "partial_rotary_factor": float}
    optional |= dict.fromkeys(FAMILIES[config["model_type"]].soft_caps, float)
    expected += [(field, config[field], kind) for field, kind in optional.items() if config.get(field) is not None]
    for field, kind in (("bos_token_id", int), ("eos_token_id", int), ("layer_types", str)):
        values = config[field] if isinstance(config.get(field), list) else [config.get(field)]
        expected += [(field, value, kind) for value in values if value is not None]
    for field, value, kind in expected:
        if not (type(value) in (int, float) and 0 < value < math.inf if kind is float else type(value) is kind):
            found = "missing" if value is None else json.dumps(value)
            raise InputError(f"{name}: {field} is {found}, where {_KINDS[kind]} belongs.", _MEND)
