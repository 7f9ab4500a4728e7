"""Opens a prepared folder wherever it is. One that is kept elsewhere is opened through its mirror in the cache.

A mirror has the manifest, the config and the tokenizer, which the libraries read from files, the record of each set of
graphs, and the URL that they came from. It has a set's files, and weights, only once `fetch_set` and `fetch_weights`
have been asked for them.
"""

import logging
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from neuron_loader.errors import NeuronLoaderError, ResourceError
from neuron_loader.events import Progress, counter, note, warn
from neuron_loader.host.memory import available_memory
from neuron_loader.host.stages import stage
from neuron_loader.io.disk import remove, write_synced
from neuron_loader.io.prefetch import CONNECTIONS, Pace
from neuron_loader.paths import (
    cache_root,
    folder_name,
    free_disk,
    key_of,
    mark_used,
    mirrors_dir,
    text_or_empty,
    user_path,
)
from neuron_loader.store.cache.entries import RECORD, Entry, check_entry, entry_paths, list_entries, put_entry
from neuron_loader.store.checking import Sources, download, edited_files, local_files
from neuron_loader.store.disk.links import link_arrival
from neuron_loader.store.disk.staging import staging
from neuron_loader.store.disk.stamps import check_touched_weights, mark_valid
from neuron_loader.store.formats.manifest import (
    GRAPHS,
    MANIFEST,
    ORIGIN,
    PREPARE_AGAIN,
    Folder,
    Origin,
    is_prepared,
    open_folder,
    read_manifest,
)
from neuron_loader.store.formats.records import DamagedError, NewerFormatError
from neuron_loader.store.ownership import require_ours
from neuron_loader.store.remote.folder import RemoteFolder, fetch_entry, find_remote, is_remote, require_remote
from neuron_loader.units import MiB, format_size

logger = logging.getLogger(__name__)

_FOR_THE_LOAD = 2048 * MiB  # of memory, which the page cache would only have to give back


def open_anywhere(path: str | os.PathLike[str], progress: Progress | None) -> Folder:
    """Open the prepared folder at a path or a URL, or the one that is mirrored at a path."""
    if is_remote(path):
        return mirror(require_remote(path, progress), progress)
    root = user_path(path)
    if not (url := mirrored_at(root)):
        return open_folder(root)

    @cache
    def reach() -> RemoteFolder:
        remote = open_origin(root, progress)
        remote.require_whole()
        return remote

    return open_folder(root, Origin(url, lambda name: reach().files[name]))


def find_anywhere(path: str | os.PathLike[str], progress: Progress | None) -> Folder | None:
    """Open a prepared folder at a path or a URL, or return None if a plain checkpoint may be there."""
    if remote := find_remote(path, progress):
        return mirror(remote, progress)
    return open_anywhere(path, progress) if is_prepared(os.path.expanduser(path)) else None


def mirrored_at(root: Path) -> str:
    """Return the URL of the folder whose mirror this is, or an empty string if it is no mirror."""
    return text_or_empty(root / ORIGIN)


def open_origin(root: Path, progress: Progress | None) -> RemoteFolder:
    """Open the remote folder that a mirror was made from, and refuse one that has been replaced since."""
    url = mirrored_at(root)
    if (remote := require_remote(url, progress)).manifest.weights != read_manifest(root).weights:
        raise NeuronLoaderError(f"{url} has been replaced since {root} was made from it.", f"Give {url} itself.")
    return remote


def mirror(remote: RemoteFolder, progress: Progress | None, *, graphs: bool = True) -> Folder:
    """Return the mirror of `remote`, made if need be. Without `graphs`, its list of sets is not brought up to date."""
    remote.require_whole()
    root, origin = mirror_path(remote), Origin(remote.url, remote.files.__getitem__)
    folder = _opened(root, origin)
    logger.debug("The mirror of %s is %s", remote.url, root)
    if not folder:
        with staging(root, lambda: note(progress, _waiting(remote.url))) as work:
            folder = _opened(root, origin) or _make(remote, root, origin, work)
    if graphs:
        for path in entry_paths(root / GRAPHS):
            if path.name not in remote.set_keys:
                _drop_if_unfetched(path)
        for key in _lacking_records(remote, root):
            _fetch_entry(folder, key, progress, whole=False)
    for name in edited_files(local_files(root, folder.manifest.files), folder.manifest.files):
        warn(progress, f"{remote.url}/{name} differs from the source's, and is used as it is.")
    mark_used(root)
    return folder


def fetch_set(folder: Folder, key: str, progress: Progress | None) -> None:
    """Give a mirror valid files for one of the sets that it knows of, if the folder that it mirrors has them."""
    path = folder.path / GRAPHS / key
    if folder.origin and path.exists() and not _is_valid(path):
        with stage("fetching the graphs", "network"):
            _fetch_entry(folder, key, progress, whole=True)


def is_unfetched(path: Path) -> bool:
    """Return whether a mirror has only the record of this set."""
    with suppress(OSError):
        return os.listdir(path) == [RECORD]
    return False


def fetch_weights(folder: Folder, names: Collection[str], progress: Progress | None) -> None:
    """Give a mirror valid copies of these weights files. What memory can spare stays in the page cache."""
    root, manifest = folder.path, folder.manifest
    if not folder.origin or (
        all((root / name).exists() for name in names) and not check_touched_weights(folder, progress)
    ):
        return
    with (
        stage("fetching the weights", "network", threads=CONNECTIONS),
        staging(root, lambda: note(progress, _waiting(folder.name))) as work,
    ):
        for fault in check_touched_weights(folder, progress):
            warn(progress, f"{root}/{fault}, so it is taken from {folder.name} again.")
            remove(root / fault.file)
        records = {name: manifest.files[name] for name in names if not (root / name).exists()}
        if not records:
            return
        sources = {name: folder.open(name) for name in records}
        nbytes, pace = sum(record.size for record in records.values()), Pace()
        if nbytes > (free := free_disk(work)):
            raise ResourceError(
                f"The weights of {folder.name} take {format_size(nbytes)}, and {cache_root()} has "
                f"{format_size(free)} free.",
                "Run `neuron-prep cache prune`, or point NEURON_LOADER_CACHE at a larger disk.",
            )
        advance, spare = counter(progress, "Fetching the weights", nbytes), available_memory() - _FOR_THE_LOAD
        for name, faults in download(sources, records, work, advance, pace=pace, cached=spare):
            if faults:
                raise NeuronLoaderError(f"{folder.name} is damaged: {faults[0]}.", PREPARE_AGAIN)
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).rename(root / name)
        mark_valid(root, manifest)
        note(progress, pace.describe(folder.name, "disk"))


def mirror_path(remote: RemoteFolder) -> Path:
    """Return where a folder's mirror lies. Another folder at that URL, or another tokenizer, has another."""
    manifest, settings = remote.manifest, remote.manifest.settings
    copied = [remote.files[name].identity for name in sorted(manifest.auxiliary_files)]
    key = key_of([remote.url, manifest.encode().decode(), copied])
    return mirrors_dir() / folder_name(manifest.source["model"], settings.layout, settings.tp, key)


def _waiting(url: str) -> str:
    return f"Waiting for another process that is fetching from {url}."


def _opened(root: Path, origin: Origin) -> Folder | None:
    with suppress(NeuronLoaderError):
        return open_folder(root, origin)
    return None


def _make(remote: RemoteFolder, root: Path, origin: Origin, work: Path) -> Folder:
    manifest, new = remote.manifest, work / "mirror"
    small = {
        name: replace(record, size=remote.files[name].size)
        for name, record in manifest.files.items()
        if not record.tensors
    }
    editable = () if remote.item else manifest.auxiliary_files  # `cache push` sends no edited folder
    remove(new)
    for name, faults in download(remote.files, small, new):
        if faults and name not in editable:
            raise DamagedError(f"{remote.url} is damaged: {faults[0]}.", PREPARE_AGAIN)
    for name in manifest.weights:
        (new / name).parent.mkdir(parents=True, exist_ok=True)  # sets of graphs link to it
    write_synced(new / ORIGIN, remote.url.encode())
    write_synced(new / MANIFEST, manifest.encode())
    if require_ours(root):
        remove(root)
    new.rename(root)
    return open_folder(root, origin)


def _lacking_records(remote: RemoteFolder, root: Path) -> list[str]:
    """Return the keys of the sets that the mirror does not know of, and of the other entries that it lacks."""
    here = {entry.path.name for entry in list_entries(root / GRAPHS) if _is_set(entry) or _is_valid(entry.path)}
    return [key for key in remote.set_keys if key not in here]


def _is_set(entry: Entry) -> bool:
    """Return whether an entry holds graphs. The record of a fallback does not, and is small enough to fetch always."""
    return "settings" in entry.facts


def _fetch_entry(folder: Folder, key: str, progress: Progress | None, *, whole: bool) -> None:
    """Fetch an entry, or only the record of a set. A damaged one is passed over, since it can be compiled again."""
    inside, origin = f"{GRAPHS}/{key}", folder.origin
    assert origin

    def sources(names: Iterable[str]) -> Sources:
        found = {}
        for name in names:
            with suppress(KeyError):
                found[name] = origin.open(f"{inside}/{name}")
        return found

    def pass_over(warning: str) -> None:
        warn(progress, warning)
        _drop_if_unfetched(path)

    with staging(path := folder.path / inside, lambda: note(progress, _waiting(folder.name))) as work:
        if _is_valid(path):
            return
        try:
            entry = fetch_entry({f"{inside}/{name}": source for name, source in sources([RECORD]).items()}, key)
        except (DamagedError, NewerFormatError) as error:
            pass_over(f"Passing over a set of graphs: {error.message}")
            return
        remove(new := work / key)
        if whole or not _is_set(entry):
            advance = counter(progress, f"Fetching {entry.name}", entry.nbytes)
            fetched = download(sources(entry.files), entry.files, new, advance, cached=entry.nbytes)
            if faults := [fault for _, found in fetched for fault in found]:
                pass_over(f"Passing over {entry.name}: {folder.name}/{inside}/{faults[0]}.")
                return
        write_synced(new / RECORD, entry.encode())
        put_entry(new, path)
        link_arrival(folder, path)


def _drop_if_unfetched(path: Path) -> None:
    if is_unfetched(path):
        remove(path)


def _is_valid(path: Path) -> bool:
    """Return whether every file of an entry is there and matches its checksum."""
    with suppress(NeuronLoaderError, FileNotFoundError):
        return bool(check_entry(path))
    return False
