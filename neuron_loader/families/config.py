"""config.json in one spelling, and the few numbers in it that decide every tensor's shape."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from neuron_loader.errors import InputError, UnsupportedError

_LLAMA = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "max_position_embeddings": 2048,
}
_MISTRAL = {**_LLAMA, "max_position_embeddings": 131072}
_QWEN = {**_LLAMA, "max_position_embeddings": 32768}
_TIED = {"tie_word_embeddings": True}

# What transformers assumes for a field that is absent. A null means the same for these.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "mixtral": {**_MISTRAL, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
    "qwen3_moe": {**_QWEN, "num_experts": 128, "num_experts_per_tok": 8},
    "gpt2": {**_TIED, "activation_function": "gelu_new", "n_positions": 1024, "layer_norm_epsilon": 1e-5},
    "opt": {**_TIED, "activation_function": "relu", "max_position_embeddings": 2048, "do_layer_norm_before": True},
    "bloom": {**_TIED, "layer_norm_epsilon": 1e-5},
}
# Here a null means "none", and only absence means the default.
_IF_ABSENT: dict[str, dict[str, Any]] = {
    "llama": {"bos_token_id": 1, "eos_token_id": 2},
    "mistral": {"bos_token_id": 1, "eos_token_id": 2, "num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {"bos_token_id": 1, "eos_token_id": 2, "num_key_value_heads": 8},
    "gpt2": {"bos_token_id": 50256, "eos_token_id": 50256},
    "opt": {"bos_token_id": 2, "eos_token_id": 2, "pad_token_id": 1},
    "bloom": {"bos_token_id": 1, "eos_token_id": 2},
}
_MEANINGFUL_NULLS = ("sliding_window", "bos_token_id", "eos_token_id", "pad_token_id")
FAMILIES = tuple(_DEFAULTS)

_SPELLINGS = {
    "hidden": ("hidden_size", "n_embd", "n_embed"),
    "heads": ("num_attention_heads", "n_head"),
    "layers": ("num_hidden_layers", "n_layer"),
}
_MLP_FIELD = {"gpt2": "n_inner", "bloom": "n_inner", "opt": "ffn_dim", "qwen3_moe": "moe_intermediate_size"}
_EXPERTS_FIELD = {"mixtral": "num_local_experts", "qwen3_moe": "num_experts"}
_LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_KINDS = {float: "a positive number", int: "a whole number", bool: "true or false", str: "text"}
_MEND = "Mend the file, or download it again."


def normalise(raw: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Respell transformers 5's fields as 4's, which both read: 4 would silently ignore them and use other values."""
    config = dict(raw)
    if dtype := config.pop("dtype", None):
        config["torch_dtype"] = dtype
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        return config
    for field in ("rope_scaling", "rope_parameters"):
        if not isinstance(config.get(field), dict | None):
            raise InputError(f"{name}: {field} is {config[field]!r}, not an object.", _MEND)
    rope = {**(config.pop("rope_scaling", None) or {}), **(config.pop("rope_parameters", None) or {})}
    for field in ("rope_theta", "partial_rotary_factor"):
        if (value := rope.pop(field, None)) is not None:
            if config.get(field) not in (None, value):
                raise InputError(
                    f"{name} gives {field} as both {config[field]!r} and, under rope_parameters, {value!r}.",
                    "Remove the wrong one.",
                )
            config[field] = value
    if (rope_type := rope.get("rope_type") or rope.get("type") or "default") != "default":
        config["rope_scaling"] = {**rope, "rope_type": rope_type}
    if family == "qwen3_moe" and "num_local_experts" in config:
        config.setdefault("num_experts", config.pop("num_local_experts"))
    config = {**_IF_ABSENT.get(family, {}), **config}
    given = {field: value for field, value in config.items() if value is not None or field in _MEANINGFUL_NULLS}
    if "rope_theta" in _DEFAULTS[family] and "num_attention_heads" in given:
        given.setdefault("num_key_value_heads", given["num_attention_heads"])
    return {**_DEFAULTS[family], **given}


@dataclass(frozen=True)
class Architecture:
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

    @property
    def even_head_dim(self) -> float:
        """What `head_dim` would be if the heads shared the hidden size."""
        return self.hidden / self.heads if self.hidden % self.heads else self.hidden // self.heads

    @classmethod
    def of(cls, config: Mapping[str, Any], name: str = "config.json") -> "Architecture":
        """From a normalised config, such as a prepared folder's."""
        family = _supported_family(config, name)
        _require_types(config, _DEFAULTS[family], name)

        def count(*spellings: str, default: int | None = None) -> int:
            field = next((field for field in spellings if config.get(field) is not None), spellings[0])
            value = default if config.get(field) is None else config[field]
            if type(value) is not int or not 0 < value < 1 << 31:
                found = "missing" if value is None else f"{value!r}, not a positive whole number"
                raise InputError(f"{name}: {field} is {found}.", _MEND)
            return value

        hidden, heads, layers = (count(*spellings) for spellings in _SPELLINGS.values())
        kv_heads = count("num_key_value_heads", default=heads)
        if heads % kv_heads:
            raise InputError(f"{name}: num_key_value_heads ({kv_heads}) does not divide the {heads} heads.", _MEND)
        if hidden % heads and config.get("head_dim") is None:
            raise InputError(f"{name}: the {heads} attention heads do not divide hidden_size ({hidden}).", _MEND)
        mlp_field = _MLP_FIELD.get(family, "intermediate_size")
        return cls(
            family=family,
            hidden=hidden,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=count("head_dim", default=hidden // heads),
            layers=layers,
            mlp=count(mlp_field, default=4 * hidden if mlp_field == "n_inner" else None),
            vocab=count("vocab_size"),
            experts=count(_EXPERTS_FIELD[family]) if family in _EXPERTS_FIELD else 0,
            max_positions=None if family == "bloom" else count("max_position_embeddings", "n_positions"),
            tied=config.get("tie_word_embeddings", _DEFAULTS[family]["tie_word_embeddings"]),
        )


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
    if (rope := config.get("rope_scaling") or {}).get("rope_type") == "llama3":
        expected += [(f"rope_scaling.{field}", rope.get(field), float) for field in _LLAMA3_ROPE]
    for field in ("sliding_window", "bos_token_id", "eos_token_id"):
        values = config[field] if isinstance(config.get(field), list) else [config.get(field)]
        expected += [(field, value, int) for value in values if value is not None]
    for field, value, kind in expected:
        if not (type(value) in (int, float) and 0 < value < math.inf if kind is float else type(value) is kind):
            found = "missing" if value is None else json.dumps(value)
            raise InputError(f"{name}: {field} is {found}, where {_KINDS[kind]} belongs.", _MEND)
