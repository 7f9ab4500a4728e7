"""What the model needs from config.json: the numbers and functions that no tensor's shape gives away."""

import sys
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from neuron_loader.errors import UnsupportedError
from neuron_loader.families import granite
from neuron_loader.families.config import QUERY_GROWTH, Architecture
from neuron_loader.families.family import Family, Multipliers
from neuron_loader.families.features import EXACT_UP_TO, Honoured, unhonoured
from neuron_loader.families.layers import LayerShape
from neuron_loader.families.traits import Traits
from neuron_loader.reference.arithmetic import gelu_tanh, relu, silu
from neuron_loader.reference.rotary import Rotary
from neuron_loader.reference.stored import Floats
from neuron_loader.store.formats.manifest import Folder

_HONOURED: Honoured = {
    "rope_scaling": ("llama3", "linear", "yarn", "longrope", "proportional"),
    **dict.fromkeys(("partial_rotary_factor", QUERY_GROWTH)),
    **dict.fromkeys(("hidden_act", "activation_function", "layer_norm_epsilon", "head_dim", "sliding_window")),
    **dict.fromkeys(("attention_bias", "mlp_bias", "mlp_only_layers", "decoder_sparse_step")),
    **dict.fromkeys(("no_rope_layers", "no_rope_layer_interval", *granite.MULTIPLIERS)),
}


@dataclass(frozen=True)
class Recipe:
    """The settings of a model's arithmetic."""

    family: Family
    hidden: int
    head_dim: int
    layers: int
    vocab: int
    max_positions: int
    epsilon: float
    activation: Callable[[Floats], Floats]
    views: Sequence[tuple[Rotary | None, int | None]]
    """For each layer, its rotary embedding and its window, either of which it may lack."""
    shapes: Sequence[LayerShape]
    lending_layers: Collection[int]
    per_layer_width: int
    experts_per_token: int
    dense_layers: Container[int]
    scales: Multipliers
    norm_offset: float
    score_cap: float | None
    logit_cap: float | None
    query_growth: Sequence[float] | None

    @classmethod
    def of(cls, folder: Folder) -> "Recipe":
        """Read a folder's config, and refuse a model that the CPU model cannot run."""
        return cls.of_config(folder.config, folder.name)

    @classmethod
    def of_config(cls, config: Mapping[str, Any], name: str) -> "Recipe":
        """Read the normalised config of the model `name`, and refuse one that the CPU model cannot run."""
        shape = Architecture.of(config)
        limits = [
            shape.max_positions or sys.maxsize,
            shape.rope_changes_at or sys.maxsize,
            *config.get(EXACT_UP_TO, {}).values(),
        ]
        for feature in unhonoured(config, _HONOURED):
            if not feature.idle_up_to:
                raise _beyond(name, f"a model with {feature}")
            limits.append(feature.idle_up_to)
        traits = Traits.of(config)
        if traits.activation not in _ACTIVATIONS:
            raise _beyond(name, f"the activation {traits.activation}")
        rotaries = {rope: Rotary.of(rope) for rope in traits.ropes if rope}
        return cls(
            family=traits.family,
            hidden=shape.hidden,
            head_dim=shape.head_dim,
            layers=shape.layers,
            vocab=shape.vocab,
            max_positions=min(limits),
            epsilon=traits.epsilon,
            activation=_ACTIVATIONS[traits.activation],
            views=[
                (rotaries[rope] if rope else None, layer.window)
                for rope, layer in zip(traits.ropes, shape.shapes, strict=True)
            ],
            shapes=shape.shapes,
            lending_layers=shape.lending_layers,
            per_layer_width=shape.per_layer_width,
            experts_per_token=config["num_experts_per_tok"] if shape.experts else 0,
            dense_layers=shape.dense_layers,
            scales=traits.scales,
            norm_offset=traits.norm_offset,
            score_cap=traits.score_cap,
            logit_cap=traits.logit_cap,
            query_growth=traits.query_growth,
        )


_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), silu),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), gelu_tanh),
    "relu": relu,
}


def _beyond(name: str, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The CPU model cannot run {what}, as in {name}.",
        "That says nothing against the folder: check it with `neuron-prep verify DIR --source MODEL`.",
    )
