"""The time from the command to the first token, for a first start and for a new host, beside unmodified NxD Inference.

    scripts/on-loopback python -m benchmarks.first_token WORK_DIR [--layers N] [--ours-only]

The model has Llama-3-8B's shapes and weights of zero. It comes from `benchmarks.s3_server`, at one rate for all
connections together. NxD Inference and torch-xla are real. The compiler takes a set time for each of the two graphs,
and the device is the CPU double, which reads every uploaded byte and keeps none. Each start is a new process.

With all 32 layers it takes 32 GB of disk, and NxD Inference alone takes most of 24 GiB of memory.
The floors are each stage alone: the bytes at the network's rate, `neuron-prep compile`, and a start from the disk.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

from benchmarks import s3_server
from benchmarks.make_checkpoint import SHAPES, make_checkpoint
from benchmarks.measure import evict, kept_cold
from neuron_loader.host.instances import find_instance
from neuron_loader.units import GiB, MiB
from tests.doubles import nxd, tnx

SMALL_HOST = 12 * GiB
OURS = """
import sys, neuron_loader
from benchmarks.peers.nxdi_start import first_token
def show(event):
    if event.message.startswith("Took "):
        print("neuron-loader:", event.message)
first_token(neuron_loader.load(sys.argv[1], layout="nxdi", for_vllm="none", tp=2, progress=show))
"""


class SharedRate:
    """Stands in for the server's `paced`, and holds all its connections together to one rate."""

    def __init__(self, rate):
        self.rate, self.free_at, self.lock = rate, 0.0, threading.Lock()

    def __call__(self, start, end):
        for offset in range(start, end, MiB):
            count = min(MiB, end - offset)
            with self.lock:
                self.free_at = turn = max(self.free_at, time.monotonic()) + count / self.rate
            time.sleep(max(0, turn - time.monotonic()))
            yield offset, count


def slow_compiler(folder, seconds):
    """Put the double of the compiler into `folder`, behind a wait."""
    folder.mkdir()
    (script := folder / "neuronx-cc").write_text(f'#!/bin/sh\nsleep {seconds}\nexec {tnx.BIN}/neuronx-cc "$@"\n')
    script.chmod(0o755)
    return folder


def disk_traffic():
    """Return the bytes that we and our ended children have read and written, less those deleted before the disk."""
    counts = {name: int(count) for name, count in map(str.split, Path("/proc/self/io").read_text().splitlines())}
    return counts["read_bytes:"], counts["write_bytes:"] - counts["cancelled_write_bytes:"]


def run(environment, host, name, *arguments):
    """Run Python with `host` as all of its disk, and print a row for its whole process tree."""
    folders = ("NEURON_LOADER_CACHE", "BASE_COMPILE_WORK_DIR", "NEURON_COMPILE_CACHE_URL")
    variables = os.environ | environment | {variable: str(host / variable) for variable in folders}
    with tempfile.TemporaryFile("w+") as log:
        began, before, peak = time.monotonic(), disk_traffic(), 0
        root = psutil.Popen([sys.executable, *map(str, arguments)], env=variables, stdout=log, stderr=subprocess.STDOUT)
        while not (ended := os.wait4(root.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):  # one has just ended
                memory = [process.memory_info() for process in (root, *root.children(recursive=True))]
                peak = max(peak, sum(each.rss - each.shared for each in memory))
            time.sleep(0.2)
        seconds, (_, status, usage) = time.monotonic() - began, ended
        log.seek(0)
        if status:
            sys.exit(f"{name} failed:\n{log.read()[-3000:]}")
        sys.stderr.writelines(line for line in log if line.startswith("neuron-loader:"))
    read, written = ((now - then) / GiB for now, then in zip(disk_traffic(), before, strict=True))
    cpu = usage.ru_utime + usage.ru_stime
    print(f"| {name} | {seconds:.0f} | {cpu:.0f} | {peak // MiB} | {read:.1f} | {written:.1f} |", flush=True)


@contextmanager
def only_available(nbytes):
    """Hold the rest of the memory meanwhile, so that the page cache is too small for the weights."""
    held = b"\1" * max(0, psutil.virtual_memory().available - nbytes)
    yield
    del held


def ours(start, host, bucket):
    start("First start: neuron-loader", "-c", OURS, "s3://bucket/checkpoint")
    [folder] = host.glob("NEURON_LOADER_CACHE/weights/*")
    for graphs in (folder / "graphs", folder.parents[1] / "graphs"):
        shutil.rmtree(graphs)
    start("Floor: compiling alone", "-m", "neuron_loader", "compile", folder, "--for-vllm=none")
    evict(folder)
    start("Floor: a later start from the disk", "-c", OURS, folder)
    evict(folder)
    for file in folder.glob("weights/*"):
        file.touch()  # as in a new container, whose files must be checked
    with only_available(SMALL_HOST):
        start("A new container, with 12 GiB of memory free", "-c", OURS, folder)
    for link in folder.glob("graphs/*/weights"):
        link.unlink()
    folder.rename(bucket / "prepared")
    shutil.rmtree(host)
    start("New host: neuron-loader", "-c", OURS, "s3://bucket/prepared")
    for done in (host, bucket / "prepared"):
        shutil.rmtree(done)


def unmodified(start, host, bucket):
    peer = "-m", "benchmarks.peers.nxdi_start"
    start("First start: NxD Inference alone", *peer, "first", "s3://bucket/checkpoint", host)
    evict((host / "compiled").rename(bucket / "compiled"))
    shutil.rmtree(host)
    start("New host: NxD Inference alone", *peer, "new-host", "s3://bucket/compiled", host)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rate", type=float, default=find_instance("inf2.xlarge").network_rate / MiB, help="MiB/s")
    parser.add_argument("--compiler-seconds", type=float, default=30, help="for each graph")
    parser.add_argument("--ours-only", action="store_true", help="for a depth that NxD Inference cannot hold")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work.absolute()) as scratch:
        host, bucket = Path(scratch, "host"), Path(scratch, "s3", "bucket")
        config = SHAPES["llama-3-8b"] | {"num_hidden_layers": arguments.layers}
        nbytes = sum(file.stat().st_size for file in make_checkpoint(bucket / "checkpoint", config, True).iterdir())
        environment = nxd.environment("drop")
        compiler = slow_compiler(Path(scratch, "bin"), arguments.compiler_seconds)
        environment["PATH"] = f"{compiler}{os.pathsep}{environment['PATH']}"

        print("| Start | Seconds | CPU seconds | Peak anonymous memory, MiB | Read, GiB | Written, GiB |")
        print("|---|---|---|---|---|---|")
        print(f"| Floor: the network | {nbytes / MiB / arguments.rate:.0f} | | | | |", flush=True)
        limited = mock.patch.object(s3_server, "paced", SharedRate(arguments.rate * MiB))
        with limited, s3_server.serving(bucket.parent), kept_cold(bucket):
            for stack in (ours,) if arguments.ours_only else (ours, unmodified):
                stack(partial(run, environment, host), host, bucket)


if __name__ == "__main__":
    main()
