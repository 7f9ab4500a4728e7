"""Readies a folder for a library that opens the weights files itself, and hands them to the device unchecked."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from neuron_loader.errors import MismatchError
from neuron_loader.events import Progress
from neuron_loader.store.checking import require_sound
from neuron_loader.store.disk import files_under, remove
from neuron_loader.store.locks import in_use
from neuron_loader.store.manifest import WEIGHTS, Folder


@contextmanager
def loadable(folder: Folder, graphs: Path, progress: Progress | None) -> Iterator[Path]:
    """A folder with the files of the set `graphs`, and in it `weights`, which leads to weights that are sound."""
    with in_use(graphs):
        require_sound(folder, progress)
        if link_weights(folder, graphs):
            yield graphs
            return
        if (graphs / WEIGHTS).is_symlink() and (graphs / WEIGHTS).exists():
            raise MismatchError(
                f"{graphs / min(folder.manifest.weights)} does not fit these graphs: it lies in another folder.",
                f"Delete the link {graphs / WEIGHTS}, and it will be made again.",
            )
        with tempfile.TemporaryDirectory(prefix="neuron-loader-") as view:
            for path in {*graphs.iterdir(), folder.path / WEIGHTS} - {graphs / WEIGHTS}:
                Path(view, path.name).symlink_to(path)
            yield Path(view)


def link_weights(folder: Folder, graphs: Path) -> bool:
    """Give a set its link to the folder's weights, if the disk allows. Copying a folder may drop or follow the link."""
    link, weights = graphs / WEIGHTS, folder.path / WEIGHTS
    with suppress(OSError):
        if not link.exists() or _is_second_copy(link, folder):
            remove(link)
            link.symlink_to(os.path.relpath(weights, graphs) if folder.path in graphs.parents else weights)
    return link.exists() and link.samefile(weights)


def _is_second_copy(link: Path, folder: Folder) -> bool:
    names = (file.relative_to(link.parent).as_posix() for file in files_under(link))
    return not link.is_symlink() and not link.samefile(folder.path / WEIGHTS) and set(names) <= {*folder.manifest.files}
