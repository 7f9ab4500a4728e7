"""Copies items between the cache and a store, each whole or not at all, with every byte checked."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from neuron_loader.errors import InputError, NeuronLoaderError, ResourceError, explaining_os_errors
from neuron_loader.events import Progress, counter, note, warn
from neuron_loader.io.disk import remove
from neuron_loader.io.locks import in_use, try_claim
from neuron_loader.io.objects import ObjectStore
from neuron_loader.io.prefetch import CONNECTIONS
from neuron_loader.io.waiting import DaemonPool
from neuron_loader.paths import cache_root, folder_name, free_disk, user_path
from neuron_loader.store.cache.entries import RECORD, check_entry, entry_paths, put_entry, read_entry
from neuron_loader.store.cache.inventory import describe_folder, list_items, named
from neuron_loader.store.disk.links import link_arrival
from neuron_loader.store.disk.replacing import install
from neuron_loader.store.disk.staging import NEW, staging
from neuron_loader.store.disk.stamps import check_folder, mark_valid
from neuron_loader.store.formats.manifest import (
    GRAPHS,
    MANIFEST,
    PREPARE_AGAIN,
    WEIGHTS,
    FileRecord,
    Manifest,
    file_record,
    is_prepared,
    open_folder,
    read_manifest,
)
from neuron_loader.store.transfer import items, versions
from neuron_loader.store.transfer.items import (
    PUSH_AGAIN,
    DamagedItemError,
    InvalidItemError,
    StoredItem,
    folder_of,
    is_folder,
)
from neuron_loader.units import format_size

logger = logging.getLogger(__name__)

Only = Literal["weights", "graphs"] | None


@dataclass
class Tally:
    """What became of each item of a push or a pull, by its name in the cache."""

    progress: Progress | None
    copied: dict[str, Path] = field(default_factory=dict)
    already_there: dict[str, Path] = field(default_factory=dict)
    failed: dict[str, NeuronLoaderError] = field(default_factory=dict)
    nbytes: int = 0

    @contextmanager
    def attempting(self, name: str) -> Iterator[None]:
        """Report an error in the block and go on, so that one item does not hold up the rest."""
        try:
            with explaining_os_errors():
                yield
        except NeuronLoaderError as error:
            warn(self.progress, f"{name} was not copied. {error}")
            self.failed[name] = error

    def add(self, name: str, path: Path, nbytes: int | None) -> None:
        """Count an item of which `nbytes` were copied, or None if it was there already."""
        counted = self.already_there if nbytes is None else self.copied
        counted[name] = path
        self.nbytes += nbytes or 0
        logger.debug("%s %s", name, "is there already" if nbytes is None else "was copied")

    def conclude(self) -> "Tally":
        """Raise if the disk was too small, or if the store itself let nothing through."""
        any_got_through = self.copied or self.already_there
        for error in self.failed.values():
            if isinstance(error, ResourceError) or not (any_got_through or isinstance(error, InvalidItemError)):
                raise error
        return self


def _name_in_cache(manifest: Manifest) -> str:
    """Return where `prepare` looks for this folder, wherever it was made."""
    settings = manifest.settings
    return f"weights/{folder_name(manifest.source['model'], settings.layout, settings.tp, manifest.key)}"


def _is_wanted(name: str, only: Only) -> bool:
    return only is None or is_folder(name) == (only == "weights")


def _nothing_found(place: str, words: Sequence[str], remedy: str) -> InputError:
    matching = f" that matches {' or '.join(map(repr, words))}" if words else ""
    return InputError(f"{place} has nothing to copy{matching}.", remedy)


@contextmanager
def _blaming_the_item() -> Iterator[None]:
    """Report an error in the block as the item's own, and not the store's."""
    try:
        with explaining_os_errors():
            yield
    except ResourceError:
        raise
    except NeuronLoaderError as error:
        raise InvalidItemError(error.message, error.remedy) from error


class LocalItem(NamedTuple):
    """A prepared folder or an entry on this machine, under the name that it has in a store."""

    name: str
    description: str
    path: Path


def push(store: ObjectStore, words: Sequence[str], only: Only, force: bool, progress: Progress | None) -> Tally:
    """Send the items that `words` name, unless the store has them and `force` is not set."""
    present, tally = versions.current(versions.list_versions(store)), Tally(progress)
    chosen = {local.name: local for local in _local_items(words) if _is_wanted(local.name, only)}
    if not chosen:
        raise _nothing_found(str(cache_root()), words, "`neuron-prep cache list` shows what is there.")
    for name, local in chosen.items():
        with tally.attempting(name):
            is_there = name in present and not force
            tally.add(name, local.path, None if is_there else push_one(store, local, progress))
    items.sweep(store, progress)
    return tally.conclude()


def _local_items(words: Sequence[str]) -> Iterator[LocalItem]:
    folders = [user_path(word) for word in words if is_prepared(word)]
    parts = [word for word in words if not is_prepared(word)]
    in_cache = named(parts, list_items()) if parts or not words else []
    for item in in_cache:
        if item.kind == "graph":
            yield LocalItem(item.name, item.description, Path(item.path))
        elif item.kind == "weights":
            folders.append(Path(item.path))
    for folder in folders:
        try:
            manifest = read_manifest(folder)
        except (NeuronLoaderError, OSError):
            yield LocalItem(f"weights/{folder.name}", "", folder)  # for the check before sending to report
            continue
        name, description = _name_in_cache(manifest), describe_folder(manifest)
        yield LocalItem(name, description, folder)
        yield from (
            LocalItem(f"{name}/{GRAPHS}/{path.name}", description, path) for path in entry_paths(folder / GRAPHS)
        )


def push_one(store: ObjectStore, local: LocalItem, progress: Progress | None) -> int | None:
    """Send one item. Return the bytes sent, or None if another host's push of this name overtook ours."""
    name, description, path = local
    with in_use(path.parent.parent if folder_of(name) else path):
        with _blaming_the_item():
            files, links = _contents(name, path)
        advance = counter(progress, f"Pushing {name}", sum(record.size for record in files.values()))
        version = versions.begin(store, name)
        try:
            return items.send(store, version, description, path, files, links, advance).nbytes
        except (NeuronLoaderError, OSError) as error:
            if isinstance(error, DamagedItemError) and is_folder(name):
                check_folder(path, read_manifest(path), progress)  # withdraws its stamps, so that nothing loads it
            overtaken = versions.is_superseded(version, versions.list_versions(store, name))
            versions.remove_version(store, version, versions.files_of(store, version))
            if not overtaken or isinstance(error, DamagedItemError):
                raise
    return None


def _contents(name: str, path: Path) -> tuple[dict[str, FileRecord], list[str]]:
    """Return the files to send, with the records that they must match, and the names of the links."""
    if not is_folder(name):
        entry = check_entry(path)
        links = [link for link in {*entry.links, WEIGHTS} if (path / link).is_symlink()]
        return {**entry.files, RECORD: file_record(path / RECORD)}, links
    manifest = read_manifest(path)
    if not versions.NAME.fullmatch(name):
        raise NeuronLoaderError(f"{path / MANIFEST} is damaged: it gives no name that a store takes.", PREPARE_AGAIN)
    return {**manifest.files, MANIFEST: file_record(path / MANIFEST)}, []


def pull(store: ObjectStore, words: Sequence[str], only: Only, force: bool, progress: Progress | None) -> Tally:
    """Fetch the items that `words` name, unless the cache has them and `force` is not set."""
    present, tally = versions.current(versions.list_versions(store)), Tally(progress)
    with DaemonPool(min(CONNECTIONS, len(present))) as pool:
        described = list(pool.map(partial(_described, store), present.values()))
    chosen = [item for item in named(words, described) if _is_wanted(item.name, only)]
    if not chosen:
        raise _nothing_found(store.url, words, "Check the address. `neuron-prep cache push` fills a store.")
    for item in chosen:
        name, final = item.name, cache_root() / item.name
        if (folder := folder_of(name)) and not is_prepared(cache_root() / folder):
            note(progress, f"Skipped {name}, as its prepared folder is not in this cache.")
            continue
        with tally.attempting(name), in_use(cache_root() / folder) if folder else nullcontext():
            tally.add(name, final, _pull_current(store, item.version, force, progress))
    return tally.conclude()


def _described(store: ObjectStore, version: versions.Version) -> StoredItem:
    try:
        return items.read_item(store, version)
    except (NeuronLoaderError, OSError):
        return StoredItem(version, "", {}, {})  # for the pull to report, if it is chosen


def _pull_current(store: ObjectStore, version: versions.Version, force: bool, progress: Progress | None) -> int | None:
    """Pull this version, or the one that takes its place meanwhile."""
    while True:
        try:
            return _pull_one(store, version, force, progress)
        except InvalidItemError:
            latest = versions.current(versions.list_versions(store, version.name)).get(version.name, version)
            if latest.id == version.id:
                raise
            version = latest


def _pull_one(store: ObjectStore, version: versions.Version, force: bool, progress: Progress | None) -> int | None:
    """Fetch one version. Return the bytes fetched, or None if the cache has the item already."""
    name, final = version.name, cache_root() / version.name
    with _blaming_the_item():
        item = items.read_item(store, version)
    if not force and _is_valid(name, final):
        return None
    with staging(final, lambda: note(progress, f"Waiting for another process that is making {name}.")) as work:
        if not force and _is_valid(name, final):
            return None
        new = work / "pulled"  # an interrupted `prepare` may have left a folder here that its journal vouches for
        remove(new)
        if item.nbytes > (free := free_disk(work)):
            raise ResourceError(
                f"{name} takes {format_size(item.nbytes)}, and {cache_root()} has {format_size(free)} free.",
                "Run `neuron-prep cache prune`, or point NEURON_LOADER_CACHE at a larger disk.",
            )
        try:
            items.receive(store, item, new, counter(progress, f"Pulling {name}", item.nbytes))
            with _blaming_the_item():
                _require_as_named(item, new, final)
        except BaseException:
            remove(new)
            raise
        with _blaming_the_item():
            _put_in_place(name, new, final, force, progress)
        remove(work / NEW)
    return item.nbytes


def _require_as_named(item: StoredItem, new: Path, final: Path) -> None:
    """Refuse an item that is not what its name says, or has a file more or less."""
    files = dict(item.files)
    if is_folder(item.name):
        manifest = open_folder(new).manifest
        agrees = _name_in_cache(manifest) == item.name and set(files) == {*manifest.files, MANIFEST}
    else:
        agrees = files.pop(RECORD, None) is not None and files == read_entry(final, lying_in=new).files
    if not agrees:
        raise NeuronLoaderError("Its files are not those that its name stands for.", PUSH_AGAIN)


def _put_in_place(name: str, new: Path, final: Path, force: bool, progress: Progress | None) -> None:
    if is_folder(name):
        folder = open_folder(new)
        mark_valid(new, folder.manifest)
        install(folder, final, progress, force=force, wait=False)
        return
    with try_claim(final) if final.exists() else nullcontext(True) as claimed:
        if not claimed:
            raise NeuronLoaderError(f"{final} is in use.", "Run the command again later.")
        put_entry(new, final)
    if owner := folder_of(name):
        with suppress(NeuronLoaderError):  # a damaged folder, which links its sets when it is mended
            link_arrival(open_folder(cache_root() / owner), final)


def _is_valid(name: str, path: Path) -> bool:
    try:
        check = open_folder if is_folder(name) else check_entry
        check(path)
    except NeuronLoaderError:
        return False
    return True
