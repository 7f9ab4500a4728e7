"""Write a checkpoint's rank files with NxD Inference's own sharder.

NxDI must be importable. The sharder needs no device, so where torch-neuronx is absent the tests' placeholders
stand in for it.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from neuron_loader.host.packages import installed_version
from tests.doubles.nxdi.hardware import replace_device_packages
from tests.doubles.nxdi.real import shard


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tp", type=int, default=2)
    arguments = parser.parse_args()
    if not installed_version("neuronx-distributed-inference"):
        parser.exit(4, "NxD Inference cannot be imported.\n")
    if not installed_version("torch-neuronx"):
        replace_device_packages()
    shard(arguments.checkpoint, arguments.out, tp_degree=arguments.tp, torch_dtype="bfloat16")


if __name__ == "__main__":
    main()
