"""Qwen3-MoE: a Qwen3 whose MLP is a mixture of experts, in all layers or in some."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from neuron_loader.families import qwen2, qwen3
from neuron_loader.families.family import whole_number


def _dense_layers(config: Mapping[str, Any], layers: int) -> list[int]:
    listed, step = config.get("mlp_only_layers", []), whole_number(config, "decoder_sparse_step", 1)
    if not isinstance(listed, list) or any(type(index) is not int for index in listed):
        raise ValueError("mlp_only_layers is not a list of layer numbers")
    return [index for index in range(layers) if index in listed or (index + 1) % step]


FAMILY = replace(
    qwen3.FAMILY,
    model_class="Qwen3MoeForCausalLM",
    defaults={**qwen2.FAMILY.defaults, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": False},
    switches={
        **qwen3.FAMILY.switches,
        "norm_topk_prob": (True,),
        "mlp_only_layers": ([],),
        "decoder_sparse_step": (1,),
    },
    synonyms={"num_local_experts": "num_experts"},
    mlp_field="moe_intermediate_size",
    experts_field="num_experts",
    router="mlp.gate",
    mlp_in=("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
    mlp_out="mlp.experts.{}.down_proj",
    dense_layers=_dense_layers,
)
