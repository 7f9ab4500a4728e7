"""What there is to know of a model family: its config, its tensors' names, and its traits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from neuron_loader.families.layers import LayerShape

ChooseLayers = Callable[[Mapping[str, Any], int], Sequence[int]]
"""Picks layers, given a config and how many there are. A ValueError says what is wrong with the config."""

Part = Literal["qkv", "out", "mlp", "norm"]

ROPE_FIELDS = "rope_scaling", "rope_parameters"
"""Where a config has its RoPE's parameters, as transformers 4 and 5 save them."""


def local_but_every(
    period: int, period_field: str | None = None, local_type: str = "sliding_attention"
) -> ChooseLayers:
    """Return the choice of the layers that layer_types calls `local_type`, or else of all but each period's last."""
    known = local_type, "full_attention"

    def choose(config: Mapping[str, Any], layers: int) -> list[int]:
        kinds = config.get("layer_types")
        if kinds is None:
            step = whole_number(config, period_field, period) if period_field else period
            return [index for index in range(layers) if (index + 1) % step]
        if len(kinds) != layers or any(kind not in known for kind in kinds):
            raise ValueError(f"layer_types does not have {' or '.join(known)} for each of the {layers} layers")
        return [index for index, kind in enumerate(kinds) if kind == local_type]

    return choose


def whole_number(config: Mapping[str, Any], name: str, default: int | None = None) -> int:
    """Return a field that must be a positive whole number, or raise a ValueError that names it."""
    value = config.get(name, default)
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} is not a positive whole number")
    return value


def with_one_position(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config without Qwen's M-RoPE. That gives a token three positions, which in text are all equal."""
    ropes = {name: rope for name in ROPE_FIELDS if isinstance(rope := config.get(name), dict)}
    return dict(config) | {
        name: {key: value for key, value in rope.items() if "mrope" not in key and value != "mrope"}
        for name, rope in ropes.items()
    }


class Multipliers(NamedTuple):
    """Constants by which a model scales its activations."""

    embedding: float = 1.0
    scores: float | None = None
    """None is one over the root of the head size."""
    branches: float = 1.0
    """What attention and the MLP add to the residual stream."""
    logits_divisor: float = 1.0


class PerLayerInputs(NamedTuple):
    """The fields and modules of a model that gives each layer a narrow embedding of its own.

    That is the mean of a row of `embedding` and the normed `projection` of the usual one, both scaled to unit size.
    After its MLP, a layer multiplies it by the activation of `gate`, and adds the normed `out` of that to the stream.
    """

    width_field: str
    rows_field: str
    embedding: str
    projection: str
    projection_norm: str
    gate: str
    """This and the next two lie inside a layer."""
    out: str
    out_norm: str


class RecurrentModules(NamedTuple):
    """The modules of a `Recurrence`, inside a layer.

    Queries, keys and values pass through a short `convolution` and SiLU. For each token, a head's state decays, and its
    entry for the key moves toward the value, by the sigmoid of `strength`. The query's entry is then read, normed,
    and multiplied by the SiLU of `gate`.
    """

    qkv: str
    convolution: str
    strength: str
    decay: str
    """The state is multiplied by exp(-exp(decay_log_rate) x softplus(decay + decay_bias))."""
    decay_bias: str
    """This and the next are tensors, and not modules."""
    decay_log_rate: str
    norm: str
    """Its weight takes no `norm_offset`."""
    gate: str
    out: str


@dataclass(frozen=True, kw_only=True)
class Family:
    """One model family's config fields, tensor names and traits. Most are Llama's with a few changes."""

    model_class: str
    """In transformers."""
    is_in_transformers_4: bool = True
    """If not, a prepared folder shows vLLM a Llama's config."""

    # Its config. `defaults` and `if_absent` go into cache keys, so a released family's may not change.
    defaults: Mapping[str, Any]
    """What transformers assumes for a field that is absent or null."""
    if_absent: Mapping[str, Any] = field(default_factory=dict)
    """The same, for fields where a null means "none"."""
    switches: Mapping[str, tuple[object, ...]]
    """Fields that change what transformers computes, each with the values that every library takes for granted."""
    synonyms: Mapping[str, str] = field(default_factory=dict)
    """Other names of fields, and the name that we use."""
    respelled: Callable[[Mapping[str, Any]], dict[str, Any]] = dict
    """Rewrites what only this family's configs have, before anything reads them. Doing so twice changes nothing."""
    mlp_field: str = "intermediate_size"
    experts_field: str | None = None
    activation_field: str = "hidden_act"
    epsilon_field: str | None = "rms_norm_eps"
    local_theta_field: str | None = None
    """In place of `rope_theta` in its `local_layers`, which `rope_scaling` leaves alone."""
    score_cap_field: str | None = None
    logit_cap_field: str | None = None
    query_growth_field: str | None = None
    """Among its RoPE's parameters, the rate at which queries grow with the logarithm of their position."""
    full_layer_type: str = "full_attention"
    """What layer_types calls a layer that sees every token."""

    # Its modules, less `.weight` and `.bias`. Those after `layer` lie inside a layer. A norm that it lacks is "".
    prefix: str
    """Checkpoints are found both with and without it."""
    embedding: str
    final_norm: str
    positions: str | None = None
    embedding_norm: str | None = None
    layer: str
    attention_norm: str
    qkv: tuple[str, ...]
    """Three modules, or one that is packed as `qkv_packing` says."""
    head_norms: tuple[str, ...] = ()
    attention_out: str
    mlp_norm: str
    router: str | None = None
    mlp_in: tuple[str, ...]
    """Gate and up, or one matrix: that of an ungated MLP, or gate above up if `mlp_packed`."""
    mlp_out: str
    branch_norms: tuple[str, ...] = ()
    """Of what attention and the MLP give, before that joins the residual stream."""
    layer_scalar: str | None = None
    """The tensor by which a layer's result is multiplied."""
    per_layer_inputs: PerLayerInputs | None = None
    recurrent_modules: RecurrentModules | None = None
    unused_tensors: tuple[str, ...] = ()
    """Patterns for those that its checkpoints hold, and that generating text does not need."""

    # Its traits.
    qkv_packing: Literal["in turn", "by head", None] = None
    mlp_packed: bool = False
    biases: Literal["none", "qkv", "qkv as configured", "as configured", "all"] = "none"
    """With "all", norms have them too."""
    inputs_first: bool = False
    """Matrices are stored as [in, out]."""
    unused_positions: int = 0
    norm_offset: float = 0.0
    """Added to each norm's weight when it is used."""
    layer_norms: bool = False
    """Whether norms take off the mean although they have no bias."""
    norms_span_heads: bool = False
    """Whether each of `head_norms` is over all heads at once."""
    norms_values: bool = False
    """Whether each head's values are RMS-normed, with no weight."""
    gates_attention: bool = False
    """Whether Q gives each head a gate after its query. The head's result is multiplied by the sigmoid of that."""
    parallel_branches: bool = False
    """Whether the MLP gets what attention gets, and not the stream after it."""
    rotates_pairs: bool = False
    """Whether RoPE turns neighbouring dimensions together."""
    keeps_float32: bool = False
    """Whether a float32 checkpoint stays float32 unless `--dtype` says otherwise, because bf16 changes its answers."""
    overflows_float16: bool = False
    """Whether its activations are known to outgrow f16, so that vLLM refuses that type for it."""
    alibi: bool = False
    windowed: bool = False
    """Whether `sliding_window` applies to every layer, with no other field to turn it on."""
    scales: Callable[[Mapping[str, Any]], Multipliers] = lambda config: Multipliers()
    unrotated_layers: ChooseLayers = lambda config, layers: ()
    """Those without a rotary embedding."""
    local_layers: ChooseLayers = lambda config, layers: ()
    """Those that `sliding_window` applies to, in a family that is not `windowed`."""
    dense_layers: ChooseLayers = lambda config, layers: ()
    """Those that have Llama's MLP in place of experts."""
    shaped: Callable[[Mapping[str, Any], Sequence[LayerShape]], Sequence[LayerShape]] | None = None
    """Gives layers their own sizes, from a config and the plain ones. A ValueError says what is wrong with it."""

    @property
    def soft_caps(self) -> list[str]:
        """The fields that cap attention scores and logits. A null is no cap."""
        return [name for name in (self.score_cap_field, self.logit_cap_field) if name]

    @property
    def rotary(self) -> bool:
        """Whether positions are given by RoPE."""
        return not self.positions and not self.alibi

    @property
    def centres_norms(self) -> bool:
        """Whether its norms are layer norms, and not RMS norms."""
        return self.layer_norms or self.biases == "all"

    def has_bias(self, part: Part, config: Mapping[str, Any]) -> bool:
        """Return whether these modules have biases in the model with this config."""
        if self.biases == "as configured" and part != "norm":
            return bool(config.get("mlp_bias" if part == "mlp" else "attention_bias"))
        if self.biases == "qkv as configured":
            return part == "qkv" and bool(config.get("attention_bias"))
        return self.biases in ("all", part)

    @property
    def gated(self) -> bool:
        """Whether the MLP has a gate."""
        return self.mlp_packed or len(self.mlp_in) == 2
