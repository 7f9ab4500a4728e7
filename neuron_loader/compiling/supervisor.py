"""Runs a command or a function in a child process, and watches the memory of the whole tree below it."""

import logging
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO, TypeVar

import psutil

from neuron_loader.compiling import guard
from neuron_loader.errors import NeuronLoaderError, ResourceError, ToolchainError
from neuron_loader.events import Event, Progress, logger
from neuron_loader.host.memory import available_memory, free_swap
from neuron_loader.host.stages import stage
from neuron_loader.paths import text_or_empty
from neuron_loader.store.cache.entries import Usage
from neuron_loader.store.cache.logs import new_log
from neuron_loader.terminal import shell_command
from neuron_loader.units import KiB, MiB, format_size

T = TypeVar("T")

_POLL_SECONDS = 0.05
_REPORT_SECONDS = 1.0
_LEAST_MARGIN = 256 * MiB
_COMPILER_LOG = "log-neuron-cc.txt"
_DEBUG_LOG = "debug.log"
_MEMORY_REMEDY = "Free some memory, add swap or raise --compile-memory, or lower --max-model-len or --max-num-seqs."
# The most telling first: one of the compiler's coded errors, a Python exception, then anything that says "error".
_ERROR_LINES = (
    r"\[(?:NCC_)?[A-Z]{1,5}\d{3}\]",
    r"^[\w.]+(?:Error|Exception)\b",
    r"(?i)\b(?:error|fatal)\b",
    r"\S",
)
_OUT_OF_MEMORY = re.compile(
    r"\[F137\]|\bMemoryError\b|std::bad_alloc|Signals\.SIGKILL|neuronx-cc failed with (?:-9|137|247)\b"
)
_BROKEN_INSTALL = re.compile(r"^(?:ModuleNotFound|Import)Error\b|cannot open shared object file")
_room: ContextVar[Callable[[], int]] = ContextVar("room", default=lambda: 0)


class JobError(NeuronLoaderError):
    """A watched child failed. Its caller may find a better remedy in the `log`."""

    log: Path | None = None


class BrokenToolchainError(JobError, ToolchainError):
    """A watched child could not start, or could not import the Neuron packages."""


class CompilerError(JobError):
    """A compiler failed, and not for lack of memory."""


class CompilerMemoryError(ResourceError):
    """A compiler was stopped or killed for its memory, so it may succeed with more, or with lighter settings."""


class Stopped(BaseException):
    """A job was told to stop, as its caller is ending."""


@dataclass(frozen=True)
class Job:
    """How to run one child."""

    title: str
    """What it does, to begin a sentence: `Compiling token-seqlen2048-batch1`."""
    scratch: Path
    """Its working directory, which the caller makes and removes."""
    memory: int | None = None
    """The most that its tree may hold, in memory and swap together. None means what is free, less a margin."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """On top of ours."""
    progress: Progress | None = None
    compiles: bool = False
    """Whether it runs the compiler, whose failures have classes of their own."""
    stop: threading.Event | None = None
    """For a job in a thread, which no Ctrl-C reaches."""


@contextmanager
def leaving_room(room: Callable[[], int]) -> Iterator[None]:
    """Lower the limits that we choose for jobs by `room()` bytes, which other work of ours may yet take."""
    token = _room.set(room)
    try:
        yield
    finally:
        _room.reset(token)


def _less_room(limit: int) -> int:
    return limit - min(_room.get()(), limit // 2)


def memory_and_swap() -> int:
    """Return what a child could still take before the kernel kills something."""
    return available_memory() + free_swap()


def memory_to_share() -> int:
    """Return what compilers that run together may take. It leaves out swap, over which they would only fight."""
    available = available_memory()
    return _less_room(available - _margin(available))


def memory_of(process: psutil.Process) -> int:
    """Return a process's resident and swapped bytes."""
    return process.memory_info().rss + _proc_size(process, "status", "VmSwap")


def _proportional_memory_of(process: psutil.Process) -> int:
    """Return `memory_of` a process, with each shared page divided among its users. This is slower to read."""
    return process.memory_full_info().pss + _proc_size(process, "smaps_rollup", "SwapPss")


def _proc_size(process: psutil.Process, file: str, name: str) -> int:
    found = re.search(rf"^{name}:\s+(\d+) kB", text_or_empty(Path(f"/proc/{process.pid}/{file}")), re.MULTILINE)
    return int(found[1]) * KiB if found else 0


def _margin(available: int) -> int:
    return min(max(_LEAST_MARGIN, available // 20), available // 2)


def run_watched(command: Sequence[str], job: Job) -> Usage:
    """Run `command` to a successful end, or raise an error that quotes it and names its log."""
    free = memory_and_swap()

    def limit() -> int:
        return job.memory or _less_room(free - _margin(free))

    # Other programs may grow meanwhile, so some room must stay free. A limit that was given stands alone.
    reserve = 0 if job.memory else _margin(free) // 2
    output = job.scratch / "output.log"
    variables = [f"{name}={value}" for name, value in job.environment.items()]
    shown = shell_command(["env", *variables, *command] if variables else command)
    logger.debug("%s, within %s of the %s free: %s", job.title, format_size(limit()), format_size(free), shown)
    began = time.monotonic()
    (job.scratch / _DEBUG_LOG).write_bytes(b"")
    with output.open("wb") as log:
        child = subprocess.Popen(
            [*_python_calling(guard.main), *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=job.scratch,
            env={**os.environ, **job.environment},
            start_new_session=True,  # a Ctrl-C, or a kill of our group, must leave the guard to clean up
        )
    try:
        with stage("compiling", "compiler"), (job.scratch / _DEBUG_LOG).open(errors="replace") as debug_log:
            peak, stopped = _watch(child, job, limit, reserve, debug_log)
            _relay(debug_log, job)
    finally:
        _stop(child)
    logger.debug("%s ended with status %s, at a peak of %s", job.title, child.returncode, format_size(peak))
    if stopped:
        log_path = _keep_log(output, job)
        raise _out_of_memory(job, f"{job.title} was stopped at {format_size(peak)}, {stopped}. Its log is {log_path}.")
    if child.returncode:
        raise _failure(job, child.returncode, peak, _keep_log(output, job))
    return Usage(peak, time.monotonic() - began)


def call_watched(function: Callable[..., T], arguments: Sequence[Any], job: Job) -> tuple[T, Usage]:
    """Call a module-level function in a watched child. Its result comes back, and so do our own errors."""
    call, answer = job.scratch / "call.pickle", job.scratch / "answer.pickle"
    call.write_bytes(pickle.dumps((function, arguments, logger.isEnabledFor(logging.DEBUG))))
    usage = run_watched([*_python_calling(_answer_call), str(call.absolute()), str(answer.absolute())], job)
    result = pickle.loads(answer.read_bytes())
    if isinstance(result, NeuronLoaderError):
        raise result
    return result, usage


def _answer_call() -> None:
    call, answer = map(Path, sys.argv[1:])
    function, arguments, verbose = pickle.loads(call.read_bytes())
    if verbose:  # the parent relays these lines to its own logger
        logger.addHandler(logging.FileHandler(call.with_name(_DEBUG_LOG)))
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
    try:
        result = function(*arguments)
    except NeuronLoaderError as error:
        result = error
    answer.write_bytes(pickle.dumps(result))


def _python_calling(function: Callable[[], None]) -> list[str]:
    """Return a command that calls `function` with our import path, whatever its working directory."""
    path = [os.path.abspath(entry) for entry in sys.path]
    name = function.__name__
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path = {path!r}; from {function.__module__} import {name}; {name}()",
    ]


def _watch(
    child: "subprocess.Popen[bytes]", job: Job, current_limit: Callable[[], int], reserve: int, debug_log: TextIO
) -> tuple[int, str | None]:
    """Wait for the child. Returns its tree's peak memory, and why it has to be stopped, if it has."""
    root, peak = psutil.Process(child.pid), 0
    began = reported = time.monotonic()
    while child.poll() is None:
        if job.stop and job.stop.is_set():
            raise Stopped
        _relay(debug_log, job)
        memory = _tree_memory(root, limit := current_limit())
        peak = max(peak, memory)
        if memory > limit:
            return peak, f"over its limit of {format_size(limit)}"
        if reserve and memory_and_swap() < reserve:
            return peak, "as the host was running out of memory"
        if job.progress and time.monotonic() - reported >= _REPORT_SECONDS:
            reported = time.monotonic()
            job.progress(Event("progress", job.title, 0, 1, "steps", memory, limit))
        time.sleep(_POLL_SECONDS)
    if job.progress and reported > began and not child.returncode:
        job.progress(Event("progress", job.title, 1, 1, "steps", peak, current_limit()))
    return peak, None


def _relay(debug_log: TextIO, job: Job) -> None:
    """Log the lines that the child has logged since the last look."""
    for line in debug_log.readlines():
        logger.debug("%s: %s", job.title, line.rstrip())


def _tree_memory(root: psutil.Process, limit: int) -> int:
    """Return the resident and swapped bytes below `root`.

    A sum counts shared pages often, so near the limit they are shared out.
    """

    def total(measure: Callable[[psutil.Process], int]) -> int:
        sizes = []
        for process in root.children(recursive=True):
            with suppress(psutil.Error):  # it has just ended
                sizes.append(measure(process))
        return sum(sizes)

    held = total(memory_of)
    return held if held <= limit else total(_proportional_memory_of)


def _stop(child: "subprocess.Popen[bytes]") -> None:
    """Have the guard end the tree. It is told with a byte, since a fork of ours may hold the pipe open."""
    child.communicate(b"\n" if child.poll() is None else None)
    if child.returncode < 0:  # someone killed the guard itself
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


def _keep_log(output: Path, job: Job) -> Path:
    kept = new_log(job.title)
    with kept.open("ab") as log:
        for path in (*job.scratch.rglob(_COMPILER_LOG), output):
            with path.open("rb") as part:
                while chunk := part.read(MiB):
                    log.write(chunk)
    return kept


def _error_line(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 256 * KiB))
        lines = file.read().decode(errors="replace").splitlines()
    found = (line for pattern in _ERROR_LINES for line in reversed(lines) if re.search(pattern, line))
    return next(found, "(no output)").strip()


def _out_of_memory(job: Job, message: str) -> ResourceError:
    return (CompilerMemoryError if job.compiles else ResourceError)(message, _MEMORY_REMEDY)


def _failure(job: Job, status: int, peak: int, log: Path) -> NeuronLoaderError:
    line = _error_line(log)
    shown = line if len(line) <= 400 else f"{line[:250]} ... {line[-150:]}"
    details = f":\n  {shown}\nIts log is {log}."
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL) or _OUT_OF_MEMORY.search(line):
        message = f"{job.title} was killed at {format_size(peak)}, most likely for lack of memory{details}"
        return _out_of_memory(job, message)
    error: JobError
    if status == guard.CANNOT_START or _BROKEN_INSTALL.search(line):
        error = BrokenToolchainError(f"{job.title} found the toolchain broken{details}", "Run `neuron-prep doctor`.")
    else:
        error = (CompilerError if job.compiles else JobError)(
            f"{job.title} failed with status {status}{details}",
            "We do not know this failure. It is not cached, so you can try again.",
        )
    error.log = log
    return error
