"""Time and peak memory of `cache push` and `cache pull`, beside rclone and s5cmd with as many connections.

    scripts/on-loopback python -m benchmarks.s3_copy PREPARED_FOLDER WORK_DIR [WAY ...] [--rounds 3] [--rate 80]

S3 is `benchmarks.s3_server`. Each run is a new process that reads the folder from the disk, or writes it there, and its
seconds include a final `sync`. The peers' checks of whole files are off. A peer that is not on PATH is left out.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

import neuron_loader
from benchmarks import s3_server
from benchmarks.measure import evict, measure, settle
from benchmarks.s3_server import SINK, serving
from neuron_loader.io.prefetch import CONNECTIONS
from neuron_loader.stream.linux import read_ahead
from neuron_loader.units import MiB

STORE = "bucket/store"
FILES_AT_ONCE = 4
WAYS = [f"{verb}-{tool}" for verb in ("pull", "push") for tool in ("ours", "rclone", "s5cmd")]


def rclone(source, target, files):
    streams = CONNECTIONS // files
    flags = f"--transfers {files} --multi-thread-streams {streams} --s3-upload-concurrency {streams}"
    flags += " --multi-thread-cutoff 8M --s3-upload-cutoff 8M --s3-chunk-size 8M --ignore-checksum --fast-list"
    flags += " --s3-disable-checksum --s3-provider Other --s3-env-auth --s3-list-version 2 --s3-no-check-bucket"
    return ["rclone", "copy", *(str(place).replace("s3://", ":s3:") for place in (source, target)), *flags.split()]


def s5cmd(source, target, files):
    return ["s5cmd", "--numworkers", files, "cp", "--concurrency", CONNECTIONS // files, f"{source}/*", f"{target}/"]


def command_of(way, folder, stored, out):
    verb, tool = way.split("-")
    if tool == "ours":
        arguments = [f"s3://{STORE}"] if verb == "pull" else [f"s3://{SINK}/store", folder]
        return [sys.executable, "-m", "neuron_loader", "cache", verb, *arguments, "--only", "weights"]
    places = (f"s3://{stored}", out) if verb == "pull" else (folder, f"s3://{SINK}/store")
    return {"rclone": rclone, "s5cmd": s5cmd}[tool](*places, min(FILES_AT_ONCE, len(weights_in(folder))))


def weights_in(folder):
    return sorted((path.name, path.stat().st_size) for path in folder.rglob("*.safetensors"))


def run(way, folder, root, endpoint):
    [stored] = (root / STORE / "weights").iterdir()
    shutil.rmtree(root / SINK, ignore_errors=True)
    (root / SINK).mkdir()
    with tempfile.TemporaryDirectory(dir=root.parent) as name:
        out = Path(name)
        evict(folder)
        settle(out)
        if way.startswith("pull"):  # the server has its files in memory, so that the disk is the client's alone
            for path in stored.rglob("*.safetensors"):
                read_ahead(path, 0, path.stat().st_size)
        places = {"NEURON_LOADER_CACHE": name, "RCLONE_S3_ENDPOINT": endpoint, "S3_ENDPOINT_URL": endpoint}
        figures = measure(command_of(way, folder, stored.relative_to(root), out), out, places)
        if weights_in(out if way.startswith("pull") else root / SINK) != weights_in(folder):
            raise RuntimeError(f"{way} did not copy every weights file")
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("ways", nargs="*", help=f"of {', '.join(WAYS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rate", type=int, default=s3_server.RATE // MiB, help="MiB/s of each connection")
    arguments = parser.parse_args()
    s3_server.RATE = arguments.rate * MiB
    folder, root = arguments.folder.absolute(), arguments.work.absolute() / "s3"
    neuron_loader.push_cache(root / STORE, folder, only="weights")

    runs = {way: [] for way in arguments.ways or WAYS if way.endswith("ours") or shutil.which(way.split("-")[1])}
    with serving(root):
        for way in [*runs] * arguments.rounds:  # in turn, so that a busy spell on the machine is shared
            runs[way].append(run(way, folder, root, os.environ["AWS_ENDPOINT_URL"]))
            print(way, runs[way][-1], file=sys.stderr)

    print("| way | seconds (range) | CPU seconds | peak RSS, MiB |\n|---|---|---|---|")
    for way, results in runs.items():
        seconds, cpu, peaks = ([each[key] for each in results] for key in ("seconds", "cpu", "peak_rss"))
        times = f"{median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
        print(f"| {way} | {times} | {median(cpu):.1f} | {max(peaks) / MiB:.0f} |")


if __name__ == "__main__":
    main()
