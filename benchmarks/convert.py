"""Conversion beside its peers: prints the tables of docs/performance.md.

    python -m benchmarks.convert WORK_DIR [--rounds 3] [--only WAY ...]

WORK_DIR needs 60 GB, and keeps the checkpoints and results.json. Each round runs every way once, in order, and a
ratio is the median of the rounds' own ratios. A peer whose library cannot be imported is left out, with a line to
say so.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import threading
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest import mock

import neuron_loader
from benchmarks.make_checkpoint import SHAPES, make_checkpoint
from benchmarks.make_fine_tune import make_adapter, make_edition
from benchmarks.measure import cached_bytes, evict, kept_cold, measure, settle
from neuron_loader.checkpoint.local import LocalFile
from neuron_loader.checkpoint.safetensors_file import read_safetensors
from neuron_loader.store.manifest import hash_range, is_prepared, read_manifest
from neuron_loader.units import GiB, KiB, MiB, format_size
from tests.support.hub import REPO, serving

CHECKPOINTS = {
    "32 layers": SHAPES["llama-3-8b"],
    "8 layers": {**SHAPES["llama-3-8b"], "num_hidden_layers": 8},
    "2 layers": {**SHAPES["llama-3-8b"], "num_hidden_layers": 2},
    "1 Mixtral layer": {**SHAPES["mixtral-8x7b"], "num_hidden_layers": 1},
}
EDITIONS = {"8 layers in FP8": "fp8", "8 layers in GPTQ": "gptq"}
LATENCY = 0.03
SOURCE, ADAPTER, OUT = "{source}", "{adapter}", "{out}"


class Way(NamedTuple):
    command: list
    checkpoint: str = "32 layers"
    needs: str | None = None
    same_as: str | None = None
    """The way of ours whose tensors this one must reproduce."""
    in_ram: bool = False


def ours(*flags, model=SOURCE, program=("-m", "neuron_loader")):
    fixed = ["--layout", "tnx", "--for-vllm", "none", "--compile", "skip", "--out", OUT]
    return [sys.executable, *program, model, *fixed, *flags]


def peer(name, *flags, model=SOURCE):
    return [sys.executable, "-m", f"benchmarks.peers.{name}", model, OUT, *flags]


COPY = ["cp", "-rL", SOURCE, OUT]
DIRECT_COPY = (
    'mkdir "$1" && cd "$0" && printf "%s\\n" *.safetensors | '
    'xargs -P 4 -I {} dd if={} of="$1"/{} bs=16M iflag=direct oflag=direct'
)
NUMPY_ONLY = (
    "import sys; sys.modules['neuron_loader.native._kernels'] = None; from neuron_loader.cli.main import main; main()"
)
FROM_PRETRAINED = (
    "import sys, transformers as t; t.LlamaForCausalLM.from_pretrained(sys.argv[1], low_cpu_mem_usage=True)"
)
WAYS = {
    "ours": Way(ours()),
    "dd": Way(["sh", "-c", DIRECT_COPY, SOURCE, OUT]),
    "ours, 128 MiB": Way(ours("--max-memory", "128MiB"), same_as="ours"),
    "ours, tp 32": Way(ours("--tp", "32")),
    "ours, 2 layers": Way(ours(), "2 layers"),
    "cp": Way(COPY),
    "torch script with Run:ai": Way(peer("torch_script", "--runai"), needs="runai_model_streamer", same_as="ours"),
    "torch script": Way(peer("torch_script"), needs="torch", same_as="ours"),
    "ours, NumPy only": Way(ours(program=("-c", NUMPY_ONLY)), same_as="ours"),
    "ours, 96 MiB": Way(ours("--max-memory", "96MiB"), same_as="ours"),
    "ours, streamed": Way(ours(model=REPO), same_as="ours"),
    "download, then ours": Way(ours("--keep-download", model=REPO)),
    "ours, s8": Way(ours("--quantize", "s8")),
    "torch script, s8": Way(peer("torch_script", "--s8"), needs="torch", same_as="ours, s8"),
    "ours, embedding on device": Way(ours("--neuron-config", '{"on_device_embedding": true}'), "8 layers"),
    "TNx's own save": Way(peer("tnx_save"), "8 layers", "transformers_neuronx", "ours, embedding on device"),
    "from_pretrained": Way([sys.executable, "-c", FROM_PRETRAINED, SOURCE], "8 layers", "transformers"),
    "ours, nxdi": Way(ours("--layout", "nxdi"), "8 layers"),
    "NxDI's own sharder": Way(peer("nxdi_sharder"), "8 layers", "neuronx_distributed_inference", "ours, nxdi"),
    "ours, RAM to RAM": Way(ours(), "8 layers", in_ram=True),
    "cp, RAM to RAM": Way(COPY, "8 layers", in_ram=True),
    "torch script, RAM to RAM": Way(peer("torch_script"), "8 layers", "torch", in_ram=True),
    "ours, Mixtral, 128 MiB": Way(ours("--max-memory", "128MiB"), "1 Mixtral layer"),
    "ours, 8 layers": Way(ours(), "8 layers"),
    "ours, adapter": Way(ours(model=ADAPTER), "8 layers"),
    "ours, adapter, 128 MiB": Way(ours("--max-memory", "128MiB", model=ADAPTER), "8 layers", same_as="ours, adapter"),
    "PEFT's merge and save": Way(peer("peft_merge", model=ADAPTER), "8 layers", "peft"),
    "ours, 8 layers, f16": Way(ours("--dtype", "f16"), "8 layers"),
    "ours, 8 layers, s8": Way(ours("--quantize", "s8"), "8 layers"),
    "ours, 8 layers, fp8": Way(ours("--quantize", "fp8"), "8 layers"),
    "ours, from FP8": Way(ours(), "8 layers in FP8"),
    "ours, from GPTQ": Way(ours(), "8 layers in GPTQ"),
}
RATIOS = [
    ("ours", "cp", "seconds"),
    ("ours", "dd", "seconds"),
    ("ours, NumPy only", "ours", "seconds"),
    ("torch script", "ours", "seconds"),
    ("torch script with Run:ai", "ours", "seconds"),
    ("TNx's own save", "ours, embedding on device", "seconds"),
    ("ours, 128 MiB", "ours", "seconds a byte"),
    ("ours, 96 MiB", "ours", "seconds a byte"),
    ("ours, tp 32", "ours", "seconds a byte"),
    ("ours, 2 layers", "ours", "seconds a byte"),
    ("download, then ours", "ours, streamed", "seconds"),
    ("torch script, s8", "ours, s8", "seconds"),
    ("NxDI's own sharder", "ours, nxdi", "seconds"),
    ("ours, RAM to RAM", "cp, RAM to RAM", "seconds"),
    ("PEFT's merge and save", "ours, adapter", "seconds"),
    ("ours, adapter", "ours, 8 layers", "cpu"),
    ("ours, from FP8", "ours, 8 layers", "cpu"),
    ("ours, from GPTQ", "ours, 8 layers", "cpu"),
]


def checkpoint_of(way, work):
    folder = work / way.checkpoint.replace(" ", "-")
    if (folder / "config.json").exists():
        return folder
    if way.checkpoint in EDITIONS:
        return make_edition(folder, CHECKPOINTS["8 layers"], EDITIONS[way.checkpoint])
    return make_checkpoint(folder, CHECKPOINTS[way.checkpoint])


def run(way, work, checksums):
    """`checksums` is what the way must reproduce, or None. Returns its figures, and its own checksums if it is ours."""
    source = checkpoint_of(way, work)
    with tempfile.TemporaryDirectory(dir="/dev/shm" if way.in_ram else work) as name, serving(source, LATENCY) as hub:
        scratch, out = Path(name), Path(name, "out")
        if way.in_ram:
            source = shutil.copytree(source, scratch / "source")
        adapter = make_adapter(scratch / "adapter", source) if ADAPTER in way.command else None
        evict(source)
        evict(scratch)
        settle(work)
        command = [{SOURCE: source, ADAPTER: adapter, OUT: out}.get(word, word) for word in way.command]
        places = {"HF_ENDPOINT": hub.url, "HF_HOME": f"{name}/hub", "NEURON_LOADER_CACHE": f"{name}/cache"}
        with kept_cold(source) if REPO in command else nullcontext():
            figures = measure(command, scratch, {**places, "HF_TOKEN": "dummy", "HF_HUB_DISABLE_XET": "1"})
        files = {str(path.relative_to(out)): path for path in out.rglob("*.safetensors")}
        figures["bytes"] = sum(path.stat().st_size for path in files.values())
        figures["fetched"] = sum(size for *_, size in hub.sent) / sum(file.stat().st_size for file in source.iterdir())
        figures["seconds a byte"] = figures["seconds"] / max(1, figures["bytes"])
        own = None
        if is_prepared(out):
            own = {name: record.tensors for name, record in read_manifest(out).files.items() if record.tensors}
        if checksums and checksums != (own or {name: _tensor_checksums(path) for name, path in files.items()}):
            raise RuntimeError(f"{way.command} did not write the tensors of {way.same_as!r}")
        return figures, own


def _tensor_checksums(path):
    tensors = read_safetensors(LocalFile(path))
    return {key: hash_range(path, tensor.offset, tensor.nbytes).hexdigest() for key, tensor in tensors.items()}


def watch_writes(work, **keywords):
    """The share of bytes written in long runs, and the most of the output that was ever in the page cache."""
    sizes, peak, pwrite, ended = [], 0, os.pwrite, threading.Event()

    def counting(fd, data, offset):
        sizes.append(len(data))
        return pwrite(fd, data, offset)

    def watch():
        nonlocal peak
        while not ended.wait(0.5):
            peak = max(peak, cached_bytes(Path(scratch)))

    with tempfile.TemporaryDirectory(dir=work) as scratch, mock.patch("os.pwrite", counting):
        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            source = checkpoint_of(WAYS["ours"], work)
            neuron_loader.prepare(
                source, out=f"{scratch}/out", layout="tnx", for_vllm="none", compile="skip", **keywords
            )
        finally:
            ended.set()
            watcher.join()
    return sum(size for size in sizes if size >= 256 * KiB) / sum(sizes), peak


def print_tables(results):
    print("| way | checkpoint | seconds (range) | CPU seconds | peak RSS, MiB | peak dirty, MiB | GiB read, written |")
    print("|---" * 7 + "|")
    for name, runs in results.items():
        seconds = [each["seconds"] for each in runs]
        rss, dirty = (max(each[key] for each in runs) / MiB for key in ("peak_rss", "peak_dirty"))
        cpu, read, written = (median(each[key] for each in runs) for key in ("cpu", "disk_read", "disk_written"))
        print(
            f"| {name} | {WAYS[name].checkpoint} | {median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f}) "
            f"| {cpu:.1f} | {rss:.0f} | {dirty:.0f} | {read / GiB:.1f}, {written / GiB:.1f} |"
        )
    print("\n| ratio | of | median (range) |\n|---|---|---|")
    for first, second, key in RATIOS:
        if first in results and second in results:
            ratios = [a[key] / b[key] for a, b in zip(results[first], results[second], strict=True)]
            print(f"| {first} / {second} | {key} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |")
    if streamed := results.get("ours, streamed"):
        print(f"\nStreaming fetched {max(each['fetched'] for each in streamed):.5f} times the checkpoint.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="0 prints the last run's results again")
    parser.add_argument("--only", nargs="+", choices=WAYS, metavar="WAY")
    arguments = parser.parse_args()
    work, ways = arguments.work.absolute(), {name: WAYS[name] for name in arguments.only or WAYS}
    work.mkdir(parents=True, exist_ok=True)
    for name, way in list(ways.items()):
        if way.needs and not find_spec(way.needs):
            print(f"Left out {name}: {way.needs} cannot be imported.")
            del ways[name]

    results, checksums = {}, {}
    for index in range(arguments.rounds):
        for name, way in ways.items():
            figures, checksums[name] = run(way, work, None if index else checksums.get(way.same_as))
            results.setdefault(name, []).append(figures)
            print(f"round {index + 1}, {name}: {figures['seconds']:.1f} s, CPU {figures['cpu']:.1f} s", file=sys.stderr)
        (work / "results.json").write_text(json.dumps(results))
    results = json.loads((work / "results.json").read_text())
    print_tables(results)
    if arguments.rounds and not arguments.only:
        for keywords in ({"tp": 2}, {"tp": 32}):
            share, cached = watch_writes(work, **keywords)
            print(f"{keywords}: {share:.2%} of bytes in long runs; at most {format_size(cached)} of output cached.")


if __name__ == "__main__":
    main()
