"""Draws events on stderr: a live bar on a terminal, an occasional plain line in a pipe or a container log."""

import sys
from typing import TYPE_CHECKING

from neuron_loader.events import Event, Meter

if TYPE_CHECKING:
    from rich.progress import Progress


class Display:
    """A progress callback."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._meter = Meter()
        self._live = sys.stderr.isatty()
        if self._live:
            import rich.progress  # noqa: F401  (now, so that the memory budget counts it)

    def __call__(self, event: Event) -> None:
        if event.kind != "progress":
            print(f"warning: {event.message}" if event.kind == "warning" else event.message, file=sys.stderr)
        elif self._live:
            self._draw(event)
        elif self._meter.due(event):
            print(f"{event.message}: {self._meter.describe(event)}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _draw(self, event: Event) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        if self._bar is None:
            columns = TextColumn("{task.description}", markup=False), BarColumn(None), "{task.fields[figures]}"
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._bar.add_task("", figures="")
            self._bar.start()
        figures = self._meter.describe(event)
        task = self._bar.task_ids[0]
        self._bar.update(task, description=event.message, completed=event.done, total=event.total, figures=figures)
        if event.done >= event.total:
            self.close()
