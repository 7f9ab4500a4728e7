"""`neuron-prep plan`: the verdict and the next command in one screen, and the figures behind them under --verbose."""

import os
import shlex
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from neuron_loader.cli.options import GroupedHelp, flags, given
from neuron_loader.cli.output import Printer, reporting, table, wrap
from neuron_loader.errors import ResourceError
from neuron_loader.host.instances import INSTANCES
from neuron_loader.terminal import printable, shell_command
from neuron_loader.units import format_size

if TYPE_CHECKING:
    from neuron_loader.api.forecast import Forecast

_BAR_WIDTH = 24
_CHOSEN = {"tp": "the lowest from 2 up that fits", "instance": "this machine's, else the smallest that fits"}


@click.command("plan", cls=GroupedHelp)
@click.argument("model")
@flags("source", "weights", "graphs", "host", defaults=_CHOSEN)
@reporting
def command(output: Printer, model: str, **arguments: Any) -> int:
    """Say whether a model will fit, from headers alone.

    --instance takes a type, or a family such as inf2. MODEL may be a prepared folder, whose sets of graphs are then
    listed. --verbose adds host memory, times, and the other TP degrees and instances. Exits 3 if it cannot fit.
    """
    from neuron_loader.api.plan import plan

    forecast = plan(model, progress=output.progress, **given(arguments))
    lines = [*_summary(forecast), *(_details(forecast) if output.verbose else ["-v shows the details."])]
    output.result(forecast.to_json(), lambda: click.echo("\n".join(lines)))
    for note in forecast.notes:
        output.say(note)
    return 0 if forecast.fits else ResourceError.status


def _summary(forecast: "Forecast") -> Iterator[str]:
    from neuron_loader.api.forecast import has_valid_tp, largest_shapes, replicas, title, verdict

    colour = "red" if not forecast.fits else "yellow" if forecast.warnings else "green"
    yield click.style(_wrap(verdict(forecast)), fg=colour)
    for warning in forecast.warnings:
        yield _wrap(f"warning: {warning}", "  ")
    if forecast.alternatives:
        yield _heading("It would fit with any one of:")
        for each in forecast.alternatives:
            yield f"  {each.flags}" + ("  (with a warning)" if each.warning else "")
    if forecast.next_command:
        yield _heading("Next:")
        yield f"  {printable(shell_command(shlex.split(forecast.next_command)))}"

    yield "\n" + _wrap(title(forecast))
    core = forecast.core_bytes
    parts = {"weights": forecast.weight_bytes, "KV cache": forecast.kv_bytes, "margin": forecast.margin_bytes}
    remarks = {"margin": "runtime and prompt, estimated", "in all": f"of {format_size(core)} a core"}
    sizes = {**parts, "in all": sum(parts.values())}
    if has_valid_tp(forecast):
        yield table((f"  {name}", _bar(size, core), remarks.get(name, "")) for name, size in sizes.items())
    if forecast.fits:
        if largest := largest_shapes(forecast):
            yield "Largest that fit: " + f", or\n{'':18}".join(largest)
        yield replicas(forecast)
    yield from _graph_sets(forecast)


def _graph_sets(forecast: "Forecast") -> Iterator[str]:
    from neuron_loader.api.forecast import described

    if forecast.sets:
        yield _heading("Sets of graphs, oldest first")
        yield table((f"  {os.path.basename(graphs.path)}", described(graphs)) for graphs in forecast.sets)
    elif forecast.sets is not None:
        yield "No graphs are compiled yet."


def _details(forecast: "Forecast") -> Iterator[str]:
    from neuron_loader.api.forecast import start_times

    yield f"The margin includes {format_size(forecast.activation_bytes)} for the longest prompt's activations."
    if forecast.sets is None:  # a folder has only the one degree
        yield _heading("Weights and KV cache a core, by TP degree")
        yield table(_degree_rows(forecast))
    yield _heading(f"Estimated host memory, of {format_size(forecast.host_bytes)}, and time")
    yield table(_host_rows(forecast))
    yield "  The compiler's own memory comes on top."
    yield _wrap(start_times(forecast))
    yield f"  Disk {format_size(forecast.disk_bytes)}, download {format_size(forecast.download_bytes)}"
    yield from _instances(forecast)


def _degree_rows(forecast: "Forecast") -> Iterator[tuple[str, ...]]:
    for degree in forecast.degrees:
        bar = _bar(degree.weight_bytes + degree.kv_bytes, forecast.core_bytes)
        yield f"  tp {degree.tp}", degree.verdict, degree.reason or bar


def _host_rows(forecast: "Forecast") -> Iterator[tuple[str, ...]]:
    from neuron_loader.api.forecast import rough_time

    host = forecast.host_bytes
    for stage in forecast.stages:
        yield f"  {stage.name}", _bar(stage.host_bytes, host), rough_time(stage)
        too_much = "more than the host has" if stage.stock_host_bytes > host else ""
        yield "    vLLM alone", _bar(stage.stock_host_bytes, host), too_much


def _instances(forecast: "Forecast") -> Iterator[str]:
    columns = [
        {each.instance: f"tp {each.tp}{' (?)' if each.warning else ''}" for each in placements}
        for placements in (forecast.instances, forecast.instances_in_8_bits)
    ]
    if names := [each.name for each in INSTANCES if any(each.name in column for column in columns)]:
        rows = [(f"  {name}", *(column.get(name, "-") for column in columns)) for name in names]
        yield "\n" + table(rows, ("Instances that fit", forecast.settings.dtype, "8 bits"))
    if any(each.warning for each in (*forecast.instances, *forecast.instances_in_8_bits)):
        yield "  (?) With a warning, which --instance NAME shows."


def _wrap(text: str, indent: str = "") -> str:
    return wrap(printable(text), sys.stdout, indent)


def _heading(text: str) -> str:
    return "\n" + click.style(text, bold=True)


def _bar(size: int, capacity: int) -> str:
    """Draw a share of a capacity in ASCII, which survives any locale and log."""
    filled = min(_BAR_WIDTH, -(-size * _BAR_WIDTH // capacity))
    return f"[{'#' * filled:.<{_BAR_WIDTH}}{'>' if size > capacity else ']'} {format_size(size):>10}"
