"""All that the rest of the package may ask of a Neuron library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from neuron_loader.backends.keywords import ignored_field
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.families.config import Architecture
from neuron_loader.plans.heads import Heads
from neuron_loader.plans.outputs import Plan
from neuron_loader.settings import Settings

if TYPE_CHECKING:
    from neuron_loader.compiling.sets import Compiled, Request
    from neuron_loader.reference.model import Model
    from neuron_loader.reference.recipe import Recipe
    from neuron_loader.store.manifest import Folder


class Backend(ABC):
    """`compile`, `load` and `reference` import what they need when called, so that converting stays light."""

    name: str
    """As --layout has it."""
    library: str
    distribution: str
    loaded_by: str
    """The software that can open its folders, to end a sentence."""
    families: tuple[str, ...]
    revision = 0
    """Raised when a fix changes stored bytes, so that folders with the old bytes are no longer cache hits."""
    prefers_stored_head = False
    """Whether a tied model's own lm_head is used, where the checkpoint has one, rather than its embedding."""
    made_when_loading: tuple[str, ...] = ()
    """Facts of `storage` whose tensors loading makes afresh, so that a folder serves with any value of them."""

    def objection(self, config: Mapping[str, Any]) -> str | None:
        """Why the library cannot run this model, whatever the settings."""
        model = Architecture.of(config)
        if model.family not in self.families:
            return f"the {self.name} layout ({self.library}) takes {', '.join(self.families)}, but not {model.family}"
        if field := ignored_field(config, self.assumed(model)):
            return f"config.json has {field}, which {self.library} would ignore or fail on in a {model.family} model"
        return None

    def storage(self, config: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
        """The facts that decide stored bytes, without any that is off or has no effect. Refuses what we cannot do."""
        facts = {
            "layout": self.name,
            "revision": self.revision,
            "tp": settings.tp,
            "dtype": settings.dtype,
            "quantize": settings.quantize,
            **self.stored_keywords(config, settings),
        }
        return {name: value for name, value in facts.items() if value}

    def completed(self, settings: Settings, environ: Mapping[str, str]) -> Settings:
        """With whatever the library would take from its own defaults and from the environment."""
        return settings

    @abstractmethod
    def implied(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Our options that these keywords of the library's also express."""

    @abstractmethod
    def reshaped(self, keywords: Mapping[str, Any], old: Settings, new: Settings) -> dict[str, Any]:
        """Keywords that the user gave for the `old` shapes, as they carry over to the `new`."""

    @abstractmethod
    def assumed(self, model: Architecture) -> Mapping[str, tuple[object, ...]]:
        """The values of config fields that the library's graphs take for granted."""

    @abstractmethod
    def stored_keywords(self, config: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
        """The library's own part of `storage`."""

    @abstractmethod
    def heads(self, model: Architecture, settings: Settings) -> Heads:
        """How attention heads are padded and repeated."""

    @abstractmethod
    def plan(self, checkpoint: Checkpoint, settings: Settings) -> Plan:
        """For a checkpoint that it has no objection to; `make_plan` sees to that."""

    @abstractmethod
    def compile(self, request: Request) -> Compiled:
        """The folder's set of graphs for the request, made now if it is not there."""

    @abstractmethod
    def load(self, request: Request) -> Any:
        """The library's own model, on the device."""

    @abstractmethod
    def reference(self, folder: Folder, recipe: Recipe) -> Model:
        """The CPU model that reads this folder's files."""
