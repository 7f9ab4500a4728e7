"""Runs one command with a cold page cache, and records its time, its memory and the page cache of its output."""

import os
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

SAMPLE_SECONDS = 0.25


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
        while not ended.wait(SAMPLE_SECONDS):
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
        before = psutil.disk_io_counters()
        began, timeline, ended = time.monotonic(), [], threading.Event()
        child = subprocess.Popen(timed, stdout=log, stderr=log, env={**os.environ, **(environment or {})})

        def sample():
            while not ended.wait(SAMPLE_SECONDS):
                with suppress(psutil.Error):
                    rss = sum(process.memory_info().rss for process in psutil.Process(child.pid).children(True))
                    timeline.append((round(time.monotonic() - began, 2), rss, _dirty()))

        sampler = threading.Thread(target=sample)
        sampler.start()
        status = child.wait()
        ended.set()
        subprocess.run(["sync", "-f", work], check=True)
        seconds, after = time.monotonic() - began, psutil.disk_io_counters()
        sampler.join()
        if status:
            log.seek(0)
            raise RuntimeError(f"{command} ended with {status}:\n{log.read()[-2000:]}")
        peak, user, system = map(float, report.read().split())
    return {
        "seconds": seconds,
        "cpu": user + system,
        "peak_rss": peak * 1024,
        "peak_dirty": max((dirty for *_, dirty in timeline), default=0),
        "disk_read": after.read_bytes - before.read_bytes,
        "disk_written": after.write_bytes - before.write_bytes,
        "timeline": [(at, rss) for at, rss, _ in timeline],
    }


def cached_bytes(folder):
    """How much of the files under `folder` is in the page cache, clean or dirty."""
    files = [str(path) for path in folder.rglob("*.safetensors")]
    listing = subprocess.run(["fincore", "--bytes", "--noheadings", "--output", "RES", *files], capture_output=True)
    return sum(map(int, listing.stdout.split()))


def _dirty():
    """Of the whole machine, which should be otherwise idle."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(("Dirty:", "Writeback:")))
