"""All that the rest of the package may ask of a Neuron library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from neuron_loader.backends.vllm_adapter import VllmAdapter
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.compiling.toolchain import Requirements
from neuron_loader.errors import MiscomputedError, UnsupportedError, UnworkableError
from neuron_loader.families import FAMILIES
from neuron_loader.families.config import Architecture
from neuron_loader.families.features import EXACT_UP_TO, Feature, Honoured, unhonoured
from neuron_loader.host.packages import installed_version, release
from neuron_loader.options.settings import Settings
from neuron_loader.plans.heads import Heads
from neuron_loader.plans.outputs import Plan
from neuron_loader.units import MiB

IMPORTS = 350 * MiB
"""torch and a model library."""


class Weights(NamedTuple):
    """The sizes of a Plan, or of a prepared folder."""

    device_bytes_per_rank: int
    nbytes: int
    largest_upload: int


class KvCache(NamedTuple):
    """The size of a KV cache: the library sets aside `rows` times `length` tokens, used or not."""

    rows: int
    length: int
    window: int | None = None
    """The most that `length` grows to."""
    paged: bool = False
    """A row is then a block that any sequence may take, and otherwise one sequence's own."""


class HostMemory(NamedTuple):
    """The estimated peak memory of each stage, without the compiler's own. docs/planning.md gives the sources."""

    stock_convert: int
    trace: int
    stock_trace: int
    load: int
    stock_load: int


@dataclass(frozen=True)
class Support:
    """How one library runs one family."""

    library_class: str | None = None
    honours: Honoured = field(default_factory=dict)
    misreads: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """Fields that the library obeys and transformers does not, with the values at which the two agree."""
    runs_as: tuple[str, ...] = ()
    """Families that compute the same, whose classes are tried in turn where it has none, or its own falls short."""
    own_decoder: Honoured | None = None
    """What a decoder of ours honours, if one runs the family where no class of the library's does."""


class Match(NamedTuple):
    """A family whose class the library has, and what that class would leave out of the model."""

    family: str
    lacking: list[Feature]
    is_own_decoder: bool = False

    @property
    def exact_up_to(self) -> float:
        """The longest sequence that the class computes exactly."""
        return min((feature.idle_up_to for feature in self.lacking), default=float("inf"))


def best_match(config: Mapping[str, Any], supported: Mapping[str, Support]) -> Match:
    """Return the class that is exact for the longest sequences. Of equals, the family's own comes first.

    Our own decoder comes only where no class is exact at any length, since AWS has run its classes on hardware.
    """

    def match(family: str) -> Match:
        support = supported[family]
        misread = (Feature(name, config.get(name), plain) for name, plain in support.misreads.items())
        lacking = [each for each in misread if each.value is not None and each.value not in each.plain]
        return Match(family, [*unhonoured(config, support.honours), *lacking])

    families = config["model_type"], *supported[config["model_type"]].runs_as
    matches = [match(family) for family in families if supported[family].library_class]
    if not any(each.exact_up_to for each in matches):
        decoders = ((family, honours) for family in families if (honours := supported[family].own_decoder) is not None)
        matches[:0] = [Match(family, unhonoured(config, honours), True) for family, honours in decoders]
    return max(matches, key=lambda each: each.exact_up_to)


def patched_config(config: Mapping[str, Any], match: Match) -> dict[str, Any]:
    """Return `config` as the matched family's, without the features that its class lacks.

    Patching it again changes nothing.
    """
    source, target = FAMILIES[config["model_type"]], FAMILIES[match.family]
    # A class that ignores its own family's window does no harm by seeing it.
    dropped = [each for each in match.lacking if each.field != "sliding_window" or source is not target]
    left_out = {feature.field for feature in dropped}
    added: dict[str, Any] = {}
    if dropped:
        added[EXACT_UP_TO] = config.get(EXACT_UP_TO, {}) | {each.field: each.idle_up_to for each in dropped}
    if source is not target:
        left_out |= {"auto_map", "sliding_window", *(target.switches.keys() - source.switches.keys())}
        added |= {"model_type": match.family, "architectures": [target.model_class]}
        added[target.mlp_field] = config[source.mlp_field]
        left_out |= {"layer_types"} if source.full_layer_type != target.full_layer_type else set()
        added |= {"sliding_window": config.get("sliding_window")} if target.windowed else {}
    return {name: value for name, value in config.items() if name not in left_out} | added


if TYPE_CHECKING:
    from neuron_loader.compiling.fallbacks import Fallback
    from neuron_loader.compiling.sets import Compiled, Request
    from neuron_loader.reference.model import Model
    from neuron_loader.reference.recipe import Recipe
    from neuron_loader.store.formats.manifest import Folder


class Backend(ABC):
    """One Neuron library: what it runs, how it stores weights, and how it compiles and loads them.

    `compile`, `load` and `reference` import what they need when called, so that converting stays light.
    """

    name: str
    """As --layout has it."""
    library: str
    distribution: str
    loaded_by: str
    """The software that can open its folders, to end a sentence."""
    families: Mapping[str, Support]
    requirements: Requirements
    chips: tuple[str, ...] = ("trn1", "trn2")
    """Those that the library knows. Inf2 counts as the first."""
    vllm: VllmAdapter
    revision = 0
    """Raised when a fix changes stored bytes, so that folders with the old bytes are no longer cache hits."""
    takes_drafts = False

    def unsupported_reason(self, config: Mapping[str, Any]) -> str | None:
        """Return why the library cannot run this model, whatever the settings."""
        family = Architecture.of(config).family
        if family not in self.families:
            return f"the {self.name} layout ({self.library}) takes {', '.join(self.families)}, but not {family}"
        for feature in best_match(config, self.families).lacking:
            if not feature.idle_up_to:
                return f"config.json has {feature}, which {self.library} would get wrong in a {family} model"
        return None

    def library_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the config that the library is given, and that a folder holds. It may be that of another family."""
        if cause := self.unsupported_reason(config):
            kind = MiscomputedError if Architecture.of(config).family in self.families else UnsupportedError
            raise kind(f"The model cannot be served exactly: {cause}.", "Prepare it for another --layout.")
        return patched_config(config, best_match(config, self.families))

    def storage(self, config: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
        """Return the cache-key fields that decide stored bytes, and refuse settings that cannot work.

        A field that is off or has no effect is left out.
        """
        config = self.library_config(config)
        self._require_exact(config, settings.max_model_len)
        fields = {
            "layout": self.name,
            "revision": self.revision,
            "tp": settings.tp,
            "dtype": settings.dtype,
            "quantize": settings.quantize,
            **self.stored_keywords(config, settings),
        }
        return {name: value for name, value in fields.items() if value}

    def _require_exact(self, config: Mapping[str, Any], length: int) -> None:
        ignored = {feature.field: feature.idle_up_to for feature in best_match(config, self.families).lacking}
        limits = ignored | config.get(EXACT_UP_TO, {})
        if limits and length > limits[field := min(limits, key=limits.__getitem__)]:
            raise UnworkableError(
                f"{self.library} ignores this model's {field}, which changes its output past {limits[field]} tokens.",
                f"Set --max-model-len {limits[field]} or less.",
            )

    def taken_as_stored(self, settings: Settings) -> Collection[str]:
        """Return the fields of `storage` of which a folder serves with any value."""
        return ()

    def completed(self, model: Architecture, settings: Settings, environ: Mapping[str, str]) -> Settings:
        """Add to `settings` whatever the library would take from its own defaults and from the environment."""
        return settings

    def draft_config(self, draft: Checkpoint) -> dict[str, Any]:
        """Return what `Settings` keeps of a draft model, in a library that `takes_drafts`."""
        raise UnsupportedError(f"--draft is not supported for {self.library}.", "Use --layout nxdi.")

    def installed_release(self) -> str | None:
        """Return the library's installed release, as --for-library spells it, or None."""
        numbers = release(installed_version(self.distribution) or "0")[:2]
        return ".".join(map(str, numbers)) if any(numbers) else None

    def deciding_release(self, model: Architecture, settings: Settings) -> str | None:
        """Return the release that these weights are for, or None if all take the same. `settings` may propose one."""
        return None

    def longest_sequence(self, model: Architecture) -> int | None:
        """Return the most that --max-model-len is ever chosen to be."""
        return model.max_positions

    def graph_warnings(self, config: Mapping[str, Any], settings: Settings) -> list[str]:
        """Return what the user should know about the graphs of the model that the library is given."""
        return []

    def kv_cache(self, model: Architecture, settings: Settings) -> KvCache:
        """Return how many sequences the KV cache holds, and how long they are."""
        return KvCache(settings.max_num_seqs, settings.max_model_len)

    def sequence_bytes(self, model: Architecture, settings: Settings, length: int) -> int:
        """Return the KV cache that `length` tokens of one sequence take on one core."""
        value_bytes = 1 if settings.neuron_config.get("kv_cache_quant") else settings.value_bytes
        kv_heads = len(self.heads(model, settings).key_value)
        return length * round(2 * model.layers * kv_heads * model.head_dim * value_bytes / settings.tp)

    def score_bytes(self, model: Architecture, settings: Settings, length: int) -> int:
        """Return the attention scores that a prompt holds on one core. Flash attention, from 4,096 tokens, has none."""
        return 0

    def fallbacks(self, model: Architecture) -> tuple[Fallback, ...]:
        """Return what to try, in order, when the compiler runs out of memory."""
        return ()

    @abstractmethod
    def host_memory(
        self, model: Architecture, settings: Settings, weights: Weights, parameters: int, kv_bytes: int
    ) -> HostMemory:
        """Return what each stage is likely to take, our way and the library's own."""

    @abstractmethod
    def implied(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return our options that these keywords of the library's also express."""

    @abstractmethod
    def reshaped(self, keywords: Mapping[str, Any], old: Settings, new: Settings) -> dict[str, Any]:
        """Carry keywords that the user gave for the `old` shapes over to the `new`."""

    @abstractmethod
    def stored_keywords(self, config: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
        """Return the library's own part of `storage`."""

    @abstractmethod
    def heads(self, model: Architecture, settings: Settings) -> Heads:
        """Return how attention heads are padded and repeated."""

    @abstractmethod
    def plan(self, checkpoint: Checkpoint, settings: Settings) -> Plan:
        """Plan the files of a checkpoint that `make_plan` has found the library to support."""

    @abstractmethod
    def compile(self, request: Request) -> Compiled:
        """Return the folder's set of graphs for the request, compiling it if it is not there."""

    @abstractmethod
    def load(self, request: Request) -> Any:
        """Load the library's own model onto the device."""

    @abstractmethod
    def reference(self, folder: Folder, recipe: Recipe) -> Model:
        """Return the CPU model that reads this folder's files."""
