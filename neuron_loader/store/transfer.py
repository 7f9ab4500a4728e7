"""`cache push` and `cache pull`: which parcels to copy, and how each leaves and enters the cache."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from neuron_loader.api.verify import VerificationError, verify
from neuron_loader.errors import InputError, NeuronLoaderError, ResourceError
from neuron_loader.events import Event, Progress, note, warn
from neuron_loader.host.files import free_disk
from neuron_loader.paths import cache_root, folder_name
from neuron_loader.store import parcels
from neuron_loader.store.entries import RECORD, Entry, check_entry, entry_paths, remove_entry
from neuron_loader.store.inventory import describe_folder, is_named, list_items
from neuron_loader.store.locks import in_use, try_claim
from neuron_loader.store.manifest import GRAPHS, MANIFEST, Manifest, is_prepared, open_folder, read_manifest
from neuron_loader.store.parcels import Parcel, UnsoundError, folder_of, is_folder
from neuron_loader.store.publish import discard, publish, staging
from neuron_loader.store.remote import Remote, open_remote
from neuron_loader.units import format_size

Only = Literal["weights", "graphs"] | None


@dataclass
class Transferred:
    """What became of each parcel, by its name in the cache."""

    store: str
    copied: list[str] = field(default_factory=list)
    already_there: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    copied_bytes: int = 0

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


class _Local(NamedTuple):
    name: str
    description: str
    path: Path


def push(
    store: str, names: Sequence[str] = (), *, only: Only = None, force: bool = False, progress: Progress | None = None
) -> Transferred:
    """Copy what `store` lacks to it. A name is part of a model's or an item's name, or a prepared folder's path."""
    remote = open_remote(store)
    result, present = Transferred(remote.url), set(parcels.parcel_names(remote))
    chosen = [local for local in _local_parcels(names) if _is_wanted(local.name, only)]
    if not chosen:
        raise _nothing_found(str(cache_root()), names, "`neuron-prep cache list` shows what is there.")
    for name, description, path in chosen:
        if name in present and not force:
            result.already_there.append(name)
            continue
        with _carrying_on(name, result, progress), in_use(path.parent.parent if folder_of(name) else path):
            with _blaming_the_parcel():
                files = _verified_files(name, path, progress)
            meter = _meter(f"Pushing {name}", sum((path / file).lstat().st_size for file in files), progress)
            result.copied_bytes += parcels.send(remote, name, description, path, files, meter).nbytes
            result.copied.append(name)
    return result


def pull(
    store: str, names: Sequence[str] = (), *, only: Only = None, force: bool = False, progress: Progress | None = None
) -> Transferred:
    """Copy what the cache lacks from `store`. A name is part of a model's or an item's name."""
    remote = open_remote(store)
    result = Transferred(remote.url)
    wanted = [name for name in parcels.parcel_names(remote) if _is_wanted(name, only)]
    matched = False
    for name in wanted:
        with _carrying_on(name, result, progress):
            parcel = parcels.read_parcel(remote, name)
            if is_named(names, name, parcel.description):
                matched = True
                _pull_parcel(remote, parcel, force, result, progress)
    if not matched and not result.failed:
        raise _nothing_found(remote.url, names, "Check the address. `neuron-prep cache push` fills a store.")
    return result


def _local_parcels(names: Sequence[str]) -> Iterator[_Local]:
    parts = [name for name in names if not is_prepared(name)]
    folders = [Path(name).absolute() for name in names if is_prepared(name)]
    for item in list_items() if parts or not names else ():
        if item.kind == "graph" and is_named(parts, item.name, item.description):
            yield _Local(item.name, item.description, item.path)
        elif item.kind == "weights" and is_named(parts, item.name, item.description):
            folders.append(item.path)
    for folder in folders:
        try:
            manifest = read_manifest(folder)
        except NeuronLoaderError:
            yield _Local(f"weights/{folder.name}", "", folder)  # for the check before sending to report
            continue
        name, description = _name_in_cache(manifest), describe_folder(manifest)
        yield _Local(name, description, folder)
        yield from (_Local(f"{name}/{GRAPHS}/{path.name}", description, path) for path in entry_paths(folder / GRAPHS))


def _verified_files(name: str, path: Path, progress: Progress | None) -> list[str]:
    """The files and links to send, once every byte has matched: a damaged copy must not spread."""
    if is_folder(name):
        try:
            verify(path, progress=progress)
        except VerificationError as error:
            if not all(fault.file.startswith(f"{GRAPHS}/") for fault in error.result.faults):  # those go separately
                raise
        return [*read_manifest(path).files, MANIFEST]
    links = [link.relative_to(path).as_posix() for link in sorted(path.rglob("*")) if link.is_symlink()]
    return [*check_entry(path).files, *links, RECORD]


def _pull_parcel(remote: Remote, parcel: Parcel, force: bool, result: Transferred, progress: Progress | None) -> None:
    name, final = parcel.name, cache_root() / parcel.name
    if (folder := folder_of(name)) and not is_prepared(cache_root() / folder):
        note(progress, f"Skipped {name}, as its prepared folder is not in this cache.")
        return
    with (
        in_use(cache_root() / folder) if folder else nullcontext(),
        staging(final, lambda: note(progress, f"Waiting for another process that is making {name}.")) as work,
    ):
        if not force and _is_sound(name, final):
            result.already_there.append(name)
            return
        # An area of our own, since an interrupted `prepare` may have left a folder here that its journal vouches for.
        area = work / "pull"
        shutil.rmtree(area, ignore_errors=True)
        if parcel.nbytes > (free := free_disk(work)):
            raise ResourceError(
                f"{name} takes {format_size(parcel.nbytes)}, and {cache_root()} has {format_size(free)} free.",
                "Run `neuron-prep cache prune`, or point NEURON_LOADER_CACHE at a larger disk.",
            )
        try:
            parcels.receive(remote, parcel, area / "new", _meter(f"Pulling {name}", parcel.nbytes, progress))
            with _blaming_the_parcel():
                _require_as_named(parcel, area / "new", final)
                _put_in_place(name, area, final)
        finally:
            shutil.rmtree(area, ignore_errors=True)
        discard(work)
    result.copied.append(name)
    result.copied_bytes += parcel.nbytes


def _require_as_named(parcel: Parcel, new: Path, final: Path) -> None:
    """The bytes are as they were sent. Is the parcel also what its name says, with no file more or less?"""
    if is_folder(parcel.name):
        manifest = open_folder(new).manifest
        agrees = _name_in_cache(manifest) == parcel.name and set(parcel.files) == {*manifest.files, MANIFEST}
    else:
        files = dict(parcel.files)
        agrees = files.pop(RECORD, None) is not None and files == Entry.decode((new / RECORD).read_bytes(), final).files
    if not agrees:
        raise NeuronLoaderError("Its files are not those that its name stands for.", "Push it again with --force.")


def _put_in_place(name: str, area: Path, final: Path) -> None:
    if final.exists():
        with try_claim(final) as is_free:
            pass
        if not is_free or not (is_folder(name) or remove_entry(final)):
            raise NeuronLoaderError(f"{final} is in use.", "Pull it again later.")
    publish(area, final)


def _is_sound(name: str, path: Path) -> bool:
    try:
        open_folder(path) if is_folder(name) else check_entry(path)
    except NeuronLoaderError:
        return False
    return True


def _name_in_cache(manifest: Manifest) -> str:
    """Where `prepare` looks for this folder, wherever it was made."""
    settings = manifest.settings
    return f"weights/{folder_name(str(manifest.source['model']), settings.layout, settings.tp, manifest.key)}"


def _is_wanted(name: str, only: Only) -> bool:
    return only is None or is_folder(name) == (only == "weights")


def _nothing_found(place: str, names: Sequence[str], remedy: str) -> InputError:
    matching = f" that matches {' or '.join(map(repr, names))}" if names else ""
    return InputError(f"{place} has nothing to copy{matching}.", remedy)


def _meter(title: str, total: int, progress: Progress | None) -> Callable[[int], None]:
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress and count:
            progress(Event("progress", title, done, total))

    return advance


@contextmanager
def _blaming_the_parcel() -> Iterator[None]:
    try:
        yield
    except NeuronLoaderError as error:
        raise UnsoundError(error.message, error.remedy) from error


@contextmanager
def _carrying_on(name: str, result: Transferred, progress: Progress | None) -> Iterator[None]:
    """A fault in one parcel does not hold up the rest. A fault in the store or the disk does."""
    try:
        yield
    except UnsoundError as error:
        warn(progress, f"{name} was not copied. {error}")
        result.failed.append(name)
