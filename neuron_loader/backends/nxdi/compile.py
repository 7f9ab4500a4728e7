"""Compiles for NxD Inference, from the config alone.

The cache keeps model.pt, which holds every graph and no weights. A set of graphs is the folder that NxDI and vLLM
load: that file, NxDI's neuron_config.json, the list of weights that the graphs take, and a link to the rank files.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from neuron_loader.backends.nxdi import child
from neuron_loader.backends.nxdi.application import keywords_for
from neuron_loader.backends.nxdi.remote_commands import compile_elsewhere
from neuron_loader.backends.nxdi.signature import WEIGHTS, check_rank_files, write_signature
from neuron_loader.compiling.compiler import compiler_options
from neuron_loader.compiling.sets import Compiled, CompiledGraph, Request, can_add_sets, set_name, sets_dir
from neuron_loader.compiling.supervisor import Job, call_watched
from neuron_loader.errors import ResourceError
from neuron_loader.paths import graphs_dir, key_of
from neuron_loader.store.entries import Entry, Usage, link_or_copy, obtain

MODEL = "model.pt"

# Fields that never reach a graph, and that a fine-tune often changes.
_NOT_IN_GRAPHS = {
    "_name_or_path",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}
_VARIABLES_IN_GRAPHS = ("DISABLE_NUMERIC_CC_TOKEN", "NEURON_CC_FLAGS", "NEURON_LOGICAL_NC_CONFIG")


def compile_graphs(request: Request) -> Compiled:
    """The folder's set of graphs for these settings, made now if it is not there."""
    folder, settings = request.folder, request.settings
    facts = _graph_facts(request)
    set_facts = {"settings": settings.to_json(), "graphs": key_of(facts)}
    if (sets_dir(folder) / key_of(set_facts)).exists() or can_add_sets(folder):
        root, weights = sets_dir(folder), Path("../..", WEIGHTS)
    else:
        root, weights = graphs_dir(), folder.path / WEIGHTS
        set_facts |= {"folder": str(folder.path), "weights": folder.manifest.key}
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


def _graph_facts(request: Request) -> dict[str, Any]:
    """Everything that decides model.pt."""
    settings = request.settings
    return {
        "model": {name: value for name, value in request.folder.config.items() if name not in _NOT_IN_GRAPHS},
        "neuron_config": keywords_for(request.folder, settings),
        "target": compiler_options(settings)["target"],
        "compiler_flags": settings.compiler_flags,
        "environment": {name: os.environ[name] for name in _VARIABLES_IN_GRAPHS if name in os.environ},
        "versions": dict(request.toolchain.versions),
    }


def _name(request: Request) -> str:
    settings = request.settings
    return f"nxdi-{request.folder.config['model_type']}-seqlen{settings.max_model_len}-batch{settings.max_num_seqs}"


@contextmanager
def _cached_model(request: Request, facts: dict[str, Any]) -> Iterator[Entry]:
    name = _name(request)

    def build(new: Path, scratch: Path) -> Usage:
        request.announce_miss(name, facts)
        # The child sees only what the key covers.
        (scratch / "config.json").write_text(json.dumps(facts["model"]))
        arguments = scratch, facts["neuron_config"], facts["compiler_flags"], scratch / "compiled"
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
        "PATH": os.pathsep.join([str(request.toolchain.compiler.parent), os.environ.get("PATH", os.defpath)]),
        # Without this the SDK asks the device which chip it is, and there may be none.
        "NEURON_PLATFORM_TARGET_OVERRIDE": target,
    }
    return Job(title, scratch, request.memory, environment, request.progress)
