"""A prepared folder's sets of compiled graphs, one under `graphs/` for each choice of shapes."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from neuron_loader.compiling.misses import explain_miss
from neuron_loader.compiling.toolchain import Toolchain
from neuron_loader.errors import NeuronLoaderError
from neuron_loader.events import Progress, logger, note
from neuron_loader.options.settings import Settings
from neuron_loader.paths import graphs_dir, key_of, weights_dir
from neuron_loader.store.cache.entries import Entry, Usage, file_record, link_or_copy, list_entries, obtain
from neuron_loader.store.formats.manifest import GRAPHS, Folder
from neuron_loader.store.remote.mirror import fetch_set, is_unfetched

SHAPE_OPTIONS = ("max_model_len", "max_num_seqs", "prompt_buckets", "token_buckets", "for_vllm")
_MODEL_FIELDS = ("model_type", "hidden_size", "num_hidden_layers", "vocab_size", "rope_theta", "rope_scaling")


class NotCompiledError(NeuronLoaderError):
    """A graph is missing, and compiling was turned off."""


class CompileOptions(NamedTuple):
    """Whether and where missing graphs may be compiled, as the caller gave it."""

    compile_memory: str | int | None = None
    cached_only: bool = False
    no_fallback: bool = False
    ray: str | None = None


@dataclass(frozen=True)
class Request:
    """A call for a folder's graphs, with its compile options checked and its toolchain found."""

    folder: Folder
    settings: Settings
    toolchain: Toolchain
    memory: int | None = None
    cached_only: bool = False
    progress: Progress | None = None
    ray: str | None = None
    """The address of a cluster that is to run the compilers."""
    no_fallback: bool = False
    fallbacks: tuple[str, ...] = ()
    """Those that `settings` already include."""

    @property
    def model_fields(self) -> dict[str, Any]:
        """What tells one model's graphs from another's, and is the same for a fine-tune."""
        return {name: value for name, value in self.folder.config.items() if name in _MODEL_FIELDS}

    def announce_miss(self, name: str, key_fields: dict[str, Any], made_for: dict[str, Any] | None = None) -> None:
        """Say why `name` has to be compiled, or refuse to."""
        miss = f"{name} is not in the cache: {explain_miss(graphs_dir(), name, key_fields, made_for)}."
        if self.cached_only:
            raise NotCompiledError(
                f"{miss} Compiling was turned off.",
                f"Run `neuron-prep compile {self.folder.name}` with the same options and package versions, here or on "
                "another machine, or drop --cached-only.",
            )
        note(self.progress, miss)


@dataclass(frozen=True)
class CompiledGraph:
    """One graph of a set, and what compiling it took in this run."""

    name: str
    cached: bool
    peak_memory: int = 0
    """Of the compiler's process tree in this run, so 0 if cached."""
    seconds: float = 0.0

    @classmethod
    def of(cls, entry: Entry) -> "CompiledGraph":
        """Describe the graph in a cache entry."""
        return cls.taking(entry.name, entry.usage if entry.built_now else None)

    @classmethod
    def taking(cls, name: str, usage: Usage | None) -> "CompiledGraph":
        """Describe a graph that took `usage` to compile, or that was cached if that is None."""
        return cls(name, False, usage.peak_memory, round(usage.seconds, 2)) if usage else cls(name, cached=True)


@dataclass(frozen=True)
class Compiled:
    """A set of graphs inside a prepared folder."""

    path: Path
    settings: Settings
    graphs: Sequence[CompiledGraph]
    fallbacks: Sequence[str] = ()
    """The options that were added to `settings` because the compiler ran out of memory without them."""
    url: str | None = None
    """Where the set is if its folder is in S3 or a store. `path` is then this machine's copy."""

    def moved(self, folder: Path, to: Path | str) -> "Compiled":
        """Return the same set, once its folder is at another path or a URL."""
        if not self.path.is_relative_to(folder):
            return self
        inside = self.path.relative_to(folder)
        return replace(self, path=to / inside) if isinstance(to, Path) else replace(self, url=f"{to}/{inside}")

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {
            "path": self.url or str(self.path),
            "settings": self.settings.to_json(),
            "graphs": list(map(asdict, self.graphs)),
            "fallbacks": list(self.fallbacks),
        }


def sets_dir(folder: Folder) -> Path:
    """Return the directory that holds a folder's sets."""
    return folder.path / GRAPHS


def can_add_sets(folder: Folder) -> bool:
    """Return whether a new set can be written into the folder."""
    return os.access(sets_dir(folder) if sets_dir(folder).exists() else folder.path, os.W_OK)


def set_name(settings: Settings) -> str:
    """Return what messages call the set for these settings."""
    return f"the graphs for {settings.max_num_seqs} x {settings.max_model_len} tokens"


def list_sets(folder: Folder) -> list[Entry]:
    """Return a folder's sets, oldest first."""
    return _sets_in(sets_dir(folder))


def find_graph(folder: Folder, file_name: str, key_fields: Mapping[str, Any]) -> Path | None:
    """Return an intact copy of a compiled file from a set of this folder, or of any folder in the cache.

    So a folder that was compiled elsewhere needs no cache here, and brings graphs for the others too.
    """
    holding = list(_sets_holding(folder, file_name, key_of(key_fields)))
    for entry in sorted(holding, key=lambda entry: is_unfetched(entry.path)):
        if is_unfetched(entry.path) and entry.path.parent == sets_dir(folder):
            fetch_set(folder, entry.path.name, None)
        with suppress(FileNotFoundError):
            if file_record(entry.path / file_name) == entry.files.get(file_name):
                logger.debug("Found %s in %s", file_name, entry.path)
                return entry.path / file_name
    return None


def is_compiled(folder: Folder, file_name: str, key_fields: Mapping[str, Any]) -> bool:
    """Return whether the cache or a set claims to have this compiled file. Its bytes are not checked."""
    key = key_of(key_fields)
    return (graphs_dir() / key).exists() or any(_sets_holding(folder, file_name, key))


def _sets_holding(folder: Folder, file_name: str, key: str) -> Iterator[Entry]:
    others = [root for root in sorted(weights_dir().glob(f"*/{GRAPHS}")) if root != sets_dir(folder)]
    for root in (sets_dir(folder), *others):
        for entry in _sets_in(root):
            graphs = entry.facts.get("graphs")  # the key of a set's one file, or a record for each of its files
            if (graphs.get(file_name, {}).get("key") if isinstance(graphs, dict) else graphs) == key:
                yield entry


def adopt(file: Path, stored_as: str, name: str, key_fields: Mapping[str, Any], made_for: Mapping[str, Any]) -> None:
    """Put a checked file of a set into the cache, where a fine-tune will find it. A read-only cache is fine."""

    def build(out: Path, _: Path) -> None:
        link_or_copy(file, out / stored_as)

    if not (graphs_dir() / key_of(key_fields)).exists():
        with suppress(OSError), obtain(graphs_dir(), name, key_fields, build, None, made_for):
            pass


def _sets_in(root: Path) -> list[Entry]:
    """Return the sets under `root`. They have settings in their keys, unlike the records of fallbacks beside them."""
    return [entry for entry in list_entries(root) if "settings" in entry.facts]


def has_set(folder: Folder, settings: Settings) -> bool:
    """Return whether the folder has a set that was compiled for these settings, under any version of vLLM."""
    wanted = json.loads(json.dumps(settings.to_json())) | {"vllm": None}
    return any(entry.facts["settings"] | {"vllm": None} == wanted for entry in list_sets(folder))


def newest_settings(folder: Folder, options: Mapping[str, Any] | None = None) -> Settings | None:
    """Return the settings of the set that was compiled last, which a caller who names no shapes is given.

    Returns None if the folder has no set, or if `options` name a shape. A set that was made with fallbacks is passed
    over once the usual one is there too.
    """
    if options and any(options.get(name) is not None for name in SHAPE_OPTIONS):
        return None
    usable: list[Mapping[str, Any]] = []
    for entry in list_entries(sets_dir(folder)):
        if "settings" in entry.facts:
            usable.append(entry.facts["settings"])
        elif usable and (usual := entry.facts.get("fallbacks_for")):  # written just after the set that they made
            has_same_shapes = all(usable[-1].get(name) == usual.get(name) for name in SHAPE_OPTIONS)
            if has_same_shapes and has_set(folder, Settings.from_json(usual)):
                usable[-1] = usual | {"vllm": usable[-1]["vllm"]}
    return Settings.from_json(usable[-1]) if usable else None
