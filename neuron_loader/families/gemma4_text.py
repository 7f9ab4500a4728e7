"""Gemma 4's dense text model. Its global layers have larger heads, and its last layers may borrow keys and values.

E2B and E4B also give each layer an embedding of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from neuron_loader.families import gemma3_text
from neuron_loader.families.family import Multipliers, PerLayerInputs, local_but_every, whole_number
from neuron_loader.families.layers import LayerShape

_USUAL_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_LOCAL_THETA = "rope_local_base_freq"
_SIZES = {"head_dim": "head_dim", "num_key_value_heads": "kv_heads"}


def _respelled(config: Mapping[str, Any]) -> dict[str, Any]:
    """Write out the usual RoPE. Under proportional RoPE, partial_rotary_factor stills waves and narrows nothing."""
    if _LOCAL_THETA in config:  # it has been done
        return dict(config)
    match config.get("rope_parameters") or _USUAL_ROPE:
        case {"full_attention": {"rope_type": "proportional", **rest}} as ropes:
            rope = {"rope_type": "proportional", "proportion": rest.pop("partial_rotary_factor", 1), **rest}
            return {**config, "rope_parameters": {**ropes, "full_attention": rope}}
    return dict(config)


def _local_layers(config: Mapping[str, Any], layers: int) -> list[int]:
    """transformers makes the last layer global, whatever the config says."""
    return [index for index in local_but_every(6)(config, layers) if index != layers - 1]


def _shaped(config: Mapping[str, Any], plain: Sequence[LayerShape]) -> list[LayerShape]:
    shapes = [shape._replace(**sizes) for shape, sizes in zip(plain, _own_sizes(config, plain), strict=True)]
    if len({(shape.window, shape.head_dim, shape.kv_heads) for shape in shapes}) > len({it.window for it in shapes}):
        raise ValueError("per_layer_config gives other sizes to layers of one type")
    if config["attention_k_eq_v"]:
        shapes = [shape._replace(values_are_keys=not shape.window) for shape in shapes]

    first_borrower = len(shapes) - config["num_kv_shared_layers"]
    lenders = {shape.window: index for index, shape in enumerate(shapes[: max(first_borrower, 0)])}
    if first_borrower > len(shapes) or any(shape.window not in lenders for shape in shapes):
        raise ValueError("num_kv_shared_layers leaves a layer with no earlier one of its type to share with")
    times = 2 if config["use_double_wide_mlp"] else 1
    borrowers = (it._replace(keys_from=lenders[it.window], mlp=times * it.mlp) for it in shapes[first_borrower:])
    return [*shapes[:first_borrower], *borrowers]


def _own_sizes(config: Mapping[str, Any], plain: Sequence[LayerShape]) -> list[dict[str, Any]]:
    """Return each layer's own head size and count, which transformers saves in either of two ways."""
    if "per_layer_config" not in config:
        sizes = {"head_dim": whole_number(config, "global_head_dim", 512)}
        if config["attention_k_eq_v"]:
            sizes["kv_heads"] = whole_number(config, "num_global_key_value_heads", plain[0].kv_heads)
        return [{} if shape.window else sizes for shape in plain]
    listed = config["per_layer_config"]
    if not isinstance(listed, dict) or not all(
        key.isdecimal() and isinstance(fields, dict) and fields.keys() <= _SIZES.keys()
        for key, fields in listed.items()
    ):
        raise ValueError(f"per_layer_config has more than the {' and '.join(_SIZES)} of numbered layers")
    own = {int(key): {_SIZES[field]: whole_number(fields, field) for field in fields} for key, fields in listed.items()}
    return [own.get(index, {}) for index in range(len(plain))]


FAMILY = replace(
    gemma3_text.FAMILY,
    model_class="Gemma4ForCausalLM",
    is_in_transformers_4=False,
    defaults={
        **{field: value for field, value in gemma3_text.FAMILY.defaults.items() if field != "query_pre_attn_scalar"},
        "sliding_window": 512,
        "vocab_size": 262144,
        "attention_k_eq_v": False,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
    },
    if_absent={**gemma3_text.FAMILY.if_absent, "pad_token_id": 0},
    switches={
        "hidden_activation": ("gelu_pytorch_tanh",),
        "partial_rotary_factor": (1,),
        "use_bidirectional_attention": ("vision", False),
        **dict.fromkeys(("attention_bias", "enable_moe_block"), (False,)),
    },
    respelled=_respelled,
    local_theta_field=_LOCAL_THETA,
    logit_cap_field="final_logit_softcapping",
    layer_scalar="layer_scalar",
    per_layer_inputs=PerLayerInputs(
        width_field="hidden_size_per_layer_input",
        rows_field="vocab_size_per_layer_input",
        embedding="embed_tokens_per_layer",
        projection="per_layer_model_projection",
        projection_norm="per_layer_projection_norm",
        gate="per_layer_input_gate",
        out="per_layer_projection",
        out_norm="post_per_layer_input_norm",
    ),
    norm_offset=0.0,
    norms_values=True,
    overflows_float16=False,
    scales=lambda config: Multipliers(embedding=config["hidden_size"] ** 0.5, scores=1.0),
    local_layers=_local_layers,
    shaped=_shaped,
)
