"""A prepared folder's sets of compiled graphs, one under `graphs/` for each choice of shapes."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from neuron_loader.compiling.toolchain import Toolchain
from neuron_loader.errors import NeuronLoaderError
from neuron_loader.events import Progress, note
from neuron_loader.paths import graphs_dir
from neuron_loader.settings import Settings
from neuron_loader.store.entries import Entry, explain_miss, list_entries
from neuron_loader.store.manifest import GRAPHS, Folder


@dataclass(frozen=True)
class Request:
    """A call for a folder's graphs, and the terms on which missing ones may be compiled."""

    folder: Folder
    settings: Settings
    toolchain: Toolchain
    memory: int | None = None
    cached_only: bool = False
    progress: Progress | None = None

    def announce_miss(self, name: str, facts: dict[str, Any], made_for: dict[str, Any] | None = None) -> None:
        """Say why `name` has to be compiled, or refuse to."""
        miss = f"{name} is not in the cache: {explain_miss(graphs_dir(), name, facts, made_for)}."
        if self.cached_only:
            raise NeuronLoaderError(
                f"{miss} Compiling was turned off.",
                f"Run `neuron-prep compile {self.folder.path}` with the same options and package versions, here or on "
                "another machine, or drop --cached-only.",
            )
        note(self.progress, miss)


@dataclass(frozen=True)
class CompiledGraph:
    name: str
    cached: bool
    peak_memory: int = 0
    """Of the compiler's process tree in this run, so 0 if cached."""
    seconds: float = 0.0

    @classmethod
    def of(cls, entry: Entry) -> "CompiledGraph":
        if not entry.built_now:
            return cls(entry.name, cached=True)
        return cls(entry.name, False, entry.usage.peak_memory, round(entry.usage.seconds, 2))


@dataclass(frozen=True)
class Compiled:
    """A set of graphs inside a prepared folder."""

    path: Path
    settings: Settings
    graphs: Sequence[CompiledGraph]

    def to_json(self) -> dict[str, Any]:
        return {"path": str(self.path), "settings": self.settings.to_json(), "graphs": list(map(asdict, self.graphs))}


def sets_dir(folder: Folder) -> Path:
    return folder.path / GRAPHS


def can_add_sets(folder: Folder) -> bool:
    return os.access(sets_dir(folder) if sets_dir(folder).exists() else folder.path, os.W_OK)


def set_name(settings: Settings) -> str:
    return f"the graphs for {settings.max_num_seqs} x {settings.max_model_len} tokens"


def newest_settings(folder: Folder) -> Settings | None:
    """The settings of the set that was compiled last. Every set has them among its facts."""
    sets = list_entries(sets_dir(folder))
    return Settings.from_json(sets[-1].facts["settings"]) if sets else None
