"""The time and host memory of a start on optimum-neuron, its own way and from our folder.

    python -m benchmarks.optimum_start WORK_DIR [--layers N]

The model has Llama-3-8B's shapes, and all of its layers take 16 GB of disk. It needs the real optimum-neuron, NxD and
torch-xla. The tracer's thin layer, the compiler and the device are the CPU double, which reads every uploaded byte and
keeps none. So the Neuron runtime and compiler are not counted, as if every graph were in the library's public cache.
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.make_checkpoint import SHAPES, make_checkpoint
from benchmarks.nxdi_memory import watch
from tests.doubles import optimum

OPTIONS = ["--layout=optimum", "--tp=2", "--max-num-seqs=4", "--max-model-len=2048", "--for-vllm=none"]
IMPORT = "import sys; from optimum.neuron import NeuronModelForCausalLM as Model; source, out = sys.argv[1:]; "
CONFIGURE = "config = Model.get_neuron_config(source, batch_size=4, sequence_length=2048, tensor_parallel_size=2); "


def run(scratch, layers):
    config = SHAPES["llama-3-8b"] | {"num_hidden_layers": layers}
    source, out = make_checkpoint(scratch / "source", config, sparse=True), scratch / "out"
    folders = ("NEURON_LOADER_CACHE", "BASE_COMPILE_WORK_DIR", "NEURON_COMPILE_CACHE_URL")
    environment = os.environ | optimum.real_environment("drop") | {name: str(scratch / name) for name in folders}

    def stage(name, *command):
        began = time.monotonic()
        watch(name, command, environment | {"HF_HUB_OFFLINE": "1"})
        print(f"  in {time.monotonic() - began:.1f} s", flush=True)

    def library(name, code):
        stage(name, "-c", IMPORT + code, source, out)

    library("once, its export and save_pretrained", CONFIGURE + "Model.export(source, config).save_pretrained(out)")
    library("each start, from its export", "Model.from_pretrained(out)")
    shutil.rmtree(out)
    library("each start, from the checkpoint", CONFIGURE + "Model.export(source, config, load_weights=True)")
    stage("once, ours", "-m", "neuron_loader", source, "--out", out, "--compile=require", *OPTIONS)
    library("each start, from our folder", "Model.from_pretrained(out)")
    library("each start, by our load", "import neuron_loader; neuron_loader.load(out, cached_only=True)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("--layers", type=int, default=32)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work.absolute()) as folder:
        run(Path(folder), arguments.layers)
