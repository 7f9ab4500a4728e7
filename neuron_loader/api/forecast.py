"""The answer that `plan` gives, as data, as JSON and in words."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from neuron_loader.capacity.estimates import Stage
from neuron_loader.capacity.fit import Shapes
from neuron_loader.display import html_table
from neuron_loader.settings import Settings
from neuron_loader.terminal import printable
from neuron_loader.units import format_size


@dataclass(frozen=True)
class Degree:
    """One core's memory at one tensor-parallel degree. The sizes are 0 where they were not counted."""

    tp: int
    verdict: Literal["fits", "tight", "too large", "invalid"]
    weight_bytes: int
    kv_bytes: int
    reason: str | None = None
    """Why it is invalid, or too large to be worth counting."""


@dataclass(frozen=True)
class Placement:
    instance: str
    tp: int
    warning: str | None


@dataclass(frozen=True)
class Forecast:
    """What a model would take on one instance type. `margin_bytes` and `stages` are estimates; the rest is counted."""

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
    largest: Shapes
    degrees: tuple[Degree, ...]
    host_bytes: int
    """What the instance has."""
    stages: tuple[Stage, ...]
    disk_bytes: int
    download_bytes: int

    def to_json(self) -> dict[str, Any]:
        data = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        return {**data, "settings": self.settings.to_json(), "estimates": ["margin_bytes", "stages"]}

    def __str__(self) -> str:
        return "\n".join([title(self), *(f"{heading}: {text}" for heading, text in _rows(self))])

    def _repr_html_(self) -> str:
        return html_table(title(self), _rows(self))


def title(forecast: Forecast) -> str:
    settings, count = forecast.settings, forecast.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"
    return (
        f"{printable(forecast.model)} ({forecast.family}, {size} parameters) on {forecast.instance} "
        f"({forecast.instance_source}): {settings.layout}, tp {settings.tp}, {settings.quantize or settings.dtype}, "
        f"{settings.max_num_seqs} x {settings.max_model_len} tokens"
    )


def verdict(forecast: Forecast) -> str:
    if forecast.fits:
        return f"It fits {forecast.instance} at --tp {forecast.settings.tp}."
    if forecast.smallest is None:
        return f"{forecast.refusal}\nNo instance type holds this request."
    smallest = forecast.smallest
    advice = f"The smallest instance that fits is {smallest.instance}, at --tp {smallest.tp}. {smallest.warning or ''}"
    return f"{forecast.refusal}\n{advice.strip()}"


def largest_shapes(forecast: Forecast) -> str:
    largest, settings = forecast.largest, forecast.settings
    if not largest.tokens:
        return "none, with the margin kept"
    return (
        f"--max-num-seqs {largest.max_num_seqs} at length {settings.max_model_len}, or "
        f"--max-model-len {largest.max_model_len} at count {settings.max_num_seqs}"
    )


def rough_time(stage: Stage) -> str:
    times = (stage.least_seconds, stage.most_seconds)
    return " to ".join(dict.fromkeys(f"{time} s" if time < 90 else f"{time / 60:.0f} min" for time in times))


def _rows(forecast: Forecast) -> list[tuple[str, str]]:
    rows = [
        ("Verdict", verdict(forecast)),
        *(("Warning", warning) for warning in forecast.warnings),
        ("Memory of a core", format_size(forecast.core_bytes)),
        ("Weights a core", format_size(forecast.weight_bytes)),
        ("KV cache a core", format_size(forecast.kv_bytes)),
        ("Runtime margin (estimate)", format_size(forecast.margin_bytes)),
        ("Largest that fit", largest_shapes(forecast)),
        ("Degrees", ", ".join(f"tp {degree.tp} {degree.verdict}" for degree in forecast.degrees)),
        ("Host memory", format_size(forecast.host_bytes)),
    ]
    for stage in forecast.stages:
        memory = format_size(stage.host_bytes) + (" and the compiler" if stage.name == "compile" else "")
        text = f"{memory} (stock path {format_size(stage.stock_host_bytes)}), {rough_time(stage)}"
        rows.append((f"To {stage.name} (estimate)", text))
    return [*rows, ("Disk", format_size(forecast.disk_bytes)), ("Download", format_size(forecast.download_bytes))]
