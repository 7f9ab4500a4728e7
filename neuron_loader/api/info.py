"""`info`: what a prepared folder is, what it came from and what can serve it, from its records alone."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any, NamedTuple

from neuron_loader.backends import BACKENDS, storage_of
from neuron_loader.display import html_table, notebook_progress
from neuron_loader.errors import InputError, explaining_os_errors
from neuron_loader.events import Progress
from neuron_loader.host.sdk import SDKS
from neuron_loader.options.settings import Settings
from neuron_loader.store.cache.entries import Entry
from neuron_loader.store.formats.manifest import MANIFEST, Folder
from neuron_loader.store.in_place import open_in_place
from neuron_loader.units import format_size


class Source(NamedTuple):
    """A model, adapter or tokenizer that went into a folder."""

    model: str
    commit: str | None
    """On the hub."""

    def __str__(self) -> str:
        return f"{self.model} at {self.commit}" if self.commit else self.model


class Stack(NamedTuple):
    """The software that can serve a folder."""

    library: str
    library_release: str | None
    """None where every release takes the same weights."""
    vllm: str | None
    """The version that it was prepared for."""
    sdks: tuple[str, ...]
    """The releases of the Neuron SDK whose library takes these weights."""

    def __str__(self) -> str:
        library = f"{self.library} {self.library_release or ''}".strip()
        sdks = f", in SDK {', '.join(self.sdks)}" if self.sdks else ""
        return library + sdks + (f"; prepared for vLLM {self.vllm}" if self.vllm else "")


class GraphSet(NamedTuple):
    """One set of compiled graphs in a folder."""

    key: str
    """Its name under `graphs/`."""
    settings: Settings
    nbytes: int
    created: str
    versions: Mapping[str, str]
    """Of the packages that compiled it, where the set records them."""

    def __str__(self) -> str:
        settings = self.settings
        parts = [f"{settings.max_num_seqs} x {settings.max_model_len} tokens", format_size(self.nbytes), self.created]
        parts += [f"for vLLM {settings.vllm}"] if settings.vllm else []
        return ", ".join([*parts, *(f"{name} {version}" for name, version in self.versions.items())])


@dataclass(frozen=True)
class Info:
    """What a prepared folder's records say of it."""

    path: str
    source: Source
    """What was prepared. For a fine-tune that was merged, that is the adapter."""
    base: Source | None
    """The model that the adapter was merged into."""
    tokenizer: Source | None
    """Set if it came from elsewhere than `source`."""
    draft: Source | None
    hf_overrides: Mapping[str, Any] | None
    """The fields that were put in place of those in the source's config."""
    source_hash: str | None
    """Of the contents of the source's local weights files. None for a remote source, and in older folders."""
    created: str
    """In UTC. An older folder does not record it, so there it is the time of the manifest's file."""
    written_by: str
    family: str
    nbytes: int
    settings: Settings
    stack: Stack
    graphs: tuple[GraphSet, ...]

    @property
    def adapter(self) -> Source | None:
        """The adapter that was merged, if any."""
        return self.source if self.base else None

    def summary(self) -> dict[str, str]:
        """Return the facts in words, by their labels. Those that the folder lacks are left out."""
        settings = self.settings
        weights = [self.family, f"layout {settings.layout}", f"tp {settings.tp}", settings.dtype]
        weights += [f"quantised to {settings.quantize}"] if settings.quantize else []
        weights += [f"only ranks {','.join(map(str, settings.ranks))}"] if settings.ranks else []
        rows = {
            "folder": self.path,
            "adapter" if self.base else "source": self.source,
            "base": self.base,
            "tokenizer": self.tokenizer,
            "draft": self.draft,
            "overrides": self.hf_overrides and json.dumps(self.hf_overrides),
            "source hash": self.source_hash,
            "made": f"{self.created}, by {self.written_by}",
            "weights": ", ".join([*weights, format_size(self.nbytes)]),
            "neuron_config": ", ".join(f"{name}={value}" for name, value in settings.neuron_config.items()),
            "default shapes": f"{settings.max_num_seqs} x {settings.max_model_len} tokens",
            "served by": self.stack,
            "graphs": None if self.graphs else "not compiled",
            **{f"graphs/{each.key}": each for each in self.graphs},
        }
        return {label: str(value) for label, value in rows.items() if value}

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        roles = {role: getattr(self, role) for role in ("source", "base", "adapter", "tokenizer", "draft")}
        return {
            "path": self.path,
            **{role: source and source._asdict() for role, source in roles.items()},
            "hf_overrides": self.hf_overrides,
            "source_hash": self.source_hash,
            "created": self.created,
            "written_by": self.written_by,
            "family": self.family,
            "bytes": self.nbytes,
            "settings": self.settings.to_json(),
            "stack": self.stack._asdict() | {"sdks": list(self.stack.sdks)},
            "graphs": [
                {"key": key, "settings": settings.to_json(), "bytes": nbytes, "created": created, "versions": versions}
                for key, settings, nbytes, created, versions in self.graphs
            ],
        }

    def _repr_html_(self) -> str:
        return html_table(self.source.model, self.summary().items())


def info(path: str | os.PathLike[str], *, progress: Progress | None = None) -> Info:
    """Say what the prepared folder at a path or a URL is. No weights are read, so none is checked."""
    with explaining_os_errors(), open_in_place(path, progress or notebook_progress()) as (folder, sets):
        manifest = folder.manifest
        created = manifest.created or folder.open(MANIFEST).modified
    recorded = manifest.source

    def source(role: str) -> Source | None:
        return Source(recorded[role]["model"], recorded[role]["commit"]) if role in recorded else None

    return Info(
        path=folder.name,
        source=Source(recorded["model"], recorded["commit"]),
        base=source("base"),
        tokenizer=source("tokenizer"),
        draft=source("draft"),
        hf_overrides=recorded.get("hf_overrides"),
        source_hash=recorded.get("contents"),
        created=_as_time(created),
        written_by=manifest.written_by,
        family=folder.config["model_type"],
        nbytes=manifest.nbytes,
        settings=manifest.settings,
        stack=_stack(folder),
        graphs=tuple(map(_graph_set, sets)),
    )


def _stack(folder: Folder) -> Stack:
    settings = folder.manifest.settings

    def takes(release: str | None) -> bool:
        if release is None or settings.for_library in (None, release):
            return release is not None
        try:
            other = replace(settings, for_library=release)
            return storage_of(folder.config, other) == storage_of(folder.config, settings)
        except InputError:
            return False

    sdks = tuple(sdk.release for sdk in SDKS if takes(sdk.library_release(settings.layout)))
    return Stack(BACKENDS[settings.layout].library, settings.for_library, settings.vllm, sdks)


def _graph_set(entry: Entry) -> GraphSet:
    settings, versions = Settings.from_json(entry.facts["settings"]), entry.facts.get("versions", {})
    return GraphSet(entry.path.name, settings, entry.nbytes, _as_time(entry.created), versions)


def _as_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
