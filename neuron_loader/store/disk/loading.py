"""Readies a folder for a library that opens the weights files itself, and hands them to the device unchecked."""

import re
import tempfile
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from neuron_loader.errors import MismatchError, NeuronLoaderError
from neuron_loader.events import Progress
from neuron_loader.host.stages import stage
from neuron_loader.io.background import in_background, result_of
from neuron_loader.io.locks import in_use
from neuron_loader.store.disk.links import WEIGHT_FOLDERS, link_to_folder, shared_with_sets, weights_folder
from neuron_loader.store.disk.stamps import check_touched_weights
from neuron_loader.store.formats.manifest import PREPARE_AGAIN, Folder
from neuron_loader.store.remote.mirror import fetch_weights

_RANK_FILE = re.compile(r".*/tp(\d+)_[^/]*")
_fetch: ContextVar[Future[None] | None] = ContextVar("fetch", default=None)


def files_to_fetch(folder: Folder, ranks: Collection[int] | None) -> list[str]:
    """Return the files that a mirror needs for these ranks, or for all. A library that we feed ourselves needs none."""
    if not folder.origin or weights_folder(folder) not in WEIGHT_FOLDERS:
        return []
    matches = filter(None, map(_RANK_FILE.fullmatch, folder.manifest.weights))
    return [match[0] for match in matches if not ranks or int(match[1]) in ranks]


@contextmanager
def fetching_ahead(folder: Folder, ranks: Collection[int] | None, progress: Progress | None) -> Iterator[None]:
    """Fetch a mirror's weights while the block gets the library and the graphs ready. `loadable` waits for them."""
    if not (names := files_to_fetch(folder, ranks)):
        yield
        return
    with in_background(lambda: fetch_weights(folder, names, progress)) as fetch:
        token = _fetch.set(fetch)
        try:
            yield
        finally:
            _fetch.reset(token)


@contextmanager
def loadable(
    folder: Folder, graphs: Path, progress: Progress | None, ranks: Collection[int] | None = None
) -> Iterator[Path]:
    """Yield a folder with the files of the set `graphs` and its links, for the library to load in the block.

    The weights are checked while the library reads them, so that the two share the page cache and the disk is read
    once. The block ends well only if they are valid: what it loaded must not be used before then.
    """
    with in_use(graphs):
        if fetch := _fetch.get():
            result_of(fetch)
        fetch_weights(folder, files_to_fetch(folder, ranks), progress)
        with _linked(folder, graphs) as path, in_background(lambda: _require_valid(folder, progress)) as check:
            try:
                with stage("loading", "device", threads=1):
                    yield path
            except Exception:
                result_of(check)  # damage explains the library's failure better than the library can
                raise
            result_of(check)


def _require_valid(folder: Folder, progress: Progress | None) -> None:
    if faults := check_touched_weights(folder, progress):
        raise NeuronLoaderError(f"{folder.path} is damaged: {faults[0]}.", PREPARE_AGAIN)


@contextmanager
def _linked(folder: Folder, graphs: Path) -> Iterator[Path]:
    """Yield the set itself or, if it cannot be given its links, a temporary folder of links."""
    if link_to_folder(folder, graphs):
        yield graphs
        return
    if (link := graphs / weights_folder(folder)).is_symlink() and link.exists():
        raise MismatchError(
            f"{graphs / min(folder.manifest.weights)} does not fit these graphs: it lies in another folder.",
            f"Delete the link {link}, and it will be made again.",
        )
    with tempfile.TemporaryDirectory(prefix="neuron-loader-") as view:
        paths = [*graphs.iterdir(), *(folder.path / name for name in shared_with_sets(folder))]
        for name, path in {path.name: path for path in paths}.items():
            Path(view, name).symlink_to(path)
        yield Path(view)
