"""Runs a watched job as a Ray task.

Ray places it by the memory that it asks for, and runs it again if its worker is lost. The job's arguments travel one
way and one file the other, so never a weight.
"""

import logging
import math
import os
import pickle
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from neuron_loader.compiling.supervisor import CompilerMemoryError, Job, JobError, Stopped
from neuron_loader.compiling.toolchain import Toolchain, find_compiler
from neuron_loader.errors import InputError, NeuronLoaderError, ResourceError, ToolchainError
from neuron_loader.events import Progress, logger, note, warn
from neuron_loader.host.packages import installed_version
from neuron_loader.host.stages import stage
from neuron_loader.paths import logs_dir
from neuron_loader.store.cache.entries import Usage
from neuron_loader.store.cache.logs import new_log
from neuron_loader.units import format_size

Portable = Callable[..., Usage]
"""A module-level function of a Job, a Toolchain and plain data, that leaves its result in the job's scratch folder."""

_CONNECT_SECONDS = 5
_POLL_SECONDS = 0.2
_LOOK_SECONDS = 5
_TIDY_SECONDS = 5
_RETRIES = 3


@dataclass(frozen=True)
class _Answer:
    """What a worker sends back: how the job ended, its output file, and its logs."""

    outcome: Usage | NeuronLoaderError
    output: bytes
    logs: Mapping[Path, bytes]
    """Without their first lines, by their paths on the worker, which may be gone before anyone looks."""


@dataclass(frozen=True)
class Cluster:
    """A connected Ray cluster, whose workers must have our versions of the packages."""

    ray: Any
    versions: Mapping[str, str]
    largest: int
    """The memory of the largest node."""

    def run(self, work: Portable, arguments: Sequence[Any], job: Job, output: str, expected: int) -> Usage:
        """Do `work` on a worker, and put its file `output` into the job's scratch folder here.

        It asks for the job's own limit, or else for what is `expected` and then, if need be, for a whole node.
        """
        memory = job.memory or min(expected, self.largest)
        if memory > self.largest:
            raise ResourceError(
                f"--compile-memory is {format_size(memory)}, and Ray's largest node has {format_size(self.largest)}.",
                "Lower it, leave it out, or add a larger node to the cluster.",
            )
        try:
            return self._run(work, arguments, replace(job, memory=memory), output)
        except CompilerMemoryError as error:
            if job.memory or memory == self.largest:
                raise
            note(job.progress, f"{error.message}\nAsking Ray for {format_size(self.largest)}.")
            return self._run(work, arguments, replace(job, memory=self.largest), output)

    def require_same_versions(self, nodes: Sequence[str]) -> None:
        """Refuse a node with other packages before any job begins. Each job checks again: workers may join later."""
        on = self.ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        for pending in [self._submit(None, num_cpus=0, scheduling_strategy=on(node, soft=True)) for node in nodes]:
            self._collect(pending, Job("Checking the workers", Path()))

    def _run(self, work: Portable, arguments: Sequence[Any], job: Job, output: str) -> Usage:
        logger.debug("%s waits for a Ray task with %s", job.title, format_size(job.memory or 0))
        call = _on_worker, (work, arguments, replace(job, progress=None, stop=None), self.versions, output)
        worker, raw = self._collect(self._submit(pickle.dumps(call), num_cpus=1, memory=job.memory, max_calls=1), job)
        answer: _Answer = pickle.loads(raw)
        logger.debug("%s ended on %s", job.title, worker)
        if isinstance(answer.outcome, Usage):
            (job.scratch / output).write_bytes(answer.output)
            return answer.outcome
        message, remedy = f"On {worker}: {answer.outcome.message}", answer.outcome.remedy or ""
        here = None
        for there, text in answer.logs.items():
            with (here := new_log(job.title)).open("ab") as log:
                log.write(text)
            message, remedy = (each.replace(str(there), str(here)) for each in (message, remedy))
        error = type(answer.outcome)(message, remedy)
        if isinstance(error, JobError):
            error.log = here
        raise error

    def _submit(self, call: bytes | None, **options: Any) -> Any:
        return self.ray.remote(max_retries=_RETRIES, **options)(_checked_call()).remote(dict(self.versions), call)

    def _collect(self, pending: Any, job: Job) -> tuple[str, bytes]:
        """Return the worker's name, and its answer."""
        try:
            with stage("compiling", "Ray"):
                self._wait(pending, job)
            worker, differing, answer = self.ray.get(pending)
        except (self.ray.exceptions.RayError, ConnectionError) as error:
            raise NeuronLoaderError(
                f"{job.title} failed on Ray: {_last_line(error)}",
                "Check the cluster with `ray status`, and run the command again. Finished graphs are kept.",
            ) from error
        except BaseException:
            self.ray.cancel(pending)  # as a Ctrl-C there, so that its guard ends the compiler
            self.ray.wait([pending], timeout=_TIDY_SECONDS)  # disconnecting would kill it with its files still there
            raise
        if differing:
            found = ", ".join(
                f"{name} {its or 'missing'} (here {self.versions[name]})" for name, its in differing.items()
            )
            raise ToolchainError(
                f"{worker} has {found}, so its graphs would not be this machine's.",
                "Install the same versions on every worker.",
            )
        return worker, answer

    def _wait(self, pending: Any, job: Job) -> None:
        """Wait for a task. Ray holds it while no node is large enough, as its autoscaler may add one: say so once."""
        next_look = time.monotonic() + _LOOK_SECONDS
        while not self.ray.wait([pending], timeout=_POLL_SECONDS)[0]:
            if job.stop and job.stop.is_set():
                raise Stopped
            if job.memory and time.monotonic() > next_look:
                next_look += _LOOK_SECONDS
                if job.memory > max(_memory_by_node(self.ray).values(), default=0):
                    warn(
                        job.progress, f"{job.title} waits for a Ray node with {format_size(job.memory)}: none is left."
                    )
                    next_look = math.inf


@contextmanager
def connected(address: str, versions: Mapping[str, str], progress: Progress | None) -> Iterator[Cluster]:
    """Yield the cluster at `address`, once each of its workers is known to have these packages."""
    try:
        ray = import_module("ray")
    except ImportError as error:
        raise ToolchainError("--ray needs Ray.", "Install it with: pip install 'ray[client]'") from error
    with ExitStack() as stack:
        if not ray.is_initialized():  # otherwise the connection is the calling program's own
            stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints its warnings where our result belongs
            _connect(ray, address)
            stack.callback(ray.shutdown)
        if not (memory := _memory_by_node(ray)):
            raise InputError(f"The Ray cluster at {address} has no node with a CPU.", "Start a worker, and try again.")
        versions = {**versions, "neuron-loader": str(installed_version("neuron-loader"))}
        cluster = Cluster(ray, versions, max(memory.values()))
        cluster.require_same_versions(list(memory))
        note(progress, f"Compiling on Ray at {address}, whose largest node offers {format_size(cluster.largest)}.")
        yield cluster


def _memory_by_node(ray: Any) -> dict[str, int]:
    """Return the memory of each node that can take a job. A head with no CPU needs none of our packages."""
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return {name: int(has.get("memory", 0)) for name, has in nodes.items() if has.get("CPU", 0) >= 1}


def _connect(ray: Any, address: str) -> Any:
    logger.debug("Connecting to Ray at %s", address)
    attempt = partial(ray.init, address, logging_level=logging.ERROR, log_to_driver=False)
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if port.isdigit():  # Ray itself would keep trying for minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        for _ in range(_RETRIES):
            with suppress(ConnectionAbortedError):  # the process that a head starts for a client sometimes dies at once
                return attempt()
        return attempt()
    except (OSError, OverflowError, ValueError, RuntimeError) as error:
        raise InputError(
            f"--ray {address} cannot be reached: {_last_line(error)}",
            "Check `ray status` on its head. From outside the cluster the address is ray://HEAD:10001.",
        ) from error


def _last_line(error: Exception) -> str:
    """Return an error's last line, since Ray's errors quote whole tracebacks."""
    return str(error).strip().rpartition("\n")[2]


def _checked_call() -> Callable[[Mapping[str, str], bytes | None], tuple[str, dict[str, str | None], bytes | None]]:
    """Return the function that a worker runs: it checks the worker's packages, and then makes the call.

    A nested function travels by value, so that even a worker without this package can say what it lacks.
    """

    def compile_graphs(
        versions: Mapping[str, str], call: bytes | None
    ) -> tuple[str, dict[str, str | None], bytes | None]:
        node = import_module("ray").get_runtime_context().get_node_id()
        worker = f"the Ray worker {socket.gethostname()} (node {node[:8]})"
        try:
            from neuron_loader.host.packages import installed_version
        except ImportError:
            return worker, {"neuron-loader": None}, None
        differing = {name: its for name, ours in versions.items() if (its := installed_version(name)) != ours}
        if differing or call is None:
            return worker, differing, None
        function, arguments = pickle.loads(call)
        return worker, {}, pickle.dumps(function(*arguments))

    return compile_graphs


def _on_worker(work: Portable, arguments: Sequence[Any], job: Job, versions: Mapping[str, str], output: str) -> _Answer:
    with tempfile.TemporaryDirectory(prefix="neuron-loader-") as folder:
        os.environ["NEURON_LOADER_CACHE"] = folder  # this process ends with its task
        (scratch := Path(folder, "scratch")).mkdir()
        try:
            usage = work(replace(job, scratch=scratch), Toolchain(versions, find_compiler()), *arguments)
        except NeuronLoaderError as error:
            return _Answer(error, b"", {log: log.read_bytes().partition(b"\n")[2] for log in logs_dir().glob("*")})
        return _Answer(usage, (scratch / output).read_bytes(), {})
