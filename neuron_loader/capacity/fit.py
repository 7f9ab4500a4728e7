"""Whether a model's weights and KV cache fit an instance's cores, and the largest shapes that would.

Weights and cache are counted exactly. What the runtime and a prompt's activations take beside them, the margin, is an
estimate. So a request is refused only when the exact part alone is too large, and gets a warning when it leaves less
than the margin.
"""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Protocol

from neuron_loader import backends
from neuron_loader.backends.backend import KvCache
from neuron_loader.compiling.flags import compiler_options, platform_of, with_target
from neuron_loader.errors import InputError, NeuronLoaderError, ResourceError
from neuron_loader.events import Progress, warn
from neuron_loader.families.config import Architecture
from neuron_loader.host.instances import Instance
from neuron_loader.options.settings import Settings
from neuron_loader.units import GiB, format_size

_RUNTIME = 2_800_000_000
"""For graphs and DMA rings. Public failure logs show 2.8 GB a core, and once 7.8 GB."""
_LEAST_MARGIN = 3 * GiB
_BUCKET_STEP = 128


class OnDevice(Protocol):
    """A Plan, or anything else that knows what one core must hold."""

    @property
    def device_bytes_per_rank(self) -> int:
        """The weights on one core."""


@dataclass(frozen=True)
class Shapes:
    """The most that fits with the margin kept. Each is 0 where nothing does."""

    max_num_seqs: int
    """At the length asked for."""
    max_model_len: int
    """At the batch size asked for, and no more than the model's own limit."""
    tokens: int
    """The limit on batch size times length, with the margin of the length asked for."""


def sequence_bytes(architecture: Architecture, settings: Settings, length: int) -> int:
    """Return the KV cache that `length` tokens of one sequence take on one core, a draft model's included."""
    models = [architecture]
    if settings.draft_config:
        models.append(Architecture.of(settings.draft_config))
    return sum(backends.BACKENDS[settings.layout].sequence_bytes(model, settings, length) for model in models)


def kv_bytes(architecture: Architecture, settings: Settings) -> int:
    """Return the KV cache that the library sets aside on one core."""
    cache = _kv_cache(architecture, settings)
    return cache.rows * sequence_bytes(architecture, settings, cache.length)


def activation_bytes(architecture: Architecture, settings: Settings, length: int | None = None) -> int:
    """Estimate what one prompt of `length` tokens, by default the longest, holds on one core while it is computed.

    The peak is in a layer's MLP: the residual, its normalised copy, and this core's share of the gate and up
    projections. To that come any attention scores, and any embeddings that each layer has of its own.
    """
    if length is None:
        length = max(settings.prompt_buckets or [settings.max_model_len])
    widest = max(architecture.dense_mlp, *(shape.mlp for shape in architecture.shapes))
    values = 2 * architecture.hidden + 2 * widest // settings.tp + architecture.layers * architecture.per_layer_width
    scores = backends.BACKENDS[settings.layout].score_bytes(architecture, settings, length)
    return length * values * settings.value_bytes + scores


def margin_bytes(architecture: Architecture, settings: Settings, length: int | None = None) -> int:
    """Estimate what a core needs beside weights and KV cache: the runtime's share, and a prompt's activations."""
    return max(_LEAST_MARGIN, _RUNTIME + activation_bytes(architecture, settings, length))


def spare_bytes(architecture: Architecture, plan: OnDevice, settings: Settings, instance: Instance) -> int:
    """Return what a core has left after weights and KV cache. It is negative if they do not fit."""
    return instance.core_bytes - plan.device_bytes_per_rank - kv_bytes(architecture, settings)


def is_tight(architecture: Architecture, plan: OnDevice, settings: Settings, instance: Instance) -> bool:
    """Return whether weights and KV cache leave less than the margin."""
    return spare_bytes(architecture, plan, settings, instance) < margin_bytes(architecture, settings)


def largest_shapes(architecture: Architecture, plan: OnDevice, settings: Settings, instance: Instance) -> Shapes:
    """Return the largest batch size at this length, and the longest length at this batch size, with the margin kept."""
    free_bytes = instance.core_bytes - plan.device_bytes_per_rank
    cache, usable = _kv_cache(architecture, settings), max(0, free_bytes - margin_bytes(architecture, settings))
    tokens = usable * cache.length // sequence_bytes(architecture, settings, cache.length)
    per_sequence = settings.max_model_len if cache.paged else cache.length
    return Shapes(tokens // per_sequence, _longest(architecture, settings, free_bytes, settings.max_num_seqs), tokens)


def smaller_shapes(
    architecture: Architecture, plan: OnDevice, settings: Settings, instance: Instance
) -> list[tuple[int, int]]:
    """Return each (batch size, length) to offer in place of those asked for. A paged cache depends on neither."""
    if _kv_cache(architecture, settings).paged:
        return []
    largest = largest_shapes(architecture, plan, settings, instance)
    choices = [(largest.max_num_seqs, settings.max_model_len), (settings.max_num_seqs, largest.max_model_len)]
    if not largest.max_num_seqs and largest.max_model_len < _BUCKET_STEP:
        choices = [(1, _longest(architecture, settings, instance.core_bytes - plan.device_bytes_per_rank, 1))]
    return [choice for choice in choices if all(choice)]


def check_fit(
    architecture: Architecture,
    plan: OnDevice,
    settings: Settings,
    instance: Instance | None,
    progress: Progress | None = None,
) -> None:
    """Raise if the request cannot run on `instance`, and warn if it may not. With no instance there is no check."""
    if instance is None:
        return
    if error := refusal(architecture, plan, settings, instance):
        raise type(error)(error.message, f"{error.remedy} `neuron-prep plan` shows what would fit.")
    for warning in fit_warnings(architecture, plan, settings, instance):
        warn(progress, warning)


def refusal(
    architecture: Architecture, plan: OnDevice, settings: Settings, instance: Instance
) -> NeuronLoaderError | None:
    """Return why the request is certain to fail on `instance`, or None."""
    if error := _tp_error(settings, instance):
        degrees = ", ".join(map(str, instance.tp_degrees))
        return InputError(error, f"Give --tp one of {degrees}, or name the instance that will serve with --instance.")
    if instance.visible and len(settings.ranks or range(settings.tp)) > instance.visible.cores:
        return InputError(
            f"--tp {settings.tp} needs more NeuronCores than the {instance.visible.cores} of {instance.name}'s "
            f"{instance.cores} that this process can use, because of {instance.visible.why}.",
            "Give it more cores, or lower --tp.",
        )
    if spare_bytes(architecture, plan, settings, instance) >= 0:
        return None
    return ResourceError(
        f"The model does not fit the cores of {instance.name}: {_usage(architecture, plan, settings, instance)}.",
        _smaller_request(architecture, plan, settings, instance),
    )


def fit_warnings(architecture: Architecture, plan: OnDevice, settings: Settings, instance: Instance) -> list[str]:
    """Return why a request that is not refused may still fail on `instance`."""
    found = platform_warnings(settings, instance)
    if is_tight(architecture, plan, settings, instance):
        found.append(
            f"This is a tight fit on {instance.name}: {_usage(architecture, plan, settings, instance)}, "
            f"and the runtime and a prompt need an estimated {format_size(margin_bytes(architecture, settings))} more. "
            + _smaller_request(architecture, plan, settings, instance)
        )
    return found


def platform_warnings(settings: Settings, instance: Instance) -> list[str]:
    """Return why the TP degree, the library or the target may not suit `instance`, whatever the memory."""
    found = []
    if settings.tp <= instance.cores and settings.tp not in instance.tp_degrees:
        found.append(f"AWS does not document --tp {settings.tp} on {instance.name}; the runtime may reject it.")
    elif instance.family == "inf2" and settings.tp == 12:
        found.append("AWS's documents disagree on whether --tp 12 works on Inf2.")
    backend, chip = backends.BACKENDS[settings.layout], platform_of(instance.family)
    if chip not in backend.chips:
        layouts = " or ".join(f"--layout {name}" for name, other in backends.BACKENDS.items() if chip in other.chips)
        found.append(f"{backend.library} predates {chip.title()}. Use {layouts} there.")
    if platform_of(target := compiler_options(with_target(settings, instance))["target"]) != chip:
        found.append(f"Graphs for --target {target} do not run on {instance.name}.")
    return found


def _tp_error(settings: Settings, instance: Instance) -> str | None:
    tp = settings.tp
    if settings.ranks is not None and len(settings.ranks) <= instance.cores and tp % instance.cores == 0:
        return None  # one node's share of a model that spans several
    if tp > instance.cores:
        return f"--tp {tp} needs {tp} NeuronCores, and {instance.name} has {instance.cores}."
    if instance.family == "trn1" and tp not in instance.tp_degrees:
        return f"--tp {tp} would compile, but the runtime refuses to load it on {instance.name}."
    return None


def _usage(architecture: Architecture, plan: OnDevice, settings: Settings, instance: Instance) -> str:
    cache = _kv_cache(architecture, settings)
    shapes = f"--max-num-seqs {settings.max_num_seqs}, --max-model-len {settings.max_model_len}"
    if cache.paged:
        shapes = f"{cache.rows} blocks of {cache.length} tokens"
    return (
        f"at --tp {settings.tp} each core has {format_size(instance.core_bytes)}, "
        f"for {format_size(plan.device_bytes_per_rank)} of weights and {format_size(kv_bytes(architecture, settings))} "
        f"of KV cache ({shapes})"
    )


def _kv_cache(architecture: Architecture, settings: Settings) -> KvCache:
    return backends.BACKENDS[settings.layout].kv_cache(architecture, settings)


def _smaller_request(architecture: Architecture, plan: OnDevice, settings: Settings, instance: Instance) -> str:
    largest, cache = largest_shapes(architecture, plan, settings, instance), _kv_cache(architecture, settings)
    if cache.paged and (blocks := largest.tokens // cache.length) > 1:
        return f"The most that fits is a pa_num_blocks of {blocks - 1}, in --neuron-config."
    if shapes := smaller_shapes(architecture, plan, settings, instance):
        flags = (f"--max-num-seqs {batch_size} --max-model-len {length}" for batch_size, length in shapes)
        return f"The largest that fit: {', or '.join(flags)}."
    if higher := [tp for tp in instance.tp_degrees if settings.tp < tp <= instance.usable_cores]:
        return f"Raise --tp to {' or '.join(map(str, higher))}, or take a larger instance."
    return "Take a larger instance." if settings.quantize else "Quantise the weights, or take a larger instance."


def _longest(architecture: Architecture, settings: Settings, free_bytes: int, batch_size: int) -> int:
    """Return the longest sequence whose KV cache and margin fit `free_bytes`, up to the model's own limit."""
    window = _kv_cache(architecture, settings).window

    def overflows(length: int) -> bool:
        cached = batch_size * sequence_bytes(architecture, settings, min(length, window or length))
        return cached + margin_bytes(architecture, settings, length) > free_bytes

    limit = backends.BACKENDS[settings.layout].longest_sequence(architecture) or 1 << 24
    length = bisect_left(range(1, limit + 1), True, key=overflows)
    return length - length % _BUCKET_STEP if _BUCKET_STEP < length < limit else length
