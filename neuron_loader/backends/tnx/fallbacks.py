"""What makes transformers-neuronx's graphs lighter to compile, in the order in which it is tried."""

from dataclasses import replace

from neuron_loader.compiling.fallbacks import LEAST_OPTIMISED, ONE_PROCESS, Fallback

ONE_LAYER = Fallback(
    "--unroll 1 --context-unroll 1",
    "launches a graph for each layer rather than one for the model, at a cost in speed that nobody has measured",
    lambda settings: replace(settings, unroll=settings.unroll or 1, context_unroll=settings.context_unroll or 1),
)
FALLBACKS = (LEAST_OPTIMISED, ONE_LAYER, ONE_PROCESS)
