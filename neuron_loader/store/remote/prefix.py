"""Sees to it that a prefix in S3 is written once, for one model, with no lock.

The first writer claims the prefix for its job with a conditional put. Our bytes depend only on the job, so a second
writer with that job may join in, and one with another is refused. Every file is written only if it is absent. The
manifest comes last, and from then on it stands in for the claim, which is removed. It alone holds a time, and the first
writer's stands.
"""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from neuron_loader.errors import InputError
from neuron_loader.events import Progress, warn
from neuron_loader.io.bucket import Bucket
from neuron_loader.io.local import LocalFile
from neuron_loader.io.source import SourceChangedError
from neuron_loader.io.waiting import DaemonPool
from neuron_loader.store.checking import Sources, edited_files
from neuron_loader.store.disk.links import EXPORTED
from neuron_loader.store.formats import legacy
from neuron_loader.store.formats.manifest import MANIFEST, MANIFEST_LIMIT
from neuron_loader.store.formats.records import DamagedError, typed
from neuron_loader.store.ownership import ForeignFileError, is_set_aside, made_by_us, name_aside
from neuron_loader.store.remote.folder import RemoteFolder, fetch_entry, fetch_manifest

logger = logging.getLogger(__name__)

WORK = ".neuron-loader.partial/"
"""Under a prefix, all that is there only while a folder is being written."""
CLAIM, JOURNAL, UPLOADS = f"{WORK}claim.json", f"{WORK}journal", f"{WORK}uploads.json"

_AT_ONCE = 8
_MOST_OBJECTS = 20_000  # more than any folder has, so that a whole bucket is refused without being listed


class Claim(NamedTuple):
    """What a prefix is being filled with, until it has a manifest."""

    job: str
    """The id of the job, or nothing if no job may carry on from what is there."""
    model: str
    files: list[str]
    config: str = ""
    """The text of config.json. It names the first writer's batch size, which is in no key, so others adopt it."""


class PublishedError(Exception):
    """Another writer has published a folder under the prefix meanwhile."""


def claim(bucket: Bucket, ours: Claim) -> Claim:
    """Claim a prefix or join an equal claim, and return the claim that holds."""
    files, held = _list(bucket), _read_claim(bucket)
    if held is None and all(is_set_aside(name) or name in (JOURNAL, UPLOADS) for name in files):
        create(bucket, CLAIM, json.dumps(ours).encode())
        held = _read_claim(bucket)
    _require_unpublished(bucket)  # after reading the claim, since a writer removes that once it has published
    if held and held.job == ours.job:
        _require_only_ours(bucket, files, held)
        logger.debug("%s is claimed for job %s", bucket.url, held.job)
        return held
    if held is None:
        _require_only_ours(bucket, files, None)
    raise InputError(
        f"{bucket.url} is claimed by another run, for {held.model if held else 'another folder'}, "
        "and a prefix is written once.",
        f"{new_prefix(bucket, ours.job)} If that run has ended for good, --force removes what it wrote.",
    )


def require_claim(bucket: Bucket, ours: Claim) -> None:
    """Refuse to go on if the claim has gone, as when a second writer has finished or has used --force."""
    if (held := _read_claim(bucket)) and held.job == ours.job:
        return
    _require_unpublished(bucket)
    raise InputError(f"Another run has taken {bucket.url} with --force.", new_prefix(bucket, ours.job))


def new_prefix(bucket: Bucket, key: str) -> str:
    """Return the advice to use another prefix, with a name that this key would keep for itself."""
    separator = "-" if bucket.url.count("/") > 2 else "/"
    return f"Give --out a new prefix, such as {bucket.url}{separator}{key[-8:]}."


def remove_folder(bucket: Bucket, progress: Progress | None) -> None:
    """Remove our folder or an abandoned claim, the manifest first. Edited files are kept under other names."""
    files, held = _list(bucket), _read_claim(bucket)
    _require_only_ours(bucket, files, held)
    if not (names := [name for name in files if name != CLAIM and not is_set_aside(name)]) and not held:
        return
    warn(progress, f"Removing what is at {bucket.url}. Hosts cannot start from it until the new folder is written.")
    _keep_edits(bucket, files, progress)
    ours = {*names, *(held.files if held else ())}
    raw = json.dumps(Claim("", "a folder that was being removed", sorted(ours))).encode()
    bucket.put(CLAIM, [raw], len(raw))  # shows the files to be ours once the manifest has gone, in case we are killed
    for manifest in (legacy.STAGED + MANIFEST, MANIFEST):
        bucket.remove(manifest)
    ours |= legacy.claimed_names(files)
    bucket.abort_uploads("", lambda name: name in ours or name.startswith(WORK))
    with DaemonPool(min(_AT_ONCE, len(names))) as pool:
        list(pool.map(bucket.remove, names))
    bucket.remove(CLAIM)


def tidy(bucket: Bucket, folder: RemoteFolder) -> None:
    """Remove the claim and the unfinished uploads beside a published folder. A reader may lack the right to."""
    with suppress(InputError):
        bucket.abort_uploads("", lambda name: name in folder.manifest.files)
        for name in (JOURNAL, UPLOADS, CLAIM):
            bucket.remove(name)


def create(bucket: Bucket, name: str, data: bytes) -> bool:
    """Write an object unless it exists, and return whether it is known to hold `data`."""
    return bucket.put(name, [data], len(data), overwrite=False)


def create_from(bucket: Bucket, name: str, path: Path) -> bool:
    """Upload a file unless its object exists, and return whether the object is known to be this file."""
    file = LocalFile(path)
    return bucket.put(name, file.stream(0, file.size), file.size, overwrite=False)


def read_work(bucket: Bucket, name: str) -> bytes | None:
    """Return the latest bytes of an object in the work area, or None if it is absent."""
    while source := bucket.files(WORK, _MOST_OBJECTS).get(name):
        with suppress(SourceChangedError):  # another writer has just written or removed it
            return source.read(0, MANIFEST_LIMIT)
    return None


def _read_claim(bucket: Bucket) -> Claim | None:
    if (raw := read_work(bucket, CLAIM)) is None:
        return None
    try:
        job, model, files, config = json.loads(raw)
        return Claim(typed(job, str), typed(model, str), typed(files, list[str]), typed(config, str))
    except (ValueError, TypeError, RecursionError):
        return Claim("", "an unknown model", [])


def _require_unpublished(bucket: Bucket) -> None:
    if bucket.size(MANIFEST) is not None:
        raise PublishedError


def _list(bucket: Bucket) -> Sources:
    """Return the prefix's objects, without the empty ones by which S3's console shows a folder."""
    return {name: it for name, it in bucket.files("", _MOST_OBJECTS).items() if it.size or name.rpartition("/")[2]}


def _require_only_ours(bucket: Bucket, files: Sources, held: Claim | None) -> None:
    claimed = {*(held.files if held else ()), *legacy.claimed_names(files)}
    is_listed: Callable[[str], bool] = is_set_aside
    if MANIFEST in files:
        is_listed = made_by_us(lambda: fetch_manifest(files), lambda key: fetch_entry(files, key))
        # `aws s3 sync` follows a local folder's links to its set, and so copies the files that they lead to.
        claimed |= {name for name in EXPORTED if any(other.endswith(f"/{name}") for other in files)}
    for name in sorted(files):
        if not (name.startswith(WORK) or name in claimed or is_listed(name)):
            raise ForeignFileError(bucket.url, name)


def _keep_edits(bucket: Bucket, files: Sources, progress: Progress | None) -> None:
    if MANIFEST not in files:
        return
    with suppress(DamagedError):
        for name in edited_files(files, fetch_manifest(files).files):
            aside, source = name_aside(name, files), files[name]
            bucket.put(aside, source.stream(0, source.size), source.size)
            warn(progress, f"{bucket.url}/{name} had been changed. It is made anew, and that one is kept as {aside}.")
