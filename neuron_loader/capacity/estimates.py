"""Estimates of the host memory and time that each stage takes, ours beside the stock path's.

docs/planning.md says where each figure comes from.
"""

import math
from dataclasses import dataclass

from neuron_loader.checkpoint import Checkpoint
from neuron_loader.host.instances import Instance
from neuron_loader.plans.outputs import Plan
from neuron_loader.settings import Settings
from neuron_loader.units import MiB

_IMPORTS = 350 * MiB  # torch and the model library
_TRACING = 600 * MiB
_NXDI_SHARDING = 1.7  # times the checkpoint
_NXDI_LOAD = 1_390_000_000
_DEFAULT_VOLUME = 125 * MiB  # a second, from EBS gp3
_COMPILE_SECONDS = (226, 900)  # as published for 7 and 8 billion parameters


@dataclass(frozen=True)
class Stage:
    name: str
    host_bytes: int
    """Peak host memory. For `compile` it leaves out the compiler itself, for which no figure is published."""
    stock_host_bytes: int
    least_seconds: int
    most_seconds: int


def count_parameters(checkpoint: Checkpoint) -> int:
    return sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())


def estimate_stages(
    checkpoint: Checkpoint, plan: Plan, settings: Settings, instance: Instance, max_memory: int
) -> tuple[Stage, ...]:
    source_bytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    if settings.layout == "tnx":
        architecture = checkpoint.architecture
        table, width = architecture.vocab * architecture.hidden, 4 if settings.dtype == "f32" else 2
        layer = plan.device_bytes_per_rank * settings.tp / architecture.layers
        # An ordinary load peaks with the embedding in float32, and either three copies of the head or a layer's work.
        stock_load = _IMPORTS + 4 * table + max(3 * width * table, int(1.5 * layer))
        convert = max_memory, 4 * count_parameters(checkpoint)
        trace = _TRACING, stock_load + plan.nbytes
        load = _IMPORTS + plan.largest_upload, stock_load
    else:
        sharding = _IMPORTS + int(_NXDI_SHARDING * source_bytes)
        tracing = _TRACING + 2 * plan.device_bytes_per_rank  # one rank's model, for prompts and again for tokens
        convert = max_memory, sharding
        trace = tracing, tracing
        load = min(_NXDI_LOAD, _IMPORTS + plan.nbytes), sharding

    def on_disk(nbytes: int, at_least: float = 0) -> tuple[int, int]:
        """From the most that the instance sustains, to what a default volume gives."""
        fast, slow = (math.ceil(max(nbytes / rate, at_least)) for rate in (instance.disk_rate, _DEFAULT_VOLUME))
        return fast, slow

    moved = max(0, source_bytes - checkpoint.download_bytes) + plan.nbytes
    stages = {
        "convert": (*convert, *on_disk(moved, checkpoint.download_bytes / instance.network_rate)),
        "compile": (*trace, *_COMPILE_SECONDS),
        "load": (*load, *on_disk(plan.nbytes)),
    }
    return tuple(Stage(name, *figures) for name, figures in stages.items())
