"""Gathers the NEFFs of a transformers-neuronx model into a set inside its prepared folder."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from neuron_loader.backends.tnx.trace import trace
from neuron_loader.compiling.compiler import NEFF, Graph, cached_neff, compiler_options, graph_facts
from neuron_loader.compiling.sets import Compiled, CompiledGraph, Request, set_name, sets_dir
from neuron_loader.compiling.supervisor import Job, call_watched
from neuron_loader.errors import NeuronLoaderError
from neuron_loader.events import note
from neuron_loader.paths import key_of
from neuron_loader.store.entries import check_entry, file_record, link_or_copy, list_entries, obtain

_VARIABLES_IN_GRAPHS = ("NEURON_INTERNAL_", "NEURON_VOCAB_PAD_DIVISOR", "NEURON_LOCAL_TP", "NEURON_PP_STAGES")


class Neff(NamedTuple):
    path: Path
    key: str
    """Of its entry in the cache."""
    origin: CompiledGraph


def compile_graphs(request: Request) -> Compiled:
    """The set for this request. If the folder already has it, nothing is even traced."""
    for entry in list_entries(sets_dir(request.folder)):
        if entry.facts == _set_facts(request, entry.facts.get("graphs")):
            with suppress(NeuronLoaderError):  # damaged, so it is made again below
                graphs = check_entry(entry.path).facts["graphs"].values()
                return Compiled(entry.path, request.settings, [CompiledGraph(g["name"], cached=True) for g in graphs])
    note(request.progress, "Tracing the model's graphs, with no weights.")
    with tempfile.TemporaryDirectory(prefix="neuron-loader-") as scratch:
        job = Job("Tracing", Path(scratch), request.memory, {}, request.progress)
        graphs, _ = call_watched(trace, (request.folder.config, request.settings), job)
    with gathered(graphs, request) as neffs:
        return publish_set(neffs, request)


@contextmanager
def gathered(graphs: Sequence[Graph], request: Request) -> Iterator[dict[str, Neff]]:
    """A checked NEFF for each graph, by file name: from the folder's own sets, else the cache, else the compiler."""
    neffs = {}
    with ExitStack() as held:
        for graph in {graph.file_name: graph for graph in graphs}.values():
            key = key_of(graph_facts(graph, request))
            if path := _in_folder(graph, key, request):
                neffs[graph.file_name] = Neff(path, key, CompiledGraph(graph.name, cached=True))
            else:
                entry = held.enter_context(cached_neff(graph, request))
                neffs[graph.file_name] = Neff(entry.path / NEFF, key, CompiledGraph.of(entry))
        yield neffs


def publish_set(neffs: Mapping[str, Neff], request: Request) -> Compiled:
    def build(out: Path, _: Path) -> None:
        for name, neff in neffs.items():
            link_or_copy(neff.path, out / name)

    facts = _set_facts(request, {name: {"name": neff.origin.name, "key": neff.key} for name, neff in neffs.items()})
    with obtain(sets_dir(request.folder), set_name(request.settings), facts, build, request.progress) as entry:
        return Compiled(entry.path, request.settings, [neff.origin for neff in neffs.values()])


def _set_facts(request: Request, graphs: object) -> Any:
    facts = {
        "settings": request.settings.to_json(),
        "compiler": compiler_options(request.settings),
        "versions": request.toolchain.versions,
        "environment": {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES_IN_GRAPHS)},
        "graphs": graphs,
    }
    return json.loads(json.dumps(facts))  # as they will be when read back


def _in_folder(graph: Graph, key: str, request: Request) -> Path | None:
    """A folder that was compiled elsewhere needs no cache here."""
    for entry in list_entries(sets_dir(request.folder)):
        path = entry.path / graph.file_name
        if entry.facts["graphs"].get(graph.file_name, {}).get("key") == key:
            with suppress(FileNotFoundError):
                if file_record(path) == entry.files.get(graph.file_name):
                    return path
    return None
