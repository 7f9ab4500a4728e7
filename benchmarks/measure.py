"""Runs one command with a cold page cache, and records its time and its memory."""

import os
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager

EVICT_SECONDS = 0.25


def evict(folder, flush=True):
    """Drop a folder's files from the page cache. Unlike drop_caches, this needs no privileges."""
    for path in folder.rglob("*.safetensors"):
        with path.open("rb") as file:
            if flush:
                os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def kept_cold(folder):
    """For a loopback server's files. A real server's page cache would not take the client's RAM."""
    ended = threading.Event()

    def keep():
        while not ended.wait(EVICT_SECONDS):
            evict(folder, flush=False)

    keeper = threading.Thread(target=keep)
    keeper.start()
    try:
        yield
    finally:
        ended.set()
        keeper.join()


def settle(work):
    """Let the disk finish discarding the last run's files, which would otherwise count against the next."""
    for _ in range(2):
        subprocess.run(["sync", "-f", work], check=True)
        time.sleep(1)


def measure(command, work, environment=None):
    """Seconds include a `sync` of `work`'s file system, so that every command pays for getting its bytes to disk."""
    with tempfile.NamedTemporaryFile("r") as report, tempfile.TemporaryFile("w+") as log:
        # GNU time, because a child of this process would inherit its ru_maxrss.
        timed = ["time", "-o", report.name, "-f", "%M %U %S", *map(str, command)]
        began = time.monotonic()
        status = subprocess.call(timed, stdout=log, stderr=log, env={**os.environ, **(environment or {})})
        subprocess.run(["sync", "-f", work], check=True)
        seconds = time.monotonic() - began
        if status:
            log.seek(0)
            raise RuntimeError(f"{command} ended with {status}:\n{log.read()[-2000:]}")
        peak, user, system = map(float, report.read().split())
    return {"seconds": seconds, "cpu": user + system, "peak_rss": peak * 1024}


def cached_bytes(folder):
    """How much of the files under `folder` is in the page cache, clean or dirty."""
    files = [str(path) for path in folder.rglob("*.safetensors")]
    listing = subprocess.run(["fincore", "--bytes", "--noheadings", "--output", "RES", *files], capture_output=True)
    return sum(map(int, listing.stdout.split()))
