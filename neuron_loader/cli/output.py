"""What every command shares: `--json`, `--debug`, progress on stderr, and errors as exit statuses."""

import functools
import json
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import click

from neuron_loader.cli.progress import Display
from neuron_loader.errors import NeuronLoaderError, explaining_os_errors


class Printer:
    """Results go to stdout, and all else to stderr."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.progress = Display()

    def say(self, text: str) -> None:
        """A line for people, on stderr."""
        self.progress.close()
        print(text, file=sys.stderr, flush=True)

    def result(self, data: Mapping[str, Any], text: str | Callable[[], None] | None = None) -> None:
        """`data` under --json; otherwise `text`, or whatever that function prints."""
        self.progress.close()
        if self.as_json:
            print(json.dumps(data, indent=2), flush=True)
        elif callable(text):
            text()
        elif text is not None:
            print(text, flush=True)


def reporting(command: Callable[..., int | None]) -> Callable[..., None]:
    """Add --json and --debug to a command, which takes a `Printer` first and may return an exit status."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout.")
    @click.option("--debug", is_flag=True, help="Show a traceback with an error.")
    @functools.wraps(command)
    def run(as_json: bool, debug: bool, **arguments: Any) -> None:
        output = Printer(as_json)
        try:
            with explaining_os_errors():
                status = command(output, **arguments)
        except (Exception, KeyboardInterrupt) as cause:
            error = _explained(cause)
            if debug:
                output.say(traceback.format_exc())
            output.say(f"error: {error}")
            output.result({"error": {"message": error.message, "remedy": error.remedy, "status": error.status}})
            status = error.status
        output.progress.close()
        sys.exit(status or 0)

    return run


class _Interrupted(NeuronLoaderError):
    status = 130


def _explained(cause: BaseException) -> NeuronLoaderError:
    if isinstance(cause, NeuronLoaderError):
        cause.reword(str)  # back from Python's keywords to flags
        return cause
    if isinstance(cause, KeyboardInterrupt):
        return _Interrupted("Interrupted.", "The same command carries on from the work that was finished.")
    return NeuronLoaderError(
        f"Unexpected {type(cause).__name__}: {cause}", "This is a bug. Please report it with the output of --debug."
    )
