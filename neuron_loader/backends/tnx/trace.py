"""The graphs of a transformers-neuronx model, as plain data, from its config alone."""

from collections.abc import Mapping
from typing import Any

from neuron_loader.compiling.compiler import Graph
from neuron_loader.settings import Settings


def trace(config: Mapping[str, Any], settings: Settings) -> list[Graph]:
    """Imports torch, so `compile` calls it in a child that is gone before the compiler starts."""
    from neuron_loader.backends.tnx.blueprint import plan_model

    return [graph for graph, _ in graphs_of(plan_model(config, settings))]


def graphs_of(model: Any) -> list[tuple[Graph, Any]]:
    """Each graph of a planned model, with the library's kernel that will run it."""
    pairs = []
    for kernel in model._get_all_kernels():
        repetitions = getattr(kernel, "num_exec_repetition", None)  # from 0.12 on
        flags = (f"--execute-repetition={repetitions}",) if repetitions else ()
        graph = Graph(kernel.tag or kernel.hlo_module.name, kernel.hlo_module.SerializeToString(), flags)
        pairs.append((graph, kernel))
    return pairs
