"""Pushing and pulling: which parcels to copy, and how each leaves and enters the cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from neuron_loader.errors import InputError, NeuronLoaderError, ResourceError, explaining_os_errors
from neuron_loader.events import Progress, counter, note, warn
from neuron_loader.host.files import free_disk
from neuron_loader.paths import cache_root, folder_name, user_path
from neuron_loader.store import parcels, versions
from neuron_loader.store.checking import folder_faults, vouch_for
from neuron_loader.store.disk import remove
from neuron_loader.store.entries import RECORD, check_entry, entry_paths, put_entry, read_entry
from neuron_loader.store.holdings import sweep
from neuron_loader.store.inventory import list_items
from neuron_loader.store.items import describe_folder, named
from neuron_loader.store.locks import in_use, try_claim
from neuron_loader.store.manifest import (
    GRAPHS,
    MANIFEST,
    PREPARE_AGAIN,
    WEIGHTS,
    Manifest,
    is_prepared,
    open_folder,
    read_manifest,
)
from neuron_loader.store.parcels import PUSH_AGAIN, Parcel, UnsoundError, folder_of, is_folder
from neuron_loader.store.publish import NEW
from neuron_loader.store.remote import Remote
from neuron_loader.store.replacing import install
from neuron_loader.store.staging import staging
from neuron_loader.units import format_size

Only = Literal["weights", "graphs"] | None


@dataclass
class Tally:
    """What became of each parcel, by its name in the cache."""

    progress: Progress | None
    copied: dict[str, Path] = field(default_factory=dict)
    already_there: dict[str, Path] = field(default_factory=dict)
    failed: dict[str, NeuronLoaderError] = field(default_factory=dict)
    nbytes: int = 0

    @contextmanager
    def attempting(self, name: str) -> Iterator[None]:
        """A fault in one parcel does not hold up the rest."""
        try:
            with explaining_os_errors():
                yield
        except NeuronLoaderError as error:
            warn(self.progress, f"{name} was not copied. {error}")
            self.failed[name] = error

    def conclude(self) -> "Tally":
        """Raise if the disk was too small, or if the store itself let nothing through."""
        for error in self.failed.values():
            if isinstance(error, ResourceError) or not (
                isinstance(error, UnsoundError) or self.copied or self.already_there
            ):
                raise error
        return self


class _Local(NamedTuple):
    name: str
    description: str
    path: Path


def push(remote: Remote, words: Sequence[str], only: Only, force: bool, progress: Progress | None) -> Tally:
    present, tally = versions.current(versions.list_versions(remote)), Tally(progress)
    chosen = {local.name: local for local in _local_parcels(words) if _is_wanted(local.name, only)}
    if not chosen:
        raise _nothing_found(str(cache_root()), words, "`neuron-prep cache list` shows what is there.")
    for name, local in chosen.items():
        with tally.attempting(name):
            nbytes = None if name in present and not force else _push_one(remote, local, progress)
            (tally.already_there if nbytes is None else tally.copied)[name] = local.path
            tally.nbytes += nbytes or 0
    sweep(remote, progress)
    return tally.conclude()


def pull(remote: Remote, words: Sequence[str], only: Only, force: bool, progress: Progress | None) -> Tally:
    present, tally = versions.current(versions.list_versions(remote)), Tally(progress)
    described = [_described(remote, version) for version in present.values()]
    chosen = [parcel for parcel in named(words, described) if _is_wanted(parcel.name, only)]
    if not chosen:
        raise _nothing_found(remote.url, words, "Check the address. `neuron-prep cache push` fills a store.")
    for parcel in chosen:
        name, final = parcel.name, cache_root() / parcel.name
        if (folder := folder_of(name)) and not is_prepared(cache_root() / folder):
            note(progress, f"Skipped {name}, as its prepared folder is not in this cache.")
            continue
        with tally.attempting(name), in_use(cache_root() / folder) if folder else nullcontext():
            nbytes = _pull_current(remote, parcel.version, force, progress)
            (tally.already_there if nbytes is None else tally.copied)[name] = final
            tally.nbytes += nbytes or 0
    return tally.conclude()


def _local_parcels(words: Sequence[str]) -> Iterator[_Local]:
    folders = [user_path(word) for word in words if is_prepared(word)]
    parts = [word for word in words if not is_prepared(word)]
    for item in named(parts, list_items()) if parts or not words else ():
        if item.kind == "graph":
            yield _Local(item.name, item.description, Path(item.path))
        elif item.kind == "weights":
            folders.append(Path(item.path))
    for folder in folders:
        try:
            manifest = read_manifest(folder)
        except (NeuronLoaderError, OSError):
            yield _Local(f"weights/{folder.name}", "", folder)  # for the check before sending to report
            continue
        name, description = _name_in_cache(manifest), describe_folder(manifest)
        yield _Local(name, description, folder)
        yield from (_Local(f"{name}/{GRAPHS}/{path.name}", description, path) for path in entry_paths(folder / GRAPHS))


def _push_one(remote: Remote, local: _Local, progress: Progress | None) -> int | None:
    """The bytes sent, or None if another host's push of this name overtook ours."""
    name, description, path = local
    with in_use(path.parent.parent if folder_of(name) else path):
        with _blaming_the_parcel():
            files = _verified_files(name, path, progress)
        advance = counter(progress, f"Pushing {name}", sum((path / file).lstat().st_size for file in files))
        version = versions.begin(remote, name)
        try:
            return parcels.send(remote, version, description, path, files, advance).nbytes
        except (NeuronLoaderError, OSError):
            overtaken = versions.is_superseded(version, versions.list_versions(remote, name))
            versions.remove_version(remote, version, versions.files_of(remote, version))
            if not overtaken:
                raise
    return None


def _verified_files(name: str, path: Path, progress: Progress | None) -> list[str]:
    """The files and links to send, once every byte has matched: a damaged copy must not spread."""
    if not is_folder(name):
        entry = check_entry(path)
        return [*entry.files, *(link for link in {*entry.links, WEIGHTS} if (path / link).is_symlink()), RECORD]
    manifest = read_manifest(path)
    if not versions.NAME.fullmatch(name):
        raise NeuronLoaderError(f"{path / MANIFEST} is damaged: it gives no name that a store takes.", PREPARE_AGAIN)
    if faults := folder_faults(path, manifest, progress):
        raise NeuronLoaderError(f"{path} is damaged, or was edited: {faults[0]}.", PREPARE_AGAIN)
    return [*manifest.files, MANIFEST]


def _described(remote: Remote, version: versions.Version) -> Parcel:
    try:
        return parcels.read_parcel(remote, version)
    except (NeuronLoaderError, OSError):
        return Parcel(version, "", {}, {})  # for the pull to report, if it is chosen


def _pull_current(remote: Remote, version: versions.Version, force: bool, progress: Progress | None) -> int | None:
    """Pull this version, or the one that takes its place meanwhile."""
    while True:
        try:
            return _pull_one(remote, version, force, progress)
        except UnsoundError:
            latest = versions.current(versions.list_versions(remote, version.name)).get(version.name, version)
            if latest.id == version.id:
                raise
            version = latest


def _pull_one(remote: Remote, version: versions.Version, force: bool, progress: Progress | None) -> int | None:
    """The bytes fetched, or None if the cache has the parcel already."""
    name, final = version.name, cache_root() / version.name
    with _blaming_the_parcel():
        parcel = parcels.read_parcel(remote, version)
    if not force and _is_sound(name, final):
        return None
    with staging(final, lambda: note(progress, f"Waiting for another process that is making {name}.")) as work:
        if not force and _is_sound(name, final):
            return None
        new = work / "pulled"  # an interrupted `prepare` may have left a folder here that its journal vouches for
        remove(new)
        if parcel.nbytes > (free := free_disk(work)):
            raise ResourceError(
                f"{name} takes {format_size(parcel.nbytes)}, and {cache_root()} has {format_size(free)} free.",
                "Run `neuron-prep cache prune`, or point NEURON_LOADER_CACHE at a larger disk.",
            )
        try:
            parcels.receive(remote, parcel, new, counter(progress, f"Pulling {name}", parcel.nbytes))
            with _blaming_the_parcel():
                _require_as_named(parcel, new, final)
        except BaseException:
            remove(new)
            raise
        with _blaming_the_parcel():
            _put_in_place(name, new, final, force, progress)
        remove(work / NEW)
    return parcel.nbytes


def _require_as_named(parcel: Parcel, new: Path, final: Path) -> None:
    """The bytes are as they were sent. Is the parcel also what its name says, with no file more or less?"""
    files = dict(parcel.files)
    if is_folder(parcel.name):
        manifest = open_folder(new).manifest
        agrees = _name_in_cache(manifest) == parcel.name and set(files) == {*manifest.files, MANIFEST}
    else:
        agrees = files.pop(RECORD, None) is not None and files == read_entry(final, lying_in=new).files
    if not agrees:
        raise NeuronLoaderError("Its files are not those that its name stands for.", PUSH_AGAIN)


def _put_in_place(name: str, new: Path, final: Path, force: bool, progress: Progress | None) -> None:
    if is_folder(name):
        folder = open_folder(new)
        vouch_for(new, folder.manifest)
        install(folder, final, progress, keep_edits=not force, wait=False)
        return
    with try_claim(final) if final.exists() else nullcontext(True) as claimed:
        if not claimed:
            raise NeuronLoaderError(f"{final} is in use.", "Run the command again later.")
        put_entry(new, final)


def _is_sound(name: str, path: Path) -> bool:
    try:
        open_folder(path) if is_folder(name) else check_entry(path)
    except NeuronLoaderError:
        return False
    return True


def _name_in_cache(manifest: Manifest) -> str:
    """Where `prepare` looks for this folder, wherever it was made."""
    settings = manifest.settings
    return f"weights/{folder_name(manifest.source['model'], settings.layout, settings.tp, manifest.key)}"


def _is_wanted(name: str, only: Only) -> bool:
    return only is None or is_folder(name) == (only == "weights")


def _nothing_found(place: str, words: Sequence[str], remedy: str) -> InputError:
    matching = f" that matches {' or '.join(map(repr, words))}" if words else ""
    return InputError(f"{place} has nothing to copy{matching}.", remedy)


@contextmanager
def _blaming_the_parcel() -> Iterator[None]:
    try:
        with explaining_os_errors():
            yield
    except ResourceError:
        raise
    except NeuronLoaderError as error:
        raise UnsoundError(error.message, error.remedy) from error
