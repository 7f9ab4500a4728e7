"""Compiles for NxD Inference, from the config alone.

The cache keeps model.pt, which holds every graph and no weights. A set of graphs is the folder that NxDI and vLLM
load: that file, NxDI's neuron_config.json, the list of weights that the graphs take, and a link to the rank files.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from neuron_loader.backends.nxdi import child
from neuron_loader.backends.nxdi.keys import earlier_facts, graph_facts
from neuron_loader.backends.nxdi.mends import mends
from neuron_loader.backends.nxdi.remote_commands import compile_elsewhere
from neuron_loader.backends.nxdi.signature import WEIGHTS, check_rank_files, write_signature
from neuron_loader.compiling.sets import Compiled, CompiledGraph, Request, can_add_sets, set_name, sets_dir
from neuron_loader.compiling.supervisor import Job, call_watched
from neuron_loader.errors import ResourceError
from neuron_loader.paths import graphs_dir, key_of
from neuron_loader.store.entries import Entry, Usage, link_or_copy, obtain

MODEL = "model.pt"


def compile_graphs(request: Request) -> Compiled:
    """The folder's set of graphs for these settings, made now if it is not there."""
    folder, settings = request.folder, request.settings
    current = graph_facts(request)
    facts = next((each for each in (current, *earlier_facts(request)) if _is_compiled(request, each)), current)
    root, set_facts = _place_of_set(request, facts)
    weights = Path("../..", WEIGHTS) if root == sets_dir(folder) else folder.path / WEIGHTS
    graph = CompiledGraph(_name(request), cached=True)

    def build(new: Path, scratch: Path) -> None:
        nonlocal graph
        job = _job(request, "Configuring NxD Inference", scratch, facts["target"])
        signature, _ = call_watched(child.describe, (folder.path, facts["neuron_config"], new), job)
        check_rank_files(folder.path, settings, signature)
        write_signature(new, signature)
        with _cached_model(request, facts) as entry:
            link_or_copy(entry.path / MODEL, new / MODEL)
            graph = CompiledGraph.of(entry)
        (new / WEIGHTS).symlink_to(weights)

    with obtain(root, set_name(settings), set_facts, build, request.progress) as graphs:
        if not (graphs.path / WEIGHTS).exists():  # a copy through a store that has no links, such as S3
            (graphs.path / WEIGHTS).symlink_to(weights)
        return Compiled(graphs.path, settings, [graph])


def _place_of_set(request: Request, facts: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
    """Where the set that holds this model.pt belongs, and its own facts."""
    folder, settings = request.folder, request.settings
    set_facts = {"settings": settings.to_json(), "graphs": key_of(facts)}
    if "pad_token_id" in (mended := mends(folder.config, settings.max_model_len)):
        set_facts["pad_token_id"] = mended["pad_token_id"]  # it is in neuron_config.json, and in no graph
    if (sets_dir(folder) / key_of(set_facts)).exists() or can_add_sets(folder):
        return sets_dir(folder), set_facts
    return graphs_dir(), set_facts | {"folder": str(folder.path), "weights": folder.manifest.key}


def _is_compiled(request: Request, facts: dict[str, Any]) -> bool:
    root, set_facts = _place_of_set(request, facts)
    return (root / key_of(set_facts)).exists() or (graphs_dir() / key_of(facts)).exists()


def _name(request: Request) -> str:
    settings = request.settings
    return f"nxdi-{request.folder.config['model_type']}-seqlen{settings.max_model_len}-batch{settings.max_num_seqs}"


@contextmanager
def _cached_model(request: Request, facts: dict[str, Any]) -> Iterator[Entry]:
    name = _name(request)

    def build(new: Path, scratch: Path) -> Usage:
        request.announce_miss(name, facts)
        # Not `facts`, which may be an earlier release's for an entry that turned out to be damaged.
        arguments = name, graph_facts(request), graphs_dir(), scratch / "compiled"
        job = _job(request, f"Compiling {name}", scratch, facts["target"])
        try:
            _, usage = call_watched(child.compile_model, arguments, job)
        except ResourceError as error:
            raise ResourceError(error.message, compile_elsewhere(request)) from error
        (scratch / "compiled" / MODEL).rename(new / MODEL)
        return usage

    with obtain(graphs_dir(), name, facts, build, request.progress) as entry:
        yield entry


def _job(request: Request, title: str, scratch: Path, target: str) -> Job:
    environment = {
        # NxD deletes its work folder before it starts, and by default every process on the host shares one.
        "BASE_COMPILE_WORK_DIR": str(scratch / "nxd"),
        # The SDK's own cache remembers failures, and would hold a stopped compile against the next try.
        "NEURON_COMPILE_CACHE_URL": str(scratch / "sdk-cache"),
        # These are among each graph's flags already. Left here, a --cache_dir or a second -O would overrule ours.
        "NEURON_CC_FLAGS": "",
        # The SDK's default. With 0, which its guides offer for another fault, experts' sums over the ranks are lost.
        "XLA_DISABLE_FUNCTIONALIZATION": "1",
        "PATH": os.pathsep.join([str(request.toolchain.compiler.parent), os.environ.get("PATH", os.defpath)]),
        # Without this the SDK asks the device which chip it is, and there may be none.
        "NEURON_PLATFORM_TARGET_OVERRIDE": target,
    }
    return Job(title, scratch, request.memory, environment, request.progress)
