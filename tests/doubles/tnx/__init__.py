"""A CPU double of the packages under transformers-neuronx: the device, the tracer and the compiler.

Put the real transformers-neuronx on the import path, and `site` and `bin` beside it through `environment`. The
double's "NEFF" is the graph itself, which jaxlib runs. Where the real library cannot be had, `library` holds a small
double of that too.

NEURON_DOUBLE_DEVICE chooses what the device does:
    run   keep every tensor and execute graphs, a replica per rank (the default)
    keep  keep every tensor and execute nothing
    drop  read every byte of an upload and keep none, for measuring host memory
`bin/neuronx-cc` lists the ways in which the compiler can be told to misbehave.
"""

import os
from pathlib import Path

SITE = Path(__file__).parent / "site"
LIBRARY = Path(__file__).parent / "library"
BIN = Path(__file__).parent / "bin"


def environment(device="run", small=False):
    """The variables that give a new process the double, on top of this one's paths. `small` adds `library`."""

    def in_front(name, *folders):
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

    return {
        "PYTHONPATH": in_front("PYTHONPATH", SITE, *[LIBRARY] * small),
        "PATH": in_front("PATH", BIN),
        "NEURON_DOUBLE_DEVICE": device,
    }
