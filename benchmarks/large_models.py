"""How soon the largest models start to be written at tp 64, in what memory, and what all their scheduling costs.

    python -m benchmarks.large_models WORK_DIR

The checkpoints are holes and the output is not allocated, so this needs about 2 GB of disk. Each run is stopped early.
"""

import math
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.make_checkpoint import SHAPES, make_checkpoint

MODELS = [("llama-3-405b", "tnx"), ("llama-3-405b", "nxdi"), ("qwen3-235b", "nxdi")]
STOP_AT = 1 << 30


class Enough(Exception):
    pass


def allocate_sparsely(path, size):
    path.touch()
    os.truncate(path, size)


def run(source, layout, out):
    import neuron_loader
    from neuron_loader.host.memory import peak_rss
    from neuron_loader.preparing import convert
    from neuron_loader.stream.schedule import schedule
    from neuron_loader.stream.supply import Supply

    first_byte = []

    def progress(event):
        if event.done and not first_byte:
            first_byte.append(time.process_time())
        if event.done > STOP_AT:
            raise Enough

    with (
        mock.patch.object(convert, "free_disk", return_value=math.inf),
        mock.patch.object(convert.linux, "allocate", allocate_sparsely),
        mock.patch.object(convert, "execute", wraps=convert.execute) as execute,
    ):
        try:
            neuron_loader.prepare(
                source, out=out, tp=64, layout=layout, for_vllm="none", compile="skip", progress=progress
            )
        except Enough:
            peak = peak_rss()

    plan, geometry = execute.call_args.args[:2]
    began = time.process_time()
    supply = Supply(plan, geometry, out, None)
    with mock.patch.object(supply, "_start", lambda chunk: None):
        tasks = sum(1 for _ in supply.errands(schedule(plan, geometry, {}, None)))
    seconds = time.process_time() - began
    print(f"| {source.name} | {layout} | {first_byte[0]:.1f} | {peak >> 20} | {tasks} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    print("| shapes | layout | CPU seconds to the first band | peak RSS, MiB | tasks | CPU seconds to schedule all |")
    print("|---|---|---|---|---|---|")
    for name, layout in MODELS:
        with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
            source = make_checkpoint(Path(scratch, name), SHAPES[name], sparse=True)
            child = multiprocessing.get_context("spawn").Process(
                target=run, args=(source, layout, Path(scratch, "out"))
            )
            child.start()
            child.join()
