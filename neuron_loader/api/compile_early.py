"""Compiles a model while it is being converted: graphs need only the config, and converting mostly waits."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from neuron_loader.api import compile as compiling
from neuron_loader.compiling.sets import Compiled, CompileOptions, Request
from neuron_loader.compiling.supervisor import leaving_room
from neuron_loader.errors import InputError, NeuronLoaderError, ResourceError
from neuron_loader.events import logger, note, silent, warn
from neuron_loader.io.background import in_background, result_of
from neuron_loader.store.disk.replacing import carry_graphs
from neuron_loader.store.formats.manifest import Folder, is_prepared
from neuron_loader.store.prepare.job import PrepareJob
from neuron_loader.store.prepare.planned import hand_over_sets, planned_folder
from neuron_loader.units import GiB, MiB

_OWN_MEMORY = 32 * MiB  # for watching the compiler, and for the graphs that transformers-neuronx has traced
_RAY_MEMORY = 96 * MiB  # for its client
_MOST_CONVERTING = GiB  # it has no use for more, whatever the budget


class _Refused(Exception):
    """Ends a conversion for the compile's error. Were that an InputError, the conversion would discard its work."""


class EarlyCompile:
    """A `SideWork` that compiles the folder which a conversion is about to write.

    1. `start` and `check` are called by the conversion, if there is one.
    2. `finish` is given the folder, and returns its graphs whether or not they were begun early.

    A conversion that fails stops the compiler, and the graphs that were finished stay in the cache. A compile that
    fails lets the conversion finish, unless the options are wrong: then the next run resumes it.
    """

    def __init__(self, job: PrepareJob, options: CompileOptions, held: ExitStack) -> None:
        self.memory = _OWN_MEMORY + (_RAY_MEMORY if options.ray else 0)
        self._job, self._options, self._held = job, options, held
        self._converted: Future[None] = Future()
        self._begun: tuple[Folder, Future[Compiled]] | None = None
        self._has_warned = False

    def start(self, name: str) -> None:
        """Begin to compile the folder that will be at `name`."""
        try:
            planned = self._held.enter_context(planned_folder(self._job, name))
        except OSError as error:  # a read-only cache may have the graphs all the same
            logger.debug("Compiling comes after converting, since %s", error)
            return
        self._begun = planned, self._held.enter_context(in_background(lambda: self._compile(planned)))

    def check(self) -> None:
        """Warn if the compiler has failed. End the conversion for any other error, such as a wrong option."""
        if not self._begun or not self._begun[1].done() or not (error := self._begun[1].exception()):
            return
        if isinstance(error, InputError) or not isinstance(error, NeuronLoaderError):
            raise _Refused from error
        if not self._has_warned:
            self._has_warned = True
            warn(self._job.progress, f"{error.message}\nConverting goes on, so that the next run finds the weights.")

    def finish(self, folder: Folder) -> Compiled:
        """Return the graphs of the finished folder."""
        self._converted.set_result(None)
        if not self._begun:
            return compiling.compile_folder(folder, self._job.settings, self._job.progress, self._options)
        planned, pending = self._begun
        early = result_of(pending)
        hand_over_sets(planned, folder)
        # The usual way makes the folder's links, and would check its weights against any set that it still lacked.
        found = compiling.compile_folder(folder, early.settings, silent, self._options._replace(no_fallback=True))
        return replace(found, graphs=early.graphs, fallbacks=early.fallbacks)

    def _compile(self, planned: Folder) -> Compiled:
        job = self._job
        if is_prepared(planned.name):  # the folder that is being replaced may have these graphs already
            carry_graphs(Path(planned.name), planned)
        room = min(max(0, job.budget.limit - job.budget.used()), _MOST_CONVERTING)
        with leaving_room(lambda: 0 if self._converted.done() else room):
            return compiling.with_graphs(self._attempt, planned, job.settings, job.progress, self._options)

    def _attempt(self, request: Request) -> Compiled:
        """Compile. Running out of memory calls for a fallback only once it has happened with the host to itself."""
        if not self._converted.done() and not request.ray:
            try:
                return compiling.compile_request(request)
            except ResourceError as error:
                note(request.progress, f"{error.message}\nTrying again alone, once the weights are converted.")
            result_of(self._converted)
        return compiling.compile_request(request)


@contextmanager
def compiling_early(job: PrepareJob, options: CompileOptions) -> Iterator[EarlyCompile]:
    """Yield the job's early compile. Leaving the block stops it."""
    try:
        with ExitStack() as held:
            yield EarlyCompile(job, options, held)
    except _Refused as refused:
        error = refused.__cause__
        assert error is not None
        raise error from error.__cause__
