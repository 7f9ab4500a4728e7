"""Estimates of the host memory and time that each stage takes, ours beside unmodified vLLM's.

docs/planning.md says where each figure comes from.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from neuron_loader.backends import BACKENDS
from neuron_loader.capacity.fit import kv_bytes
from neuron_loader.capacity.subjects import Cut, Subject
from neuron_loader.host.instances import Instance
from neuron_loader.io.schemes import is_url
from neuron_loader.units import MiB, format_size

_DEFAULT_VOLUME = 125 * MiB  # a second, from EBS gp3
_COMPILE_SECONDS = (226, 900)  # as published for 7 and 8 billion parameters
_STREAMED = ("tnx",)  # layouts whose weights go from S3 to the device through no disk


@dataclass(frozen=True)
class Stage:
    """The host memory and time that converting, compiling or loading is likely to take."""

    name: str
    host_bytes: int
    """Peak host memory. For `compile` it leaves out the compiler itself, for which no figure is published."""
    stock_host_bytes: int
    least_seconds: int
    most_seconds: int


def estimate_stages(subject: Subject, cut: Cut, instance: Instance, max_memory: int) -> tuple[Stage, ...]:
    """Estimate the stages that are still to come: a prepared folder is past converting."""
    model, (weights, settings) = subject.architecture, cut
    memory = BACKENDS[settings.layout].host_memory(
        model, settings, weights, subject.parameters, kv_bytes(model, settings)
    )

    def on_disk(nbytes: int, at_least: float = 0) -> tuple[int, int]:
        """Return the seconds at the instance's sustained rate, and at a default volume's."""
        fast, slow = (math.ceil(max(nbytes / rate, at_least)) for rate in (instance.disk_rate, _DEFAULT_VOLUME))
        return fast, slow

    moved = max(0, subject.source_bytes - subject.download_bytes) + weights.nbytes
    converting = on_disk(moved, subject.download_bytes / instance.network_rate)
    loading = on_disk(weights.nbytes)
    if not subject.source_bytes and is_url(subject.name):
        fetching = math.ceil(weights.nbytes / instance.network_rate)
        uncached = max(0, weights.nbytes + memory.load - instance.usable_host_bytes)  # is written, and read back
        loading = (fetching, fetching)
        if settings.layout not in _STREAMED:
            (fast, slow), (fast_again, slow_again) = on_disk(weights.nbytes, fetching), on_disk(uncached)
            loading = fast + fast_again, slow + slow_again
    stages = (
        Stage("convert", max_memory, memory.stock_convert, *converting),
        Stage("compile", memory.trace, memory.stock_trace, *_COMPILE_SECONDS),
        Stage("load", memory.load, memory.stock_load, *loading),
    )
    return stages if subject.source_bytes else stages[1:]


def first_start_seconds(stages: Sequence[Stage]) -> tuple[int, int]:
    """Return the least and most seconds for all the stages. Converting and compiling run together, and loading last."""
    *together, load = stages
    least, most = max(each.least_seconds for each in together), max(each.most_seconds for each in together)
    return least + load.least_seconds, most + load.most_seconds


def host_warnings(stages: Sequence[Stage], instance: Instance) -> Iterator[str]:
    """Yield a warning for each stage that may take more host memory than the instance has."""
    for stage in stages:
        if stage.host_bytes > instance.usable_host_bytes:
            yield (
                f"To {stage.name} may take {format_size(stage.host_bytes)} of host memory (an estimate), "
                f"and {instance.name} has {format_size(instance.usable_host_bytes)}."
            )
