"""Runs one piece of work beside another, and ends it as Ctrl-C would.

Python gives Ctrl-C to the main thread alone. All of our long work already tidies up after one, and waits in short steps
so as to notice it. So work in the background is stopped by raising that same exception in its thread.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import TypeVar

from neuron_loader.io.waiting import await_end

T = TypeVar("T")

_TIDY_SECONDS = 15


@contextmanager
def in_background(work: Callable[[], T]) -> Iterator[Future[T]]:
    """Do `work` in a thread during the block, and interrupt it if it is unfinished when the block is left.

    Example:
        with in_background(fetch) as fetching:
            import_the_library()
            files = result_of(fetching)
    """
    future: Future[T] = Future()
    began, released = threading.Event(), threading.Event()

    def run() -> None:
        with suppress(KeyboardInterrupt):
            began.set()
            try:
                result = work()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
            released.wait()  # so that an interrupt which comes too late still finds this thread, and here

    # A daemon, since one that is waiting for another process's lock notices nothing until it has the lock.
    thread = threading.Thread(target=copy_context().run, args=(run,), name="background", daemon=True)
    thread.start()
    try:
        began.wait()
        yield future
    finally:
        if not future.done():
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(KeyboardInterrupt))
        released.set()
        thread.join(_TIDY_SECONDS)


def result_of(future: Future[T]) -> T:
    """Wait for work in the background, in a way that Ctrl-C can end, and return its result or raise its error."""
    await_end(future)
    return future.result()
