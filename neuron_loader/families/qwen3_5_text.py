"""The dense text model of Qwen3.5 and 3.6. Three layers of four are recurrent, and the fourth gates its attention."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from neuron_loader.families import qwen3
from neuron_loader.families.family import RecurrentModules, local_but_every, whole_number, with_one_position
from neuron_loader.families.layers import LayerShape, Recurrence

_RECURRENCE = {
    "linear_num_value_heads": 32,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
"""In the order of `Recurrence`."""
_recurrent_layers = local_but_every(4, "full_attention_interval", "linear_attention")


def _shaped(config: Mapping[str, Any], plain: Sequence[LayerShape]) -> list[LayerShape]:
    sizes = Recurrence(*(whole_number(config, field) for field in _RECURRENCE))
    if sizes.heads % sizes.kv_heads:
        raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")
    if sizes.taps < 2:
        raise ValueError("linear_conv_kernel_dim is less than 2")
    recurrent = _recurrent_layers(config, len(plain))
    return [shape._replace(recurrence=sizes) if index in recurrent else shape for index, shape in enumerate(plain)]


FAMILY = replace(
    qwen3.FAMILY,
    model_class="Qwen3_5ForCausalLM",
    is_in_transformers_4=False,
    defaults={**qwen3.FAMILY.defaults, "head_dim": 256, "partial_rotary_factor": 0.25, **_RECURRENCE},
    if_absent={"num_key_value_heads": 4},
    switches={
        **dict.fromkeys(("hidden_act", "output_gate_type"), ("silu", "swish")),
        "attention_bias": (False,),
        "attn_output_gate": (True,),
    },
    respelled=with_one_position,
    unused_tensors=("mtp.*", "model.mtp.*"),  # a head that drafts tokens, which transformers does not load either
    recurrent_modules=RecurrentModules(
        qkv="linear_attn.in_proj_qkv",
        convolution="linear_attn.conv1d",
        strength="linear_attn.in_proj_b",
        decay="linear_attn.in_proj_a",
        decay_bias="linear_attn.dt_bias",
        decay_log_rate="linear_attn.A_log",
        norm="linear_attn.norm",
        gate="linear_attn.in_proj_z",
        out="linear_attn.out_proj",
    ),
    norm_offset=1.0,
    gates_attention=True,
    shaped=_shaped,
)
