"""Compiles for a library on top of NxD, from the config alone.

The cache keeps model.pt, which holds every graph and no weights. A set of graphs is the folder that the library
loads: that file, its neuron_config.json, the list of weights that the graphs take, and a link to the rank files.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from neuron_loader.backends.nxd.signature import Signature, write_signature
from neuron_loader.backends.nxd.tracing import ORDINARY_PAGES, layout_graph_with, set_keyed_variables
from neuron_loader.checkpoint.draft import DRAFT
from neuron_loader.compiling.cluster import connected
from neuron_loader.compiling.flags import OVERRIDE, platform_of
from neuron_loader.compiling.parallel import (
    UNMEASURED,
    SlotLimits,
    call_with_slots,
    clear_scratch,
    has_started_a_compiler,
)
from neuron_loader.compiling.sets import (
    Compiled,
    CompiledGraph,
    Request,
    adopt,
    can_add_sets,
    find_graph,
    is_compiled,
    set_name,
    sets_dir,
)
from neuron_loader.compiling.supervisor import CompilerError, CompilerMemoryError, Job, call_watched
from neuron_loader.compiling.toolchain import Toolchain
from neuron_loader.errors import ResourceError
from neuron_loader.events import note
from neuron_loader.options.settings import Settings
from neuron_loader.paths import graphs_dir, key_of
from neuron_loader.store.cache.entries import Entry, Usage, link_or_copy, obtain
from neuron_loader.store.disk.links import link_to_folder
from neuron_loader.store.formats.manifest import CONFIG, Folder
from neuron_loader.store.remote.mirror import fetch_set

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

KeyFields = dict[str, Any]
CompileModel = Callable[[str, KeyFields, Path, Path, SlotLimits], None]


class Tracer(NamedTuple):
    """A library's own part in compiling."""

    library: str
    key_fields: Callable[[Request], list[KeyFields]]
    """Gives the cache-key fields of model.pt, and then those under which earlier releases kept the same file."""
    describe: Callable[[Path, KeyFields, Path], Signature]
    """In a child: from a config's folder and keywords, write neuron_config.json into a new set."""
    compile_model: CompileModel
    """In a child: from a name, the key fields and the cache, write model.pt into a new folder."""
    check_rank_files: Callable[[Folder, Settings, Signature], None]
    set_key_fields: Callable[[Request], KeyFields] = lambda request: {}
    """What a set depends on, besides its settings and its model.pt."""
    draft: "Tracer | None" = None
    """For a second model, whose files go into the set's subfolder `DRAFT`."""


def in_graphs(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a config that can reach a graph."""
    return {name: value for name, value in config.items() if name not in _NOT_IN_GRAPHS}


def compile_graphs(request: Request, tracer: Tracer) -> Compiled:
    """Return the folder's set of graphs for these settings, made now if it is not there."""
    folder, settings = request.folder, request.settings
    candidates = tracer.key_fields(request)
    key_fields = next((each for each in candidates if _is_compiled(request, tracer, each)), candidates[0])
    root, set_key_fields = _place_of_set(request, tracer, key_fields)
    models = {"": (tracer, key_fields)} | (
        {DRAFT: (tracer.draft, tracer.draft.key_fields(request)[0])} if tracer.draft else {}
    )
    made = {
        place: CompiledGraph(_name(request, its_key_fields), cached=True)
        for place, (_, its_key_fields) in models.items()
    }

    def build(new: Path, scratch: Path) -> None:
        _describe(request, tracer, key_fields, folder.path, new, scratch)
        if DRAFT in models:
            (draft, draft_key_fields), out = models[DRAFT], new / DRAFT
            out.mkdir()
            (out / CONFIG).write_text(json.dumps(draft_key_fields["model"]))
            _describe(request, draft, draft_key_fields, out, out, scratch)
        for place, (its_tracer, its_key_fields) in models.items():
            if nearby := find_graph(request.folder, MODEL, its_key_fields):
                link_or_copy(nearby, new / place / MODEL)
                continue
            with _cached_model(request, its_tracer, its_key_fields) as entry:
                link_or_copy(entry.path / MODEL, new / place / MODEL)
                made[place] = CompiledGraph.of(entry)

    fetch_set(folder, key_of(set_key_fields), request.progress)
    with obtain(root, set_name(settings), set_key_fields, build, request.progress) as graphs:
        link_to_folder(folder, graphs.path)
        for place, (_, its_key_fields) in models.items():
            adopt(graphs.path / place / MODEL, MODEL, _name(request, its_key_fields), its_key_fields, {})
        return Compiled(graphs.path, settings, list(made.values()))


def _describe(
    request: Request, tracer: Tracer, key_fields: KeyFields, config_folder: Path, out: Path, scratch: Path
) -> None:
    """Write what the library makes of the config into `out`, and check the rank files against that."""
    job = Job(f"Configuring {tracer.library}", scratch, request.memory, progress=request.progress)
    job = _for_nxd(job, request.toolchain, key_fields["target"])
    signature, _ = call_watched(tracer.describe, (config_folder, key_fields["neuron_config"], out), job)
    tracer.check_rank_files(request.folder, request.settings, signature)
    write_signature(out, signature)


def _place_of_set(request: Request, tracer: Tracer, key_fields: KeyFields) -> tuple[Path, KeyFields]:
    """Return where the set that holds this model.pt belongs, and the set's own cache-key fields."""
    folder, settings = request.folder, request.settings
    set_key_fields = {"settings": settings.to_json(), "graphs": key_of(key_fields)} | tracer.set_key_fields(request)
    if (sets_dir(folder) / key_of(set_key_fields)).exists() or can_add_sets(folder):
        return sets_dir(folder), set_key_fields
    return graphs_dir(), set_key_fields | {"folder": str(folder.path), "weights": folder.manifest.key}


def _is_compiled(request: Request, tracer: Tracer, key_fields: KeyFields) -> bool:
    root, set_key_fields = _place_of_set(request, tracer, key_fields)
    return (root / key_of(set_key_fields)).exists() or is_compiled(request.folder, MODEL, key_fields)


def _name(request: Request, key_fields: KeyFields) -> str:
    settings, family = request.settings, key_fields["model"]["model_type"]
    return f"{settings.layout}-{family}-seqlen{settings.max_model_len}-batch{settings.max_num_seqs}"


@contextmanager
def _cached_model(request: Request, tracer: Tracer, key_fields: KeyFields) -> Iterator[Entry]:
    name = _name(request, key_fields)

    def build(new: Path, scratch: Path) -> Usage:
        request.announce_miss(name, key_fields)
        # Not `key_fields`, which may be an earlier release's for an entry that turned out to be damaged.
        current = tracer.key_fields(request)[0]
        arguments = tracer.compile_model, name, current
        job = Job(f"Compiling {name}", scratch, request.memory, progress=request.progress, compiles=True)
        if request.ray:
            with connected(request.ray, current["versions"], request.progress) as cluster:
                usage = cluster.run(trace_and_compile, arguments, job, MODEL, 2 * UNMEASURED)
        else:
            usage = trace_and_compile(job, request.toolchain, *arguments)
        (scratch / MODEL).rename(new / MODEL)
        return usage

    with obtain(graphs_dir(), name, key_fields, build, request.progress) as entry:
        yield entry


def trace_and_compile(
    job: Job, toolchain: Toolchain, compile_model: CompileModel, name: str, key_fields: KeyFields
) -> Usage:
    """Make model.pt in the job's scratch folder. It takes plain data, so that it can run on a Ray worker."""
    arguments = compile_model, name, key_fields, graphs_dir(), job.scratch / "compiled"
    job = _for_nxd(job, toolchain, key_fields["target"])
    try:
        usage = call_with_slots(_compile_in_child, arguments, job)
    except CompilerError as error:
        if has_started_a_compiler(job):
            raise
        usage = _trace_with_ordinary_pages(arguments, job, error)
    (job.scratch / "compiled" / MODEL).rename(job.scratch / MODEL)
    return usage


def _trace_with_ordinary_pages(arguments: tuple[Any, ...], job: Job, refusal: CompilerError) -> Usage:
    """Try again after tracing failed. The SDK's tracer is closed, and may not take tensors on untouched pages."""
    note(job.progress, f"{refusal.message}\nTracing again with ordinary tensors, which takes more memory.")
    clear_scratch(job)
    job = replace(job, environment={**job.environment, ORDINARY_PAGES: "1"})
    try:
        return call_with_slots(_compile_in_child, arguments, job)
    except CompilerMemoryError as error:
        if has_started_a_compiler(job):
            raise
        # No fallback lightens tracing, and the first failure may be the real one.
        raise ResourceError(f"{refusal.message}\nWith ordinary tensors: {error.message}", error.remedy) from error


def _compile_in_child(
    compile_model: CompileModel, name: str, key_fields: KeyFields, cache: Path, out: Path, limits: SlotLimits
) -> None:
    set_keyed_variables(key_fields["environment"])  # before the SDK is imported
    with layout_graph_with(key_fields["compiler_flags"]):
        compile_model(name, key_fields, cache, out, limits)


def _for_nxd(job: Job, toolchain: Toolchain, target: str) -> Job:
    environment = {
        # NxD deletes its work folder before it starts, and by default every process on the host shares one.
        "BASE_COMPILE_WORK_DIR": str(job.scratch / "nxd"),
        # The SDK's own cache remembers failures, and would hold a stopped compile against the next try.
        "NEURON_COMPILE_CACHE_URL": str(job.scratch / "sdk-cache"),
        # These are among each graph's flags already. Left here, a --cache_dir or a second -O would overrule ours.
        "NEURON_CC_FLAGS": "",
        # The SDK's default. With 0, which its guides offer for another fault, experts' sums over the ranks are lost.
        "XLA_DISABLE_FUNCTIONALIZATION": "1",
        "PATH": os.pathsep.join([str(toolchain.compiler.parent), os.environ.get("PATH", os.defpath)]),
        # Without this the SDK asks the device which chip it is, and there may be none.
        OVERRIDE: platform_of(target),
    }
    return replace(job, environment=environment)
