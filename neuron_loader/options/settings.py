"""Defines `Settings`, a request with every choice made, and the values that each choice can have."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

LAYOUTS = ("tnx", "nxdi", "optimum")
DTYPES = ("bf16", "f16", "f32")
TORCH_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
QUANTIZATIONS = ("s8", "f8e4m3fn")
TARGETS = ("trn1", "inf2", "trn1n", "trn2")

DEFAULT_MAX_MEMORY = "256MiB"
DEFAULT_TP = 2
DEFAULT_MAX_MODEL_LEN = 2048
DEFAULT_MAX_NUM_SEQS = 1
DEFAULT_VLLM_MAX_NUM_SEQS = 4

# The first release had none of these, so they are stored only when given, and its keys come out the same.
_LATER_FIELDS = ("unroll", "context_unroll", "for_library", "draft_config")


@dataclass(frozen=True)
class Settings:
    """Everything that decides a model's stored weights and its graphs.

    >>> Settings("nxdi", tp=2, dtype="bf16", own_keywords={"fused_qkv": True}, preset={"batch_size": 4}).neuron_config
    {'batch_size': 4, 'fused_qkv': True}
    """

    layout: str
    tp: int
    dtype: str
    quantize: str | None = None
    own_keywords: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The keywords for the library's NeuronConfig that the user gave. They outlast a change of vLLM or of shapes."""
    preset: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False, kw_only=True)
    """The keywords that `vllm` passes by itself, which are worked out again after such a change."""
    neuron_config: Mapping[str, Any] = field(init=False)
    """The preset with the user's keywords on top, as JSON. A nested object holds the arguments of a keyword's class."""
    max_model_len: int = DEFAULT_MAX_MODEL_LEN
    max_num_seqs: int = DEFAULT_MAX_NUM_SEQS
    prompt_buckets: tuple[int, ...] | None = None
    token_buckets: tuple[int, ...] | None = None
    target: str | None = None
    """None leaves the choice to the library."""
    compiler_flags: str = ""
    ranks: tuple[int, ...] | None = None
    """The ranks whose files are written, or None for all."""
    ignore_tensors: tuple[str, ...] = ()
    """Patterns for source tensors that the user agrees to lose."""
    vocab_pad_divisor: int | None = None
    """transformers-neuronx's NEURON_VOCAB_PAD_DIVISOR."""
    vllm: str | None = None
    """The version of vLLM that `preset` is for."""
    unroll: int | None = None
    """Layers in each of transformers-neuronx's token graphs, or None for its own choice."""
    context_unroll: int | None = None
    for_library: str | None = None
    """The library's release, such as 0.8, or None where every release takes the same weights."""
    draft_config: Mapping[str, Any] | None = None
    """Of the draft model for speculative decoding, as the library is given it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "neuron_config", {**self.preset, **self.own_keywords})

    @property
    def value_bytes(self) -> int:
        """The size of one activation."""
        return 4 if self.dtype == "f32" else 2

    def with_default_keywords(self, keywords: Mapping[str, Any]) -> "Settings":
        """Return these settings with those of `keywords` that are not set, as if the user had given them."""
        added = {name: value for name, value in keywords.items() if self.neuron_config.get(name) is None}
        return replace(self, own_keywords={**self.own_keywords, **added})

    def with_only_keywords(self, keywords: Mapping[str, Any]) -> "Settings":
        """Return these settings with `keywords` in place of both the user's and the preset."""
        return replace(self, own_keywords=keywords, preset={})

    def to_json(self) -> dict[str, Any]:
        """Return what is stored, and hashed into the names of sets of graphs. Who gave a keyword is in no key."""
        fields = {name: value for name, value in asdict(self).items() if name not in ("own_keywords", "preset")}
        fields = {name: value for name, value in fields.items() if name not in _LATER_FIELDS or value is not None}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any], own_keywords: Mapping[str, Any] | None = None) -> "Settings":
        """Read stored settings. Without a record of the user's keywords, they are those that differ from the preset."""
        values: dict[str, Any] = {name: tuple(each) if isinstance(each, list) else each for name, each in data.items()}
        keywords = values.pop("neuron_config", {})
        if own_keywords is not None:
            return cls(**values, own_keywords=own_keywords, preset=keywords)
        from neuron_loader.options.presets import split_keywords  # which needs the back ends, and they need Settings

        return split_keywords(cls(**values), keywords)
