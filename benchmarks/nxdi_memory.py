"""Peak host memory of NxD Inference's stages, for models of real sizes.

    python -m benchmarks.nxdi_memory trace WORK_DIR [CASE ...]
    python -m benchmarks.nxdi_memory whole WORK_DIR [MODEL]

`trace` needs only a config. It traces our way and, where that fits a small machine, the library's, and fails unless
their graphs are the same bytes. `whole` converts, compiles and loads Llama-3-8B's shapes, which takes 16 GB of disk,
and kills a stage that holds more than an inf2.xlarge has. MODEL is another, by its name in tests/families/shelf.json.

Both need the real NxD Inference and torch-xla. The tracer's thin layer, the compiler and the device are the CPU
double, which reads every uploaded byte and keeps none. So the Neuron runtime and compiler are not counted.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil

from benchmarks.make_checkpoint import SHAPES, make_checkpoint
from neuron_loader.backends.nxdi import compile as child
from neuron_loader.compiling.parallel import SlotLimits
from neuron_loader.host.memory import peak_rss
from neuron_loader.units import GiB, MiB
from tests.doubles import nxd
from tests.families import shelf

HOST_MEMORY = 15.3 * GiB
LLAMA, MIXTRAL = SHAPES["llama-3-8b"], SHAPES["mixtral-8x7b"]
LLAMA_70B = LLAMA | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_hidden_layers": 80,
}
# What vLLM asks for, which comes to ten buckets.
KEYWORDS = {
    "tp_degree": 2,
    "torch_dtype": "bfloat16",
    "batch_size": 4,
    "ctx_batch_size": 1,
    "seq_len": 2048,
    "enable_bucketing": True,
    "is_continuous_batching": True,
    "on_device_sampling_config": {"dynamic": True, "deterministic": False},
    "skip_sharding": True,
}
SHORT_PROMPTS = {"max_context_length": 128}  # longer ones go through a closed kernel of experts
# The config, more keywords, and whether the library's own way is run too.
CASES = {
    "8b": (LLAMA, {}, True),
    "8b-32-sequences": (LLAMA, {"batch_size": 32}, False),
    "70b-tp8": (LLAMA_70B, {"tp_degree": 8}, False),
    "mixtral-tp8": (MIXTRAL, {"tp_degree": 8, **SHORT_PROMPTS}, False),
    "mixtral-1-layer": (MIXTRAL | {"num_hidden_layers": 1}, SHORT_PROMPTS, True),
}


def trace(case, stock, work):
    """Runs in the double's worker. Returns its peak memory and the hashes of the graphs."""
    config, keywords, _ = CASES[case]
    os.environ.update(BASE_COMPILE_WORK_DIR=str(work / "nxd"), NEURON_COMPILE_CACHE_URL=str(work / "sdk-cache"))
    os.chdir(work)
    if stock:  # by the same calls, since graphs hold the positions of Python's stack
        child.weightless_tracing = nullcontext
    facts = {"model": config, "neuron_config": KEYWORDS | keywords, "compiler_flags": "", "versions": {}}
    facts["environment"] = {}
    child.compile_model(case, facts, work / "parts", work / "out", SlotLimits(int(HOST_MEMORY), 1, work))
    return peak_rss(), sorted(hashlib.sha256(file.read_bytes()).digest() for file in work.glob("nxd/**/graph.hlo"))


def compare_tracing(work, cases):
    for case in cases:
        graphs = []
        for stock in (False, True)[: 1 + CASES[case][2]]:
            with tempfile.TemporaryDirectory(dir=work) as scratch, nxd.worker() as call:
                peak, hashes = call(trace, case, stock, Path(scratch))
            graphs.append(hashes)
            print(f"{case}, {'stock' if stock else 'ours'}: {peak / MiB:.0f} MiB, {len(hashes)} graphs", flush=True)
        if not graphs[0] or graphs[0] != graphs[-1]:
            sys.exit(f"{case}: the graphs differ")


def watch(stage, command, environment):
    """Run a command, and print its tree's peaks. Mapped pages of files are resident, but the kernel can drop them."""
    root = psutil.Popen([sys.executable, *map(str, command)], env=environment, stdout=subprocess.DEVNULL)
    resident = anonymous = 0
    while root.poll() is None:
        with suppress(psutil.Error):  # one has just ended
            tree = [root, *root.children(recursive=True)]
            memory = [process.memory_info() for process in tree]
            resident = max(resident, sum(each.rss for each in memory))
            anonymous = max(anonymous, sum(each.rss - each.shared for each in memory))
            if anonymous > HOST_MEMORY:
                for process in tree:
                    process.kill()
        time.sleep(0.05)
    print(f"{stage}: {anonymous / MiB:.0f} MiB anonymous, {resident / MiB:.0f} MiB resident", flush=True)
    if root.returncode:
        sys.exit(f"{stage} ended with {root.returncode}")


def run_whole(work, model=None):
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        source, out = Path(scratch, "source"), Path(scratch, "out")
        if model:
            source.mkdir()
            shelf.build(model, source)
        else:
            make_checkpoint(source, LLAMA, sparse=True)
        environment = os.environ | nxd.environment("drop") | {"NEURON_LOADER_CACHE": str(Path(scratch, "cache"))}
        options = ["--layout=nxdi", "--tp=2", "--for-vllm=0.11.0", "--compile=skip"]
        watch("convert", ["-m", "neuron_loader", source, "--out", out, *options], environment)
        watch("compile", ["-m", "neuron_loader", "compile", out], environment)
        watch("load", ["-c", f"import neuron_loader; neuron_loader.load({str(out)!r}, cached_only=True)"], environment)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["trace", "whole"])
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    if arguments.what == "trace":
        compare_tracing(arguments.work.absolute(), arguments.cases or CASES)
    else:
        run_whole(arguments.work.absolute(), *arguments.cases[:1])
