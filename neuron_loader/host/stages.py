"""Times the stages of a start, and sums them up in one line with what set the pace of each."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from neuron_loader.events import Progress, note
from neuron_loader.paths import text_or_empty
from neuron_loader.units import format_duration

_BUSY = 0.8  # of a stage's time


class Span(NamedTuple):
    """When a stage ran, and what it mostly waited for."""

    name: str
    began: float
    ended: float
    bound_by: str


_spans: ContextVar[list[Span] | None] = ContextVar("spans", default=None)


@contextmanager
def timed_start(progress: Progress | None) -> Iterator[None]:
    """End the block with a note of its stages, if it had any. Of nested blocks, only the outermost says anything."""
    if _spans.get() is not None:
        yield
        return
    spans: list[Span] = []
    began, token = time.monotonic(), _spans.set(spans)
    try:
        yield
    finally:
        _spans.reset(token)
    if spans:
        note(progress, f"Took {format_duration(time.monotonic() - began)}: {_in_words(spans)}.")


@contextmanager
def stage(name: str, waits_for: str, threads: int = 0) -> Iterator[None]:
    """Time a stage of the current start, which is bound by what it `waits_for`.

    One that works in this process gives its number of `threads`. It is bound by the CPU instead if it kept that many
    cores busy, or all that there are, and by the disk if one of the host's was hardly ever idle.
    """
    began, cpu, disks = time.monotonic(), time.process_time(), _seconds_busy()
    try:
        yield
    finally:
        ended = time.monotonic()
        if threads:
            busy, cores = _BUSY * (ended - began), min(threads, len(os.sched_getaffinity(0)))
            if time.process_time() - cpu > busy * cores:
                waits_for = "CPU"
            elif any(seconds - disks.get(disk, seconds) > busy for disk, seconds in _seconds_busy().items()):
                waits_for = "disk"
        if (spans := _spans.get()) is not None:
            spans.append(Span(name, began, ended, waits_for))


def _seconds_busy() -> Mapping[str, float]:
    """Return how long each disk has had requests in flight, which is what iostat's %util is made from."""
    rows = map(str.split, text_or_empty(Path("/proc/diskstats")).splitlines())
    return {row[2]: int(row[12]) / 1000 for row in rows if len(row) > 12}


def _in_words(spans: Sequence[Span]) -> str:
    """Return the stages in order. One that ran several times counts from its first start to its last end."""
    merged: dict[str, Span] = {}
    for span in sorted(spans, key=lambda span: span.began):
        first = merged.get(span.name, span)
        merged[span.name] = first._replace(ended=max(first.ended, span.ended))
    words, latest = "", 0.0
    for span in merged.values():
        if words:
            words += " beside " if span.began < latest else ", then "
        words += f"{span.name} {format_duration(span.ended - span.began)} ({span.bound_by}-bound)"
        latest = max(latest, span.ended)
    return words
