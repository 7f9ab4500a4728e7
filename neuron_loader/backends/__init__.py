"""Pure functions from a checkpoint's headers and the settings to a Plan. Nothing here reads or writes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from neuron_loader.backends.keywords import ignored_field
from neuron_loader.backends.nxdi import options as nxdi_options
from neuron_loader.backends.nxdi import weights as nxdi_weights
from neuron_loader.backends.tnx import options as tnx_options
from neuron_loader.backends.tnx import weights as tnx_weights
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.errors import UnsupportedError
from neuron_loader.families.config import Architecture
from neuron_loader.plans.heads import Heads
from neuron_loader.plans.outputs import Plan
from neuron_loader.settings import Settings


class Layout(NamedTuple):
    library: str
    families: tuple[str, ...]
    assumed: Callable[[Architecture], Mapping[str, tuple[object, ...]]]
    storage: Callable[[Mapping[str, Any], Settings], dict[str, Any]]
    heads: Callable[[Architecture, Settings], Heads]
    plan: Callable[[Checkpoint, Settings, Mapping[str, Any]], Plan]


LAYOUTS = {
    "tnx": Layout(
        tnx_options.LIBRARY,
        tnx_options.FAMILIES,
        tnx_options.assumed,
        tnx_options.storage,
        tnx_options.heads,
        tnx_weights.plan,
    ),
    "nxdi": Layout(
        nxdi_options.LIBRARY,
        nxdi_options.FAMILIES,
        nxdi_options.assumed,
        nxdi_options.storage,
        nxdi_options.heads,
        nxdi_weights.plan,
    ),
}


def make_plan(checkpoint: Checkpoint, settings: Settings) -> Plan:
    if cause := objection(checkpoint, settings.layout):
        able = [name for name in LAYOUTS if not objection(checkpoint, name)]
        remedy = f"Use --layout {able[0]}." if able else "Neither Neuron library runs that; choose a model without it."
        raise UnsupportedError(f"{checkpoint.name}: {cause}.", remedy)
    return LAYOUTS[settings.layout].plan(checkpoint, settings, storage_of(checkpoint.config, settings))


def objection(checkpoint: Checkpoint, name: str) -> str | None:
    """Why a layout's library cannot run this model, whatever the settings."""
    layout, model = LAYOUTS[name], checkpoint.architecture
    if model.family not in layout.families:
        return f"the {name} layout ({layout.library}) takes {', '.join(layout.families)}, but not {model.family}"
    if field := ignored_field(checkpoint.config, layout.assumed(model)):
        return f"config.json has {field}, which {layout.library} would ignore or fail on in a {model.family} model"
    return None


def storage_of(config: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """The settings that decide stored bytes, without any that is off or has no effect. Refuses what we cannot do."""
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
