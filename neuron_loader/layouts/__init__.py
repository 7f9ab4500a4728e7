"""Pure functions from a checkpoint's headers and the settings to a Plan. Nothing here reads or writes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from neuron_loader.checkpoint.config import Architecture
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.errors import UnsupportedError
from neuron_loader.layouts.heads import Heads
from neuron_loader.layouts.nxdi import options as nxdi_options
from neuron_loader.layouts.nxdi import weights as nxdi_weights
from neuron_loader.layouts.plan import Plan
from neuron_loader.layouts.tnx import options as tnx_options
from neuron_loader.layouts.tnx import weights as tnx_weights
from neuron_loader.settings import Settings


class Layout(NamedTuple):
    library: str
    families: tuple[str, ...]
    storage: Callable[[Mapping[str, Any], Settings], dict[str, Any]]
    heads: Callable[[Architecture, Settings], Heads]
    plan: Callable[[Checkpoint, Settings, Mapping[str, Any]], Plan]


LAYOUTS = {
    "tnx": Layout(
        "transformers-neuronx", tnx_options.FAMILIES, tnx_options.storage, tnx_options.heads, tnx_weights.plan
    ),
    "nxdi": Layout("NxD Inference", nxdi_options.FAMILIES, nxdi_options.storage, nxdi_options.heads, nxdi_weights.plan),
}


def make_plan(checkpoint: Checkpoint, settings: Settings) -> Plan:
    _require_family(checkpoint.architecture.family, settings.layout)
    return LAYOUTS[settings.layout].plan(checkpoint, settings, storage_of(checkpoint.config, settings))


def storage_of(config: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """The settings that decide stored bytes, without any that is off or has no effect. Refuses what we cannot do."""
    _require_family(config["model_type"], settings.layout)
    facts = {
        "layout": settings.layout,
        "tp": settings.tp,
        "dtype": settings.dtype,
        "quantize": settings.quantize,
        **LAYOUTS[settings.layout].storage(config, settings),
    }
    return {name: value for name, value in facts.items() if value}


def kv_heads_per_rank(architecture: Architecture, settings: Settings) -> float:
    """A fraction where the cache is shared out by sequence rather than by head."""
    return len(LAYOUTS[settings.layout].heads(architecture, settings).key_value) / settings.tp


def _require_family(family: str, name: str) -> None:
    layout = LAYOUTS[name]
    if family not in layout.families:
        other = next(other for other in LAYOUTS if family in LAYOUTS[other].families)
        raise UnsupportedError(
            f"The {name} layout ({layout.library}) takes {', '.join(layout.families)}, but not {family}.",
            f"Use --layout {other}, for {LAYOUTS[other].library}.",
        )
