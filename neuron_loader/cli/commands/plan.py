"""`neuron-prep plan`"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from neuron_loader.cli.options import flags, given
from neuron_loader.cli.output import Output, reporting
from neuron_loader.errors import ResourceError
from neuron_loader.units import format_size

if TYPE_CHECKING:
    from neuron_loader.api.forecast import Forecast

_BAR_WIDTH = 24
_CHOSEN = {"tp": "the lowest from 2 up that fits", "instance": "this machine's, else the smallest that fits"}


@click.command("plan")
@click.argument("model")
@flags("source", "weights", "graphs", "host", defaults=_CHOSEN)
@reporting
def command(output: Output, model: str, **arguments: Any) -> int:
    """Say whether a model will fit, from headers alone.

    With no --instance, away from a Neuron instance, it takes the smallest that fits. With no --tp it takes the lowest
    degree from 2 up that fits. Exits 3 if the request cannot fit.
    """
    from neuron_loader.api.plan import plan

    forecast = plan(model, progress=output.progress, **given(arguments))
    output.result(forecast.to_json(), lambda: click.echo("\n".join(_lines(forecast))))
    return 0 if forecast.fits else ResourceError.status


def _lines(forecast: "Forecast") -> Iterator[str]:
    from neuron_loader.api.forecast import largest_shapes, rough_time, title, verdict

    core, host = forecast.core_bytes, forecast.host_bytes
    yield title(forecast)

    yield _heading(f"Device memory a core, of {format_size(core)}")
    parts = {"weights": forecast.weight_bytes, "KV cache": forecast.kv_bytes, "margin*": forecast.margin_bytes}
    for name, size in {**parts, "in all": sum(parts.values())}.items():
        yield f"  {name:9}{_bar(size, core)}"
    yield f"  Largest that fit: {largest_shapes(forecast)}"

    yield _heading("Weights and KV cache a core, by degree")
    for degree in forecast.degrees:
        bar = "" if degree.reason else _bar(degree.weight_bytes + degree.kv_bytes, core) + "  "
        yield f"  tp {degree.tp:<6}{bar}{degree.verdict}{f': {degree.reason}' if degree.reason else ''}"

    yield _heading(f"Host memory*, of {format_size(host)}, and time*")
    for stage in forecast.stages:
        remark = "; the compiler's own memory comes on top" if stage.name == "compile" else ""
        yield f"  {stage.name:9}{_bar(stage.host_bytes, host)}  {rough_time(stage)}{remark}"
        killed = "  more than the host has" if stage.stock_host_bytes > host else ""
        yield f"{'stock':>9}  {_bar(stage.stock_host_bytes, host)}{killed}"

    yield f"\nDisk {format_size(forecast.disk_bytes)}, download {format_size(forecast.download_bytes)}"
    yield "* An estimate.\n"
    for warning in forecast.warnings:
        yield f"{click.style('warning:', fg='yellow')} {warning}"
    yield click.style(verdict(forecast), fg="green" if forecast.fits else "red")


def _heading(text: str) -> str:
    return "\n" + click.style(text, bold=True)


def _bar(size: int, capacity: int) -> str:
    """In ASCII, which survives any locale and log."""
    filled = min(_BAR_WIDTH, -(-size * _BAR_WIDTH // capacity))
    bar = click.style("#" * filled, fg="red" if size > capacity else "cyan") + "." * (_BAR_WIDTH - filled)
    return f"[{bar}{'>' if size > capacity else ']'} {format_size(size):>10}"
