"""`neuron-prep plan`"""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from neuron_loader.cli.options import flags, given
from neuron_loader.cli.output import Printer, reporting
from neuron_loader.errors import ResourceError
from neuron_loader.host.instances import INSTANCES
from neuron_loader.terminal import printable
from neuron_loader.units import format_size

if TYPE_CHECKING:
    from neuron_loader.api.forecast import Forecast

_BAR_WIDTH = 24
_CHOSEN = {"tp": "the lowest from 2 up that fits", "instance": "this machine's, else the smallest that fits"}


@click.command("plan")
@click.argument("model")
@flags("source", "weights", "graphs", "host", defaults=_CHOSEN)
@reporting
def command(output: Printer, model: str, **arguments: Any) -> int:
    """Say whether a model will fit, from headers alone.

    MODEL may be a prepared folder, whose sets of graphs are then listed. With no --instance, away from a Neuron
    instance, it takes the smallest that fits. With no --tp it takes the lowest degree from 2 up that fits. Exits 3 if
    the request cannot fit.
    """
    from neuron_loader.api.plan import plan

    forecast = plan(model, progress=output.progress, **given(arguments))
    output.result(forecast.to_json(), lambda: click.echo("\n".join(_lines(forecast))))
    return 0 if forecast.fits else ResourceError.status


def _lines(forecast: "Forecast") -> Iterator[str]:
    from neuron_loader.api.forecast import title, verdict

    yield _wrapped(title(forecast))
    yield from _device(forecast)
    yield from _host(forecast)
    yield from _instances(forecast)
    yield from _sets(forecast)
    if forecast.next_command:
        yield _heading("Next")
        yield f"  {printable(forecast.next_command)}"  # on one line, to be copied
    yield ""
    for warning in forecast.warnings:
        yield _wrapped(f"warning: {warning}", "  ").replace("warning:", click.style("warning:", fg="yellow"), 1)
    colour = "red" if not forecast.fits else "yellow" if forecast.warnings else "green"
    yield click.style("\n".join(map(_wrapped, verdict(forecast).splitlines())), fg=colour)


def _device(forecast: "Forecast") -> Iterator[str]:
    from neuron_loader.api.forecast import largest_shapes

    core = forecast.core_bytes
    yield _heading(f"Device memory a core, of {format_size(core)}")
    parts = {"weights": forecast.weight_bytes, "KV cache": forecast.kv_bytes, "margin*": forecast.margin_bytes}
    for name, size in {**parts, "in all": sum(parts.values())}.items():
        yield f"  {name:9}{_bar(size, core)}"
    yield "  Largest that fit: " + largest_shapes(forecast).replace(", or ", f", or\n{'':20}")
    if forecast.sets is not None:  # a folder has only the one degree
        return
    yield _heading("Weights and KV cache a core, by degree")
    for degree in forecast.degrees:
        if degree.reason:
            yield _wrapped(f"  tp {degree.tp:<6}{degree.verdict}: {degree.reason}", " " * 11)
        else:
            yield f"  tp {degree.tp:<6}{_bar(degree.weight_bytes + degree.kv_bytes, core)}  {degree.verdict}"


def _host(forecast: "Forecast") -> Iterator[str]:
    from neuron_loader.api.forecast import rough_time

    host = forecast.host_bytes
    yield _heading(f"Host memory*, of {format_size(host)}, and time*")
    for stage in forecast.stages:
        yield f"  {stage.name:9}{_bar(stage.host_bytes, host)}  {rough_time(stage)}"
        killed = "  more than the host has" if stage.stock_host_bytes > host else ""
        yield f"{'stock':>9}  {_bar(stage.stock_host_bytes, host)}{killed}"
    yield f"  Disk {format_size(forecast.disk_bytes)}, download {format_size(forecast.download_bytes)}"
    yield "  * An estimate. The compiler's own memory comes on top."


def _instances(forecast: "Forecast") -> Iterator[str]:
    columns = {forecast.settings.dtype: forecast.instances, "8 bits": forecast.instances_in_8_bits}
    cells = {
        heading: {each.instance: f"tp {each.tp}{' (?)' * bool(each.warning)}" for each in places}
        for heading, places in columns.items()
        if places or forecast.sets is None
    }
    if names := [each.name for each in INSTANCES if any(each.name in column for column in cells.values())]:
        yield _heading(f"{'Instances that fit':22}{''.join(f'{heading:12}' for heading in cells)}".rstrip())
        for name in names:
            yield f"  {name:20}" + "".join(f"{column.get(name, '-'):12}" for column in cells.values()).rstrip()
    if any(each.warning for places in columns.values() for each in places):
        yield "  (?) With a warning, which --instance NAME shows."


def _sets(forecast: "Forecast") -> Iterator[str]:
    from neuron_loader.api.forecast import described

    if forecast.sets is not None:
        yield _heading("Sets of graphs, oldest first" if forecast.sets else "No graphs are compiled yet")
        for graphs in forecast.sets:
            yield _wrapped(f"  {os.path.basename(graphs.path)}  {described(graphs)}", " " * 24)


def _wrapped(text: str, indent: str = "") -> str:
    """Broken between words to fit a terminal, and left whole for a pipe."""
    if not sys.stdout.isatty():
        return text
    width = shutil.get_terminal_size().columns
    return textwrap.fill(text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def _heading(text: str) -> str:
    return "\n" + click.style(text, bold=True)


def _bar(size: int, capacity: int) -> str:
    """In ASCII, which survives any locale and log."""
    filled = min(_BAR_WIDTH, -(-size * _BAR_WIDTH // capacity))
    bar = click.style("#" * filled, fg="red" if size > capacity else "cyan") + "." * (_BAR_WIDTH - filled)
    return f"[{bar}{'>' if size > capacity else ']'} {format_size(size):>10}"
