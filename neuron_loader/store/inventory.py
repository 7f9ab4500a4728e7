"""What is in the cache, and removing the parts of it that are ours and not in use."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from neuron_loader.errors import NeuronLoaderError
from neuron_loader.paths import cache_root, graphs_dir, headers_dir, logs_dir, weights_dir
from neuron_loader.store.entries import entry_paths, read_entry, remove_entry
from neuron_loader.store.locks import try_claim
from neuron_loader.store.manifest import GRAPHS, MANIFEST, Manifest, is_prepared, read_manifest
from neuron_loader.store.publish import discard, is_work_area, require_ours
from neuron_loader.terminal import printable

Kind = Literal["weights", "graph", "partial", "header", "log"]


@dataclass(frozen=True)
class Item:
    """One thing in the cache that is kept or removed as a whole."""

    kind: Kind
    path: Path
    description: str
    last_used: float
    in_use: bool
    sizes: Mapping[int, int] = field(repr=False)
    """By inode, as a folder's graphs are hard links to the cache's own and take no space of their own."""

    @property
    def name(self) -> str:
        return printable(self.path.relative_to(cache_root()).as_posix())

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "name": self.name,
            "path": str(self.path),
            "description": self.description,
            "bytes": self.nbytes,
            "last_used": self.last_used,
            "in_use": self.in_use,
        }


def list_items() -> list[Item]:
    """Everything of ours in the cache, least recently used first."""
    items = []
    for kind, path in _paths():
        with suppress(FileNotFoundError):  # another process removed or published it meanwhile
            items.append(_examine(kind, path))
    return sorted(items, key=lambda item: item.last_used)


def total_bytes(items: Iterable[Item]) -> int:
    return sum({inode: size for item in items for inode, size in item.sizes.items()}.values())


def is_named(names: Sequence[str], *labels: str) -> bool:
    """Whether one of `names` is part of one of `labels`. No names stand for everything."""
    return not names or any(name.lower() in label.lower() for name in names for label in labels)


def describe_folder(manifest: Manifest) -> str:
    settings = manifest.settings
    return f"{manifest.source['model']}, {settings.layout}, tp {settings.tp}, {settings.quantize or settings.dtype}"


class Ledger:
    """The cache's size as items leave it. A file is freed only with the last item that links to it."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.nbytes = total_bytes(items)
        self._links = Counter(inode for item in items for inode in item.sizes)

    def remove(self, item: Item) -> None:
        self._links.subtract(item.sizes.keys())
        self.nbytes -= sum(size for inode, size in item.sizes.items() if not self._links[inode])


def remove_item(item: Item, dry_run: bool = False) -> bool:
    """Remove an item unless it is in use. This needs no free space. A folder with a stranger's file in it raises."""
    if item.kind == "weights":
        require_ours(item.path)
    if dry_run:
        return not item.in_use
    try:
        if item.kind == "graph":
            return remove_entry(item.path)
        with try_claim(item.path) as claimed:
            if claimed:
                {"weights": _remove_folder, "partial": discard}.get(item.kind, _remove)(item.path)
        return claimed
    except FileNotFoundError:
        return not item.path.exists()


def _paths() -> Iterator[tuple[Kind, Path]]:
    for path in (*_children(weights_dir()), *_children(graphs_dir())):
        if is_work_area(path):
            yield "partial", path
        elif is_prepared(path):
            yield "weights", path
    yield from (("graph", path) for path in entry_paths(graphs_dir()) if not path.is_symlink())
    yield from (("header", path) for path in _children(headers_dir()) if re.match("[0-9a-f]{20}", path.name))
    yield from (("log", path) for path in _children(logs_dir()) if path.suffix == ".log")


def _children(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if not path.is_symlink()]


def _examine(kind: Kind, path: Path) -> Item:
    files = [Path(folder, name) for folder, _, names in os.walk(path) for name in names] if path.is_dir() else [path]
    stats = [file.lstat() for file in files]
    written = [stat.st_mtime for stat in stats if kind == "partial"]
    with try_claim(path) as is_free:
        pass
    sizes = {stat.st_ino: stat.st_size for stat in stats}
    return Item(kind, path, printable(_describe(kind, path)), max([path.stat().st_mtime, *written]), not is_free, sizes)


def _describe(kind: Kind, path: Path) -> str:
    try:
        if kind == "weights":
            sets = len(entry_paths(path / GRAPHS))
            return describe_folder(read_manifest(path)) + (f", {sets} compiled" if sets else "")
        if kind == "graph":
            return read_entry(path).name
    except NeuronLoaderError:
        return "damaged, or from a newer neuron-loader"
    return {"partial": "unfinished work", "header": "header of a remote checkpoint", "log": "compiler log"}[kind]


def _remove_folder(folder: Path) -> None:
    """The manifest goes last, so that a half-removed folder is known as ours, and as damaged."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name == MANIFEST):
        _remove(path)
    folder.rmdir()


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
