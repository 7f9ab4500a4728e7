"""Runs compilers side by side: as many as the cores and their measured peaks allow.

`side_by_side` starts the compilers itself. `CompileSlots` holds back those that a library starts from its own threads,
inside one watched job.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import psutil

from neuron_loader.compiling.supervisor import CompilerMemoryError, Job, call_watched, memory_of, memory_to_share
from neuron_loader.events import Event, Progress, logger, note
from neuron_loader.io.disk import remove
from neuron_loader.io.waiting import next_in
from neuron_loader.store.cache.entries import Usage
from neuron_loader.units import GiB, format_size

UNMEASURED = 16 * GiB
"""What a compiler is allowed until one has been measured. Public logs suggest that an 8B graph takes no more."""

_HEADROOM = 1.25
_STARTED = "compiler-started"
_CROWDED = "crowded"
_STOP_SECONDS = 10
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Share:
    """What one of several compilers may have."""

    memory: int = 0
    """0 where a cluster decides."""
    stop: threading.Event = field(default_factory=threading.Event)


Work = Callable[[Share | None], Usage]
"""Runs one compiler, within a share or, given None, with the whole host."""


def allowance(peak: int) -> int:
    """Return the memory to set aside for a compiler, given the `peak` of a like one, or 0 if none has run."""
    return int(peak * _HEADROOM) or UNMEASURED


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    return len(os.sched_getaffinity(0))


def side_by_side(
    works: Sequence[tuple[str, Work]], memory: int, cores: int, peak: int, progress: Progress | None
) -> list[Usage]:
    """Do each named work. One that outgrows its share is done again at the end, alone; any other failure ends all."""
    waiting, outgrown = deque(range(len(works))), []
    with _Threads(works, progress) as threads:
        while waiting or threads.shares:
            free = memory - sum(share.memory for share in threads.shares.values())
            to_start = min(len(waiting), cores - len(threads.shares), free // allowance(peak))
            logger.debug(
                "%d graphs wait and %d are compiling; each needs %s, and %s and %d cores are free",
                len(waiting),
                len(threads.shares),
                format_size(allowance(peak)),
                format_size(free),
                cores - len(threads.shares),
            )
            if to_start < 2 and not threads.shares:
                peak = max(peak, threads.run_alone(waiting.popleft()).peak_memory)
                continue
            for _ in range(to_start):
                threads.start(waiting.popleft(), Share(free // to_start))
            index, share, outcome = threads.next_ended()
            if isinstance(outcome, CompilerMemoryError):
                limit = format_size(share.memory)
                note(progress, f"{works[index][0]} outgrew its share of {limit}, and will be compiled alone.")
                outgrown.append(index)
                peak = max(peak, share.memory)
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                peak = max(peak, outcome.peak_memory)
        for index in outgrown:
            threads.run_alone(index)
    return threads.usages()


def all_at_once(works: Sequence[tuple[str, Work]], progress: Progress | None) -> list[Usage]:
    """Start every work together, for a cluster that decides when each one runs."""
    with _Threads(works, progress) as threads:
        for index in range(len(works)):
            threads.start(index, Share())
        while threads.shares:
            if isinstance(outcome := threads.next_ended()[2], BaseException):
                raise outcome
    return threads.usages()


class _Threads:
    """Works in progress, by index. Leaving stops them."""

    def __init__(self, works: Sequence[tuple[str, Work]], progress: Progress | None) -> None:
        self.shares: dict[int, Share] = {}
        self._works, self._progress = works, progress
        self._done: dict[int, Usage] = {}
        self._ended: SimpleQueue[tuple[int, Usage | BaseException]] = SimpleQueue()

    def start(self, index: int, share: Share) -> None:
        """Start one work in a thread, within its share."""

        def run() -> None:
            try:
                self._ended.put((index, self._works[index][1](share)))
            except BaseException as error:
                self._ended.put((index, error))

        self.shares[index] = share
        # A daemon, since one that is waiting for another process's lock cannot be told to stop.
        threading.Thread(target=copy_context().run, args=(run,), daemon=True).start()

    def run_alone(self, index: int) -> Usage:
        """Do one work in this thread, with the whole host."""
        logger.debug("%s is compiled alone", self._works[index][0])
        self._done[index] = self._works[index][1](None)
        return self._done[index]

    def next_ended(self) -> tuple[int, Share, Usage | BaseException]:
        """Wait for a work to end, and return its index, its share and its outcome."""
        self._report()
        index, outcome = next_in(self._ended)
        if isinstance(outcome, Usage):
            self._done[index] = outcome
        if len(self._done) == len(self._works):
            self._report()
        return index, self.shares.pop(index), outcome

    def usages(self) -> list[Usage]:
        """Return what each work took, in order."""
        return [self._done[index] for index in range(len(self._works))]

    def _report(self) -> None:
        if self._progress:
            self._progress(Event("progress", "Compiling", len(self._done), len(self._works), "graphs"))

    def __enter__(self) -> "_Threads":
        return self

    def __exit__(self, *_: object) -> None:
        for share in self.shares.values():
            share.stop.set()
        with suppress(Empty):
            for _share in self.shares:
                self._ended.get(timeout=_STOP_SECONDS)


class SlotLimits(NamedTuple):
    """The memory and cores that a job and its compilers share."""

    memory: int
    cores: int
    scratch: Path
    """Where the job leaves a file once a compiler has started, and another once two have run together."""


def call_with_slots(function: Callable[..., None], arguments: Sequence[Any], job: Job) -> Usage:
    """Call `function(*arguments, limits)` in a watched child.

    If its compilers outgrow that together, run one at a time.
    """
    limits = SlotLimits(job.memory or memory_to_share(), usable_cores(), job.scratch)
    try:
        return call_watched(function, (*arguments, limits), job)[1]
    except CompilerMemoryError as error:
        if not (job.scratch / _CROWDED).exists():
            raise
        note(job.progress, f"{error.message}\nTrying again with one compiler at a time.")
    clear_scratch(job)
    return call_watched(function, (*arguments, limits._replace(cores=1)), job)[1]


def has_started_a_compiler(job: Job) -> bool:
    """Return whether the last `call_with_slots` of this job came as far as its first compiler."""
    return (job.scratch / _STARTED).exists()


def clear_scratch(job: Job) -> None:
    """Empty a job's folder for another try. The SDK's cache is there, with its locks and remembered failures."""
    for path in job.scratch.iterdir():
        remove(path)


class CompileSlots:
    """Lets as many threads run a compiler as the cores, and the peaks that are measured meanwhile, allow."""

    def __init__(self, limits: SlotLimits) -> None:
        self._limits = limits
        self._running = self._peak = 0
        self._changed = threading.Condition()

    @contextmanager
    def slot(self) -> Iterator[None]:
        """Wait for a free slot, and hold it while one compiler runs."""
        with self._changed:
            if not self._has_free_slot():
                needs = format_size(allowance(self._peak))
                logger.debug("A graph waits for a core and %s, as %d compilers are running", needs, self._running)
            self._changed.wait_for(self._has_free_slot)
            self._running += 1
            (self._limits.scratch / _STARTED).touch()
            if self._running > 1:
                (self._limits.scratch / _CROWDED).touch()
        ended = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            peak = pool.submit(_largest_child_until, ended)
            try:
                yield
            finally:
                ended.set()
                with self._changed:
                    self._running, self._peak = self._running - 1, max(self._peak, peak.result())
                    self._changed.notify_all()

    def _has_free_slot(self) -> bool:
        free = self._limits.memory - memory_of(psutil.Process())
        return self._running < max(1, min(self._limits.cores, free // allowance(self._peak)))


def _largest_child_until(ended: threading.Event) -> int:
    """Return the peak of any one of our children, with all that it has started."""
    peak = 0
    while not ended.wait(_POLL_SECONDS):
        for child in psutil.Process().children():
            with suppress(psutil.Error):  # it has just ended
                peak = max(peak, sum(map(memory_of, (child, *child.children(recursive=True)))))
    return peak
