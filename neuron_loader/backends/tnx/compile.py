"""Traces a transformers-neuronx model from its config, and gathers its NEFFs into a set inside the prepared folder."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from neuron_loader.backends.graph_patches import patch_fields
from neuron_loader.backends.refusals import Case
from neuron_loader.backends.tnx.patches import GRAPH_PATCHES
from neuron_loader.compiling.compiler import NEFF, Graph, cached_neff, compile_missing, graph_context, graph_key_fields
from neuron_loader.compiling.fallbacks import LEAST_OPTIMISED, ONE_PROCESS, Fallback
from neuron_loader.compiling.flags import HLO_OPTIONS, compiler_options
from neuron_loader.compiling.sets import (
    Compiled,
    CompiledGraph,
    Request,
    adopt,
    find_graph,
    list_sets,
    set_name,
    sets_dir,
)
from neuron_loader.compiling.supervisor import Job, call_watched
from neuron_loader.errors import NeuronLoaderError
from neuron_loader.events import note
from neuron_loader.options.settings import Settings
from neuron_loader.paths import key_of
from neuron_loader.store.cache.entries import Entry, check_entry, link_or_copy, obtain
from neuron_loader.store.remote.mirror import fetch_set

ONE_LAYER = Fallback(
    "--unroll 1 --context-unroll 1",
    "launches a graph for each layer rather than one for the model, at a cost in speed that nobody has measured",
    lambda settings: replace(settings, unroll=settings.unroll or 1, context_unroll=settings.context_unroll or 1),
)
FALLBACKS = (LEAST_OPTIMISED, ONE_LAYER, ONE_PROCESS)


_VARIABLES_IN_GRAPHS = ("NEURON_INTERNAL_", "NEURON_VOCAB_PAD_DIVISOR", "NEURON_LOCAL_TP", "NEURON_PP_STAGES")
# Trn1 and Trn2 have another kind of fp8, and the compiler stops with NCC_EVRF051 unless told to take one for the other.
_FP8_FLAG = f"{HLO_OPTIONS}=--experimental-unsafe-fp8e4m3fn-as-fp8e4m3"


class Neff(NamedTuple):
    """One compiled graph, and where it was found."""

    path: Path
    key: str
    """Of its entry in the cache."""
    origin: CompiledGraph


def compile_graphs(request: Request) -> Compiled:
    """Return the set for this request. If the folder already has it, nothing is even traced."""
    fetch_own_set(request)
    for entry in _own_sets(request):
        with suppress(NeuronLoaderError):  # damaged, so it is made again below
            graphs = check_entry(entry.path).facts["graphs"].values()
            return Compiled(entry.path, request.settings, [CompiledGraph(g["name"], cached=True) for g in graphs])
    note(request.progress, "Tracing the model's graphs, with no weights.")
    with tempfile.TemporaryDirectory(prefix="neuron-loader-") as scratch:
        job = Job("Tracing", Path(scratch), request.memory, {}, request.progress)
        graphs, _ = call_watched(trace, (request.folder.config, request.settings), job)
    with gathered(graphs, request) as neffs:
        return publish_set(neffs, request)


def fetch_own_set(request: Request) -> None:
    """Give a mirror the files of the set that was made for just this request, if its folder has one."""
    for entry in _own_sets(request):
        fetch_set(request.folder, entry.path.name, request.progress)


def _own_sets(request: Request) -> list[Entry]:
    sets = list_sets(request.folder)
    return [entry for entry in sets if entry.facts == _set_key_fields(request, entry.facts.get("graphs"))]


@contextmanager
def gathered(graphs: Sequence[Graph], request: Request) -> Iterator[dict[str, Neff]]:
    """Yield a checked NEFF for each graph, by file name: from a folder's sets, else the cache, else the compiler."""
    distinct = {graph.file_name: graph for graph in graphs}
    keys = {name: key_of(graph_key_fields(graph, request)) for name, graph in distinct.items()}
    paths = {
        name: find_graph(request.folder, name, graph_key_fields(graph, request)) for name, graph in distinct.items()
    }
    usages = compile_missing([graph for name, graph in distinct.items() if not paths[name]], request)
    neffs = {}
    with ExitStack() as held:
        for name, graph in distinct.items():
            if path := paths[name]:
                adopt(path, NEFF, graph.name, graph_key_fields(graph, request), graph_context(graph, request))
                neffs[name] = Neff(path, keys[name], CompiledGraph(graph.name, cached=True))
            else:
                entry = held.enter_context(cached_neff(graph, request))
                origin = CompiledGraph.taking(graph.name, entry.usage if entry.built_now else usages.get(name))
                neffs[name] = Neff(entry.path / NEFF, keys[name], origin)
        yield neffs


def publish_set(neffs: Mapping[str, Neff], request: Request) -> Compiled:
    """Store these NEFFs as the folder's set for the request, and return it."""

    def build(out: Path, _: Path) -> None:
        for name, neff in neffs.items():
            link_or_copy(neff.path, out / name)

    key_fields = _set_key_fields(
        request, {name: {"name": neff.origin.name, "key": neff.key} for name, neff in neffs.items()}
    )
    with obtain(sets_dir(request.folder), set_name(request.settings), key_fields, build, request.progress) as entry:
        return Compiled(entry.path, request.settings, [neff.origin for neff in neffs.values()])


def _set_key_fields(request: Request, graphs: object) -> Any:
    key_fields = {
        "settings": request.settings.to_json(),
        "compiler": compiler_options(request.settings),
        "versions": request.toolchain.versions,
        "environment": {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES_IN_GRAPHS)},
        "graphs": graphs,
        **patch_fields(GRAPH_PATCHES, Case.of(request.folder.config, request.settings)),
    }
    return json.loads(json.dumps(key_fields))  # as they will be when read back


def trace(config: Mapping[str, Any], settings: Settings) -> list[Graph]:
    """Return a model's graphs, from its config alone.

    Imports torch, so `compile` calls it in a child that is gone before the compiler starts.
    """
    from neuron_loader.backends.tnx.blueprint import plan_model

    return [graph for graph, _ in graphs_of(plan_model(config, settings))]


def graphs_of(model: Any) -> list[tuple[Graph, Any]]:
    """Return each graph of a planned model, with the library's kernel that will run it."""
    schemes = (getattr(model.neuron_config, name, None) for name in ("quant", "kv_cache_quant"))
    in_fp8 = any(scheme and scheme.quant_dtype == "f8e4m3fn" for scheme in schemes)
    pairs = []
    for kernel in model._get_all_kernels():
        flags = []
        if repetitions := getattr(kernel, "num_exec_repetition", None):  # from 0.12 on
            flags.append(f"--execute-repetition={repetitions}")
        if in_fp8:
            flags.append(_FP8_FLAG)
        graph = Graph(kernel.tag or kernel.hlo_module.name, kernel.hlo_module.SerializeToString(), tuple(flags))
        pairs.append((graph, kernel))
    return pairs
