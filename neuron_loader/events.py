"""Progress events for a callback, and the debug log. Nothing below the command line prints."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from neuron_loader.terminal import printable, redact
from neuron_loader.units import format_duration, format_size

_SETTLING_SECONDS = 5  # before that, a rate tells more of starting up than of the work


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    return True


logger = logging.getLogger("neuron_loader")
"""Takes a debug line for each stage, request, retry, wait, decision and child command. --verbose shows them."""
logger.addFilter(_hide_secrets)


@dataclass(frozen=True)
class Event:
    """A note, a warning, or how far a stage has come."""

    kind: Literal["note", "warning", "progress"]
    message: str
    """The remark, or the stage's name: `Converting`."""
    done: int = 0
    total: int = 0
    unit: str = "bytes"
    memory: int = 0
    """Resident bytes that count against `budget`; both are 0 in a stage that has none."""
    budget: int = 0

    def __post_init__(self) -> None:
        if self.kind != "progress":
            object.__setattr__(self, "message", printable(self.message))


Progress = Callable[[Event], None]


def silent(event: Event) -> None:
    """Drop every event. With no callback at all, warnings would still be logged."""


def note(progress: Progress | None, message: str) -> None:
    """Tell the user of a choice or a step. With no callback it becomes a debug line."""
    if progress:
        progress(Event("note", message))
    else:
        logger.debug("%s", printable(message))


def warn(progress: Progress | None, message: str) -> None:
    """Warn the user. With no callback the warning goes to `logging`, so that it is never lost."""
    if progress:
        progress(Event("warning", message))
    else:
        logger.warning("%s", printable(message))


def counter(progress: Progress | None, stage: str, total: int) -> Callable[[int], None]:
    """Return a function to call with each count of bytes that the stage has done."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress and count:
            progress(Event("progress", stage, done, total))

    return advance


class Meter:
    """Puts progress events into words, with the rate and time left since their stage began. Stages may overlap."""

    def __init__(self, seconds_between_lines: float = 10) -> None:
        self._seconds_between_lines = seconds_between_lines
        self._firsts: dict[tuple[str, int], tuple[int, float]] = {}
        """What each unfinished stage had done when it was first seen, and when that was."""
        self._last_lines: dict[str, float] = {}

    def due(self, event: Event) -> bool:
        """Return whether a log should get a line for this event: the first and last of a stage, and a few between."""
        now = time.monotonic()
        due = (event.message, event.total) not in self._firsts or event.done >= event.total
        if due := due or now - self._last_lines.get(event.message, 0) >= self._seconds_between_lines:
            self._last_lines[event.message] = now
        return due

    def describe(self, event: Event) -> str:
        """Return the event's figures, such as `1 GiB of 4 GiB, 200 MiB/s, 15.4 s left`."""
        first, began = self._firsts.setdefault((event.message, event.total), (event.done, time.monotonic()))
        if event.done >= event.total:
            self._firsts.pop((event.message, event.total), None)
        if event.unit == "bytes":
            parts = [f"{format_size(event.done)} of {format_size(event.total)}"]
            seconds = time.monotonic() - began
            rate = (event.done - first) / max(seconds, 1e-6)
            if rate and event.done >= event.total:
                parts.append(f"{format_size(rate)}/s")
            elif rate and seconds >= _SETTLING_SECONDS:
                parts += [f"{format_size(rate)}/s", f"{format_duration((event.total - event.done) / rate)} left"]
        else:
            parts = [f"{event.done} of {event.total} {event.unit}"]
        if event.budget:
            parts.append(f"memory {format_size(event.memory)} of {format_size(event.budget)}")
        return ", ".join(parts)
