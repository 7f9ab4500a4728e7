"""Turns one graph into a NEFF, through the cache.

We run neuronx-cc ourselves rather than through the SDK's wrapper, so the locks and remembered failures in the SDK's
own cache cannot stop us, and no Python with torch in it takes memory beside the compiler.
"""

import hashlib
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from neuron_loader.compiling.sets import Request
from neuron_loader.compiling.supervisor import Job, run_watched
from neuron_loader.compiling.toolchain import COMPILER, TNX
from neuron_loader.errors import InputError, NeuronLoaderError
from neuron_loader.events import note
from neuron_loader.paths import graphs_dir, key_of
from neuron_loader.settings import Settings
from neuron_loader.store.entries import Entry, Usage, obtain
from neuron_loader.units import format_duration, format_size

NEFF = "graph.neff"

_DEFAULT_TARGET = "trn1"  # what transformers-neuronx asks for on Inferentia2 as well
_DEFAULT_FLAGS = ("--model-type=transformer", "--auto-cast=none")
# NEURON_CC_FLAGS may hold these for the SDK's wrapper, and the compiler rejects them. True if one takes a value.
_WRAPPER_FLAGS = {"--cache_dir": True, "--log_level": True, "--no_cache": False, "--retry_failed_compilation": False}
_MODEL_FIELDS = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size", "rope_theta", "rope_scaling")


@dataclass(frozen=True)
class Graph:
    name: str
    hlo: bytes
    flags: tuple[str, ...]
    """Those that the library adds for this graph."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.hlo).hexdigest()

    @property
    def file_name(self) -> str:
        """The name that the library's own `load` looks for."""
        return f"{self.digest[:20]}.neff"


def compiler_options(settings: Settings) -> dict[str, Any]:
    """The target and flags for every graph: NEURON_CC_FLAGS, then the settings', then the library's defaults."""
    flags, target = [], None
    text = f"{os.environ.get('NEURON_CC_FLAGS', '')} {settings.compiler_flags}"
    try:
        words = iter(shlex.split(text))
    except ValueError as error:
        raise InputError(
            f"--compiler-flags or NEURON_CC_FLAGS: {error} in {text.strip()!r}.", "Quote it as for a shell."
        ) from error
    for word in words:
        name, equals, value = word.partition("=")
        if name == "--target":
            target = value if equals else next(words, None)
        elif name not in _WRAPPER_FLAGS:
            flags.append(word)
        elif _WRAPPER_FLAGS[name] and not equals:
            next(words, None)
    given = {flag.partition("=")[0] for flag in flags}
    flags += [flag for flag in _DEFAULT_FLAGS if flag.partition("=")[0] not in given]
    return {"target": settings.target or target or _DEFAULT_TARGET, "flags": flags}


def graph_facts(graph: Graph, request: Request) -> dict[str, Any]:
    """All that a NEFF depends on. Weights are inputs of the graph, so a fine-tune has the same."""
    options = compiler_options(request.settings)
    return {
        "graph": graph.digest[:32],
        "flags": shlex.join([*options["flags"], *graph.flags]),
        "target": options["target"],
        "compiler": request.toolchain.versions[COMPILER],
    }


def _made_for(graph: Graph, request: Request) -> dict[str, Any]:
    """What usually lies behind a change in a graph."""
    settings = {name: getattr(request.settings, name) for name in ("tp", "dtype", "quantize", "neuron_config")}
    model = {name: value for name, value in request.folder.config.items() if name in _MODEL_FIELDS}
    return {"name": graph.name, **settings, **model, TNX: request.toolchain.versions.get(TNX)}


@contextmanager
def cached_neff(graph: Graph, request: Request) -> Iterator[Entry]:
    """The cache's entry for `graph`, compiled now if there is none."""
    facts, made_for = graph_facts(graph, request), _made_for(graph, request)
    if request.cached_only and not (graphs_dir() / key_of(facts)).exists():
        request.announce_miss(graph.name, facts, made_for)  # before taking a lock, as the cache may be read-only

    def build(out: Path, scratch: Path) -> Usage:
        request.announce_miss(graph.name, facts, made_for)
        (scratch / "graph.hlo.pb").write_bytes(graph.hlo)
        command = [str(request.toolchain.compiler), "compile", "--framework=XLA", f"--target={facts['target']}"]
        command += [str(scratch / "graph.hlo.pb"), f"--output={scratch / NEFF}", *shlex.split(facts["flags"])]
        usage = run_watched(command, Job(f"Compiling {graph.name}", scratch, request.memory, {}, request.progress))
        if not (scratch / NEFF).is_file() or not (scratch / NEFF).stat().st_size:
            raise NeuronLoaderError(
                f"{COMPILER} reported success for {graph.name}, but wrote no NEFF.",
                "Check that --compiler-flags and NEURON_CC_FLAGS do not move its output, and that the disk has room.",
            )
        (scratch / NEFF).rename(out / NEFF)
        took = f"{format_duration(usage.seconds)} and {format_size(usage.peak_memory)}"
        note(request.progress, f"Compiled {graph.name} in {took}.")
        return usage

    with obtain(graphs_dir(), graph.name, facts, build, request.progress, made_for) as entry:
        yield entry
