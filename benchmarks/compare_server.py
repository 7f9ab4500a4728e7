"""How near `compare --server` comes to a false alarm, over many seeds, on a real model's real graphs.

    scripts/on-loopback python -m benchmarks.compare_server WORK_DIR [--seeds 10] [--quantize int8] [--length 32]

It needs the real NxD Inference, torch-xla, vLLM and vllm-neuron, and the model in the hub's cache. The compiler and the
device are the CPU double. The status is 1 if any seed fails.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from neuron_loader import compare
from tests.doubles import nxd
from tests.doubles.vllm import platform_paths
from tests.vllm.model import MODEL
from tests.vllm.server import Vllm, only_loopback

BUCKETS = {32: "32", 64: "32,64"}
"""The prompt buckets for each length."""
ROUND_EVERY_STEP = "--xla_allow_excess_precision=false"
"""Otherwise jaxlib keeps float32 between operations, and would be more exact than a device need be."""


def check_seeds(folder, seeds):
    """Print a row for each seed, and return whether all passed."""
    print("| Seed | Requests | Refused | Tokens | Wrong | Same top token | Largest gap |\n" + "|---" * 7 + "|")
    wrong = []
    for seed in seeds:
        found = compare(folder, server="http://127.0.0.1:8000", seed=seed)
        counts = " | ".join(map(str, (seed, found.requests, found.refused, found.tokens, len(found.wrong))))
        print(f"| {counts} | {found.top1:.1%} | {found.largest_gap:.2f} |", flush=True)
        wrong += found.wrong
    print(*wrong, sep="\n")
    return not wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--quantize")
    parser.add_argument("--length", type=int, choices=BUCKETS, default=64)
    arguments = parser.parse_args()
    if not only_loopback():
        parser.error("vLLM listens on every interface, so run this through scripts/on-loopback")
    work, double = arguments.work.resolve(), nxd.environment()
    work.mkdir(parents=True, exist_ok=True)
    shapes = ["--tp=2", "--max-num-seqs=4", f"--prompt-buckets={BUCKETS[arguments.length]}"]
    shapes += [f"--max-model-len={arguments.length}", f"--token-buckets={arguments.length}"]
    flags = ["--layout=nxdi", *shapes, *(["--quantize", arguments.quantize] if arguments.quantize else [])]
    with tempfile.TemporaryDirectory() as scratch:
        paths = [*double["PYTHONPATH"].split(os.pathsep), *platform_paths("vllm_neuron", Path(scratch))]
        variables = double | {"VLLM_PLUGINS": "vllm_neuron,neuron_loader", "XLA_FLAGS": ROUND_EVERY_STEP}
        vllm = Vllm(Path(sys.prefix), work, paths, **variables)
        folder = vllm.prepare(MODEL, *flags, "--compile=skip")["path"]
        with vllm.serve("neuron-prep", "serve", folder, *shapes):
            return 0 if check_seeds(folder, range(arguments.seeds)) else 1


if __name__ == "__main__":
    sys.exit(main())
