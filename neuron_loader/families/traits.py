"""What one model computes, read from its family and its config. It holds numbers and no arithmetic.

The CPU model and our NxD Inference decoder both follow it, each with code of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from neuron_loader.families import FAMILIES
from neuron_loader.families.config import QUERY_GROWTH, Architecture, rope_kind
from neuron_loader.families.family import Family, Multipliers, Part

# Two families have no field in their config for one of these.
_BLOOMS_GELU = "gelu_pytorch_tanh"
_OPTS_EPSILON = 1e-5


@dataclass(frozen=True)
class Rope:
    """A rotary embedding, and how it is stretched for long sequences."""

    theta: float
    width: int
    """How many of a head's first dimensions turn."""
    in_pairs: bool
    """Whether neighbouring dimensions turn together, and not those that are half the width apart."""
    proportion: float = 1.0
    """The share of the waves, from the fastest on, that turn at all."""
    kind: str = "default"
    factor: float = 1.0
    original_length: int = 0
    few_turns: float = 0.0
    """A wave that turns less often in the original length is stretched by the whole factor."""
    many_turns: float = 0.0
    """A wave that turns more often is left alone."""
    truncates: bool = True
    short_factors: tuple[float, ...] = ()
    """LongRoPE's factor for each wave, within the original length."""
    gain: float | None = None
    """Of the rotated dimensions, where the config gives it outright."""
    gain_weights: tuple[float, float] = (1.0, 0.0)
    """Otherwise YaRN's is a ratio, with these weights on the factor's logarithm above and below."""
    extra_gain: float = 1.0
    """YaRN's attn_factor, which multiplies that ratio. vLLM obeys it, and transformers does not."""

    def scaled_as(self, config: Mapping[str, Any]) -> "Rope":
        """Return it with the config's rope_scaling. Dynamic scaling changes nothing within the model's length."""
        kind, scaling = rope_kind(config), config.get("rope_scaling") or {}
        if kind == "proportional":
            return replace(self, proportion=scaling["proportion"])
        if kind == "linear":
            return replace(self, kind=kind, factor=scaling["factor"])
        if kind == "llama3":
            return replace(
                self,
                kind=kind,
                factor=scaling["factor"],
                original_length=scaling["original_max_position_embeddings"],
                few_turns=scaling["low_freq_factor"],
                many_turns=scaling["high_freq_factor"],
            )
        if kind == "yarn":
            above, below = scaling.get("mscale"), scaling.get("mscale_all_dim")
            return replace(
                self,
                kind=kind,
                factor=scaling["factor"],
                original_length=scaling.get("original_max_position_embeddings") or config["max_position_embeddings"],
                few_turns=scaling.get("beta_slow") or 1,
                many_turns=scaling.get("beta_fast") or 32,
                truncates=bool(scaling.get("truncate", True)),
                gain=scaling.get("attention_factor"),
                gain_weights=(above, below) if above and below else self.gain_weights,
                extra_gain=scaling.get("attn_factor") or 1,
            )
        if kind == "longrope":
            original = Architecture.of(config).rope_changes_at or 0
            factor, short = config["max_position_embeddings"] / original, tuple(scaling["short_factor"])
            return replace(self, kind=kind, factor=factor, original_length=original, short_factors=short)
        return self


@dataclass(frozen=True)
class Traits:
    """One model's sizes, its family's traits, and the numbers that its config gives those."""

    config: Mapping[str, Any]
    model: Architecture
    family: Family
    epsilon: float
    norm_offset: float
    activation: str
    scales: Multipliers
    score_cap: float | None
    logit_cap: float | None
    ropes: Sequence[Rope | None]
    """Each layer's rotary embedding, if it has one."""
    query_growth: Sequence[float] | None
    """A rate and a length: a query that is n whole lengths in is multiplied by 1 + rate x log(1 + n)."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Traits":
        """Read a normalised config. Whatever runs the model must first refuse the features that it does not honour."""
        model = Architecture.of(config)
        family = FAMILIES[model.family]
        whole_head = model.rotary_width == model.head_dim

        def rope_of(layer: int) -> Rope | None:
            if not family.rotary or layer in model.unrotated_layers:
                return None
            width = model.shapes[layer].head_dim if whole_head else model.rotary_width
            if family.local_theta_field and layer in model.local_layers:
                return Rope(config[family.local_theta_field], width, family.rotates_pairs)
            return Rope(config["rope_theta"], width, family.rotates_pairs).scaled_as(config)

        return cls(
            config=config,
            model=model,
            family=family,
            epsilon=config[family.epsilon_field] if family.epsilon_field else _OPTS_EPSILON,
            norm_offset=family.norm_offset,
            activation=config[family.activation_field] if family.activation_field in family.defaults else _BLOOMS_GELU,
            scales=family.scales(config),
            score_cap=config.get(family.score_cap_field or ""),
            logit_cap=config.get(family.logit_cap_field or ""),
            ropes=[rope_of(layer) for layer in range(model.layers)],
            query_growth=config.get(QUERY_GROWTH),
        )

    def has_bias(self, part: Part) -> bool:
        """Return whether these modules of the model have biases."""
        return self.family.has_bias(part, self.config)
