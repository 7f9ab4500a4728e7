"""Remembers which local weights files were checked, so that they need not be read again.

A file is known to be untouched while its inode, size and times stay as they were when we wrote or checked it: the
kernel sets the change time on every write, and no call can put it back. These stamps are an attribute of the manifest,
where every container that mounts the folder finds them, or a memo in the cache if the disk will not take that.
"""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from neuron_loader.events import Progress, counter
from neuron_loader.host.stages import stage
from neuron_loader.io.remote import memorise, recall
from neuron_loader.store.checking import Fault, check_files, local_files
from neuron_loader.store.formats.manifest import MANIFEST, Folder, Manifest, checksum

_ATTRIBUTE = "user.neuron_loader.checked"
_SECOND = 10**9


def check_folder(root: Path, manifest: Manifest, progress: Progress | None) -> list[Fault]:
    """Read every file that the manifest lists, whatever its stamp, and stamp the weights that are valid."""
    stamps, advance = _stamps(root, manifest), counter(progress, "Verifying", manifest.nbytes)
    faults = check_files(local_files(root, manifest.files), manifest.files, advance)
    damaged = {fault.file for fault in faults}
    _remember(root, manifest, [stamp for name, stamp in stamps.items() if name not in damaged])
    return faults


def check_touched_weights(folder: Folder, progress: Progress | None) -> list[Fault]:
    """Read each weights file that is not known to be untouched. Those that a mirror has not fetched do not count."""
    root, manifest = folder.path, folder.manifest
    stamps, known = _stamps(root, manifest), _recall(root, manifest)
    expected = stamps if folder.origin else manifest.weights
    unknown = {name: manifest.files[name] for name in expected if stamps.get(name) not in known}
    advance = counter(progress, "Checking the weights", sum(record.size for record in unknown.values()))
    if not unknown:
        return []
    with stage("checking", "disk", threads=1):
        faults = check_files(local_files(root, unknown), unknown, advance)
    if not faults:
        _remember(root, manifest, stamps.values())
    return faults


def mark_valid(root: Path, manifest: Manifest) -> None:
    """Stamp the weights as they stand, because we have just written them."""
    _remember(root, manifest, _stamps(root, manifest).values())


def _stamps(root: Path, manifest: Manifest) -> dict[str, str]:
    """Return each weights file's stamp, once the disk's clock has ticked, so that any later write changes it."""
    stamps = {}
    for name, record in manifest.weights.items():
        with suppress(OSError):
            stat = (root / name).stat()
            tick = _SECOND // 50 if stat.st_ctime_ns % _SECOND else _SECOND
            time.sleep(min(max(stat.st_ctime_ns + tick - time.time_ns(), 0), tick) / _SECOND)
            fields = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, record
            stamps[name] = checksum(repr(fields).encode())
    return stamps


def _recall(root: Path, manifest: Manifest) -> Collection[str]:
    """Return the stamps that were saved. A memo comes first: it may withdraw what a read-only folder still says."""
    if memo := recall(_memo_name(root, manifest)):
        return set(memo["stamps"])
    with suppress(OSError):
        return os.getxattr(root / MANIFEST, _ATTRIBUTE).decode("latin-1").split()
    return ()


def _remember(root: Path, manifest: Manifest, stamps: Collection[str]) -> None:
    if set(stamps) == set(_recall(root, manifest)):
        return
    with suppress(OSError):
        os.setxattr(root / MANIFEST, _ATTRIBUTE, " ".join(stamps).encode())
    if set(stamps) != set(_recall(root, manifest)):
        memorise(_memo_name(root, manifest), {"stamps": list(stamps)})


def _memo_name(root: Path, manifest: Manifest) -> str:
    return f"checked {manifest.key} {(root / MANIFEST).stat().st_ino}"
