"""What every command shares: --json, --verbose and --debug, progress on stderr, and errors as exit statuses."""

import functools
import json
import logging
import re
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

import click

from neuron_loader import __version__
from neuron_loader.cli.options import SHARED_HEADING, Flag, refuse_repeats
from neuron_loader.errors import NeuronLoaderError, explaining_os_errors, front_end
from neuron_loader.events import Event, Meter, logger
from neuron_loader.terminal import HIDDEN, printable, redact

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_EXACT_FIELDS = ("path", "paths", "prompt", "text")  # a program needs these as they are, whatever they look like
_UNBROKEN = re.compile(r"`[^`]*`\S*|(?<=: )(?:neuron-prep|pip|sudo|vllm) .*|(?:--[\w-]+|tp) \d\S*|\S+ [KMGT]iB\S*|\S+")


class Printer:
    """Prints a command's result on stdout, and everything else on stderr."""

    def __init__(self, as_json: bool, verbose: bool = False) -> None:
        self.as_json = as_json
        self.verbose = verbose
        self.progress = Display()

    def say(self, text: str) -> None:
        """Print a line for people, on stderr."""
        self.progress.close()
        print(wrap(printable(text), sys.stderr), file=sys.stderr, flush=True)

    def result(self, data: Mapping[str, Any], text: str | Callable[[], None] | None = None) -> None:
        """Print `data` under --json. Otherwise print `text`, or call it if it is a function."""
        self.progress.close()
        if self.as_json:
            print(json.dumps(_redact_json(data), indent=2), flush=True)
        elif callable(text):
            text()
        elif text is not None:
            print(text, flush=True)


class Display:
    """A progress callback for stderr: a live bar for each stage on a terminal, and occasional lines in a log."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._rows: dict[str, TaskID] = {}
        self._lock = threading.Lock()  # stages that overlap report from their own threads
        self._meter = Meter()
        self._stages: dict[str, float] = {}  # when each unfinished one began
        self._live = sys.stderr.isatty() and not logger.isEnabledFor(logging.DEBUG)
        if self._live:
            import rich.progress  # noqa: F401  (now, so that the memory budget counts it)

    def __call__(self, event: Event) -> None:
        with self._lock:
            self._show(event)

    def _show(self, event: Event) -> None:
        if event.kind != "progress":
            text = f"warning: {event.message}" if event.kind == "warning" else event.message
            print(wrap(text, sys.stderr), file=sys.stderr)
            return
        self._log_stage(event)
        if self._live:
            self._draw(event)
        elif self._meter.due(event):
            print(printable(f"{event.message}: {self._meter.describe(event)}"), file=sys.stderr, flush=True)

    def close(self) -> None:
        """Take the bars off the screen."""
        self._rows.clear()
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _log_stage(self, event: Event) -> None:
        if event.message not in self._stages:
            self._stages[event.message] = time.monotonic()
            logger.debug("Stage began: %s, %s %s", event.message, event.total, event.unit)
        if event.done >= event.total:
            seconds = time.monotonic() - self._stages.pop(event.message, time.monotonic())
            logger.debug("Stage ended: %s, after %.1f s", event.message, seconds)

    def _draw(self, event: Event) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        if self._bar is None:
            columns = TextColumn("{task.description}", markup=False), BarColumn(None), "{task.fields[figures]}"
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._bar.start()
        if event.message not in self._rows:
            self._rows[event.message] = self._bar.add_task(printable(event.message), figures="")
        figures = self._meter.describe(event)
        self._bar.update(self._rows[event.message], completed=event.done, total=event.total, figures=figures)
        if event.done >= event.total:
            self._bar.remove_task(self._rows.pop(event.message))
        if not self._rows:
            self.close()


def reporting(command: Callable[..., int | None]) -> Callable[..., None]:
    """Add --verbose, --json and --debug to a command, which takes a `Printer` first and may return an exit status."""
    switch = functools.partial(click.option, cls=Flag, heading=SHARED_HEADING, is_flag=True)

    @switch("-v", "--verbose", help="Log each stage, request and decision.")
    @switch("--json", "as_json", help="Print one JSON object on stdout.")
    @switch("--debug", help="Show a traceback with an error.")
    @functools.wraps(command)
    def run(verbose: bool, as_json: bool, debug: bool, **arguments: Any) -> None:
        with _logging_to_stderr(verbose):
            output = Printer(as_json, verbose)
            try:
                with front_end(), explaining_os_errors():
                    refuse_repeats(arguments)
                    status = command(output, **arguments)
            except (Exception, KeyboardInterrupt) as cause:
                error = _as_our_error(cause)
                if debug:
                    output.say(traceback.format_exc())
                output.say(f"error: {error}")
                output.result({"error": {"message": error.message, "remedy": error.remedy, "status": error.status}})
                status = error.status
            output.progress.close()
        sys.exit(status or 0)

    return run


def width_of(stream: TextIO) -> int:
    """Return the width to wrap at. A pipe gets whole lines, which suit grep."""
    return min(100, shutil.get_terminal_size().columns) if stream.isatty() else 10_000


def wrap(text: str, stream: TextIO, indent: str = "") -> str:
    """Break `text` between words to fit the terminal. Commands stay whole, to be pasted, as do indented lines."""
    width, lines = width_of(stream), []
    for line in text.split("\n"):
        if len(line) <= width or line.startswith(" "):
            lines.append(line)
            continue
        first, *words = _UNBROKEN.findall(line)
        lines.append(first)
        for word in words:
            if len(lines[-1]) + 1 + len(word) <= width:
                lines[-1] += f" {word}"
            else:
                lines.append(indent + word)
    return "\n".join(lines)


def table(rows: Iterable[Sequence[str]], headings: Sequence[str] = (), right: Sequence[int] = ()) -> str:
    """Lay out rows for stdout. The last column wraps on a terminal, and those numbered in `right` align right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(*headings, box=None, pad_edge=False, show_header=bool(headings), header_style="")
    for row in rows:
        grid.add_row(*map(Text, row))
    for number, column in enumerate(grid.columns):
        column.justify = "right" if number in right else "left"
        column.overflow, column.no_wrap = "fold", column is not grid.columns[-1]
    console = Console(width=width_of(sys.stdout), color_system=None)
    with console.capture() as captured:
        console.print(grid)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


class _LogFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(f"[{record.relativeCreated / 1000:7.2f}] {super().format(record)}")


@contextmanager
def _logging_to_stderr(verbose: bool) -> Iterator[None]:
    if not verbose:
        yield
        return
    handler, level = logging.StreamHandler(), logger.level
    handler.setFormatter(_LogFormat())
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.debug("neuron-prep %s on Python %s (%s)", __version__, sys.version.split()[0], sys.executable)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _redact_json(value: Any) -> Any:
    """Hide the secrets in every string. What marks one may be its key, or the word before it in a command."""
    if isinstance(value, Mapping):
        return {key: item if key in _EXACT_FIELDS else _redact_after(f"{key}=", item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        labels = (f"{item} " if isinstance(item, str) and item.startswith("--") else "" for item in ("", *value))
        return [_redact_after(label, item) for label, item in zip(labels, value, strict=False)]
    return value


def _redact_after(label: str, value: Any) -> Any:
    if not isinstance(value, str):
        return _redact_json(value)
    return HIDDEN if redact(label + value).startswith(label + HIDDEN) else redact(value)


class _Interrupted(NeuronLoaderError):
    status = 130


def _as_our_error(cause: BaseException) -> NeuronLoaderError:
    if isinstance(cause, NeuronLoaderError):
        return cause
    if isinstance(cause, KeyboardInterrupt):
        return _Interrupted("Interrupted.", "The same command carries on from the work that was finished.")
    return NeuronLoaderError(
        f"Unexpected {type(cause).__name__}: {cause}", "This is a bug. Please report it with the output of --debug."
    )
