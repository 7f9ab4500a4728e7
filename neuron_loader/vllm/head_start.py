"""Fetches a mirror's weights in a process of its own, while vLLM takes its time to start.

The plugin then finds them there, or waits for this process's lock. It also reports any failure, by meeting it again.
"""

import ctypes
import logging
import signal
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress

from neuron_loader.errors import NeuronLoaderError
from neuron_loader.store.disk.loading import files_to_fetch
from neuron_loader.store.formats.manifest import Folder, reading
from neuron_loader.store.remote.mirror import fetch_weights, open_anywhere
from neuron_loader.vllm.plugin import log_progress, logger

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def begin_fetching(folder: Folder, ranks: Collection[int] | None) -> None:
    """Start a child that fetches what a mirror lacks. It outlives our `exec` of vLLM, and dies when vLLM does."""
    if names := [name for name in files_to_fetch(folder, ranks) if not (folder.path / name).exists()]:
        subprocess.Popen(
            [sys.executable, "-m", __name__, folder.path, *names],
            stdin=subprocess.DEVNULL,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGINT, 0, 0, 0),
        )


def main() -> None:
    """Fetch the files that the arguments name, after the mirror's path."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job is born ignoring it
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    with suppress(NeuronLoaderError, OSError, KeyboardInterrupt), reading(folder := open_anywhere(sys.argv[1], None)):
        fetch_weights(folder, sys.argv[2:], log_progress())


if __name__ == "__main__":
    main()
