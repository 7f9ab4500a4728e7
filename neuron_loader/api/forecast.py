"""The answer that `plan` gives, as data, as JSON and in words."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from neuron_loader.capacity.estimates import Stage, first_start_seconds
from neuron_loader.capacity.fit import Shapes
from neuron_loader.capacity.search import Degree, Placement
from neuron_loader.display import html_table
from neuron_loader.options.settings import Settings
from neuron_loader.terminal import printable
from neuron_loader.units import format_size, type_name


@dataclass(frozen=True)
class GraphSet:
    """A set of compiled graphs that a prepared folder has."""

    path: str
    settings: Settings
    target: str
    nbytes: int
    fits: bool
    """On the forecast's instance."""


@dataclass(frozen=True)
class Alternative:
    """A change to a request that would make it fit."""

    flags: str
    """Only what changes, such as `--quantize int8`."""
    command: str
    warning: str | None


@dataclass(frozen=True)
class Forecast:
    """What a model would take on one instance type.

    `margin_bytes`, `activation_bytes` and `stages` are estimates. The rest is counted.

        forecast = neuron_loader.plan("meta-llama/Meta-Llama-3-8B", instance="inf2")
        print(forecast.fits, forecast.instance, forecast.next_command)
    """

    model: str
    family: str
    parameters: int
    settings: Settings
    instance: str
    instance_source: Literal["given", "detected", "chosen"]
    fits: bool
    refusal: str | None
    """Why it does not fit, and the remedy."""
    warnings: tuple[str, ...]
    smallest: Placement | None
    """The smallest instance type that holds these shapes, at any degree. None if none does."""
    core_bytes: int
    weight_bytes: int
    """On one core, as is `kv_bytes`."""
    kv_bytes: int
    margin_bytes: int
    """For the runtime and `activation_bytes`."""
    largest: Shapes
    degrees: tuple[Degree, ...]
    host_bytes: int
    """What the instance has."""
    stages: tuple[Stage, ...]
    disk_bytes: int
    download_bytes: int
    instances: tuple[Placement, ...] = ()
    """Every instance type that holds these shapes unquantised, smallest first, each at its lowest degree."""
    instances_in_8_bits: tuple[Placement, ...] = ()
    sets: tuple[GraphSet, ...] | None = None
    """Oldest first. None unless the model is a prepared folder."""
    next_command: str | None = None
    """For this instance or, if it is too small, for `smallest`, or else for the first of `alternatives`."""
    activation_bytes: int = 0
    """Of the longest prompt, on one core."""
    replicas: int = 0
    """How many copies of the model the instance has cores for."""
    alternatives: tuple[Alternative, ...] = ()
    """What would fit, if the request does not or is tight."""
    notes: tuple[str, ...] = ()
    """Why the layout and the like were chosen."""

    def to_json(self) -> dict[str, Any]:
        """Return the object that `neuron-prep plan --json` prints."""
        data = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        for each, graphs in zip(data["sets"] or (), self.sets or (), strict=True):
            each["settings"] = graphs.settings.to_json()
        return {
            **data,
            "settings": self.settings.to_json(),
            "estimates": ["margin_bytes", "activation_bytes", "stages"],
        }

    def __str__(self) -> str:
        return "\n".join([title(self), *(f"{heading}: {text}" for heading, text in _rows(self))])

    def _repr_html_(self) -> str:
        return html_table(title(self), _rows(self))


def title(forecast: Forecast) -> str:
    """Return the request in one line, with every choice that was made."""
    settings, count = forecast.settings, forecast.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
    return (
        f"{printable(forecast.model)} ({forecast.family}, {size} parameters) on {forecast.instance} "
        f"({forecast.instance_source}): {settings.layout}, tp {settings.tp}, "
        f"{type_name(settings.quantize or settings.dtype)}, {settings.max_num_seqs} x {settings.max_model_len} tokens"
    )


def verdict(forecast: Forecast) -> str:
    """Return whether it fits, in a sentence. Where there is no alternative to show, a refusal keeps its own remedy."""
    place = f"{forecast.instance} at --tp {forecast.settings.tp}"
    if forecast.refusal and forecast.alternatives:
        return forecast.refusal.partition("\n")[0]
    if forecast.refusal:
        return f"{forecast.refusal}\nNo instance type holds this request."
    if forecast.warnings:
        return f"It may not work on {place}: see the {'warnings' if forecast.warnings[1:] else 'warning'}."
    return f"It fits {place}."


def replicas(forecast: Forecast) -> str:
    """Return how many copies of the model the instance holds, in a sentence."""
    noun = "replica" if forecast.replicas == 1 else "replicas"
    return f"One {forecast.instance} holds {forecast.replicas} {noun}."


def has_valid_tp(forecast: Forecast) -> bool:
    """Return whether the instance takes the request's TP degree. If not, a core's figures mean nothing."""
    return all(each.verdict != "invalid" for each in forecast.degrees if each.tp == forecast.settings.tp)


def largest_shapes(forecast: Forecast) -> list[str]:
    """Return the largest batch size and the longest length that fit, in words, leaving out any that is 0."""
    largest, settings, found = forecast.largest, forecast.settings, []
    if not has_valid_tp(forecast):
        return []
    if largest.max_num_seqs:
        found.append(f"--max-num-seqs {largest.max_num_seqs} at length {settings.max_model_len}")
    if largest.max_model_len:
        found.append(f"--max-model-len {largest.max_model_len} at batch size {settings.max_num_seqs}")
    return found


def described(graphs: GraphSet) -> str:
    """Return a set of graphs in one line."""
    settings = graphs.settings
    parts = [
        f"{settings.max_num_seqs} x {settings.max_model_len} tokens",
        settings.vllm and f"vLLM {settings.vllm}",
        graphs.target,
        settings.compiler_flags,
        settings.unroll and f"unroll {settings.unroll}",
        format_size(graphs.nbytes),
        not graphs.fits and "does not fit",
    ]
    return printable(", ".join(part for part in parts if part))


def rough_time(stage: Stage) -> str:
    """Return a stage's time as a range, such as `3 min to 4 min`."""
    return _range(stage.least_seconds, stage.most_seconds)


def start_times(forecast: Forecast) -> str:
    """Return how long a first start and a later one are likely to take, in a sentence."""
    *together, load = forecast.stages
    order = f"{' and '.join(stage.name for stage in together)}{' together' if together[1:] else ''}, then load"
    first = _range(*first_start_seconds(forecast.stages))
    return f"A first start takes {first} ({order}), and a later one {rough_time(load)}."


def _range(*times: int) -> str:
    return " to ".join(dict.fromkeys(f"{time} s" if time < 90 else f"{time / 60:.0f} min" for time in times))


def _rows(forecast: Forecast) -> list[tuple[str, str]]:
    rows = [
        ("Verdict", verdict(forecast)),
        *(("Warning", warning) for warning in forecast.warnings),
        *(("Would fit", each.flags + (f" ({each.warning})" if each.warning else "")) for each in forecast.alternatives),
        *(("Note", note) for note in forecast.notes),
        ("Memory of a core", format_size(forecast.core_bytes)),
        ("Weights a core", format_size(forecast.weight_bytes)),
        ("KV cache a core", format_size(forecast.kv_bytes)),
        ("Runtime and activations (estimate)", format_size(forecast.margin_bytes)),
        ("Largest that fit", ", or ".join(largest_shapes(forecast)) or "none"),
        ("Replicas", str(forecast.replicas)),
        ("TP degrees", ", ".join(f"tp {degree.tp} {degree.verdict}" for degree in forecast.degrees)),
        ("Host memory", format_size(forecast.host_bytes)),
    ]
    for stage in forecast.stages:
        memory = format_size(stage.host_bytes) + (" and the compiler" if stage.name == "compile" else "")
        text = f"{memory} (unmodified vLLM {format_size(stage.stock_host_bytes)}), {rough_time(stage)}"
        rows.append((f"To {stage.name} (estimate)", text))
    rows.append(("In all (estimate)", start_times(forecast)))
    rows += [("Disk", format_size(forecast.disk_bytes)), ("Download", format_size(forecast.download_bytes))]
    for heading, places in (("Instances", forecast.instances), ("In 8 bits", forecast.instances_in_8_bits)):
        listed = (f"{each.instance} (tp {each.tp}{', with a warning' if each.warning else ''})" for each in places)
        rows.append((heading, ", ".join(listed) or "none"))
    rows += [("Graphs", described(graphs)) for graphs in forecast.sets or ()]
    return [*rows, ("Next", printable(forecast.next_command))] if forecast.next_command else rows
