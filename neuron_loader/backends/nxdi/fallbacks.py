"""What makes NxD Inference's graphs lighter to compile, in the order in which it is tried."""

from dataclasses import replace

from neuron_loader.compiling.fallbacks import LEAST_OPTIMISED, ONE_PROCESS, Fallback
from neuron_loader.families.config import Architecture

_ALWAYS_AT_O1 = ("qwen2", "mixtral")

LAYER_MARKERS = Fallback(
    """--neuron-config '{"layer_boundary_markers": true}'""",
    "has the compiler take a layer at a time, at a cost in speed that nobody has measured",
    lambda settings: replace(settings, neuron_config={"layer_boundary_markers": True, **settings.neuron_config}),
)


def fallbacks(model: Architecture) -> tuple[Fallback, ...]:
    rest = ONE_PROCESS, LAYER_MARKERS
    return rest if model.family in _ALWAYS_AT_O1 else (LEAST_OPTIMISED, *rest)
