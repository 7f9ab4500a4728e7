"""Waits on the network that can be given up.

A socket's timeout starts again with every byte, and nothing wakes a thread that is resolving a name or shaking hands.
So the waiting is done by a thread that can be left behind, while its caller minds the clock and Ctrl-C.
"""

import time
from collections.abc import Callable, Generator
from concurrent.futures import Executor, Future, wait
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any, TypeVar

_GLANCE = 0.1

T = TypeVar("T")


class Transient(Exception):
    """A failure that another attempt may not meet. Its text never holds a URL, which may be signed."""

    def __init__(self, cause: str, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


class DaemonPool(Executor):
    """Threads that neither `shutdown` nor the end of the process waits for, as both do for a ThreadPoolExecutor's."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        for _ in range(threads):
            Thread(target=self._work, name="wait", daemon=True).start()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, lambda: function(*arguments, **keywords)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for _ in range(self._threads):
            self._jobs.put(None)

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)


def within(seconds: float, call: Callable[[], T]) -> T:
    """What `call` returns. Raises Transient if it takes longer than `seconds`."""
    with DaemonPool(1) as pool:
        return _result(pool.submit(call), seconds, Event())


def each_within(seconds: float, runs: Generator[bytes, None, None], cancelled: Event) -> Generator[bytes, None, None]:
    """Each of `runs`. Raises Transient if one takes longer than `seconds`, and InterruptedError once cancelled."""
    with DaemonPool(1) as pool:
        try:
            while (run := _result(pool.submit(next, runs, None), seconds, cancelled)) is not None:
                yield run
        finally:
            pool.submit(runs.close)


def _result(future: Future[T], seconds: float, cancelled: Event) -> T:
    deadline = time.monotonic() + seconds
    while not cancelled.is_set():
        if wait([future], _GLANCE).done:
            return future.result()
        if time.monotonic() > deadline:
            raise Transient(f"the server sent next to nothing in {seconds:g} seconds")
    raise InterruptedError
