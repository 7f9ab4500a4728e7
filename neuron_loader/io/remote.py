"""Reads remote files by ranges that are checked, retried and resumed, and remembers their headers."""

import base64
import json
import logging
import os
import random
import re
import tempfile
import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from contextvars import ContextVar
from threading import Event
from typing import Any, NamedTuple, TypeVar

from neuron_loader.errors import NeuronLoaderError
from neuron_loader.io.source import ByteSource, SourceChangedError
from neuron_loader.io.waiting import Transient, each_within, within
from neuron_loader.paths import headers_dir, key_of, mark_used
from neuron_loader.units import KiB

logger = logging.getLogger(__name__)

ATTEMPTS = 8
FIRST_DELAY = 0.25
LONGEST_DELAY = 10.0
LONGEST_RETRY_AFTER = 600.0
READ_SIZE = 256 * KiB
_FILLED_AT_ONCE = 8 * READ_SIZE
_MEMO_VERSION = 1
_saves_memos = ContextVar("saves_memos", default=True)

T = TypeVar("T")


class UnreachableError(NeuronLoaderError):
    """Every attempt at a request failed."""


class RangeIgnoredError(NeuronLoaderError):
    """The server sends a file only from its start."""


class Response(NamedTuple):
    """A server's answer to a request for a byte range."""

    content_range: str | None
    """None if the server sent the whole file."""
    content_length: int | None
    versions: Mapping[str, str]
    """ETags, by who gave them."""
    body: Iterator[bytes]
    fill: Callable[[memoryview], int] = lambda buffer: 0
    """In place of `body`, receives the next bytes straight into a buffer, and gives their count. 0 if it cannot."""


def retrying(attempt: Callable[[], T], name: str, timeout: float, attempts: int = ATTEMPTS) -> T:
    """Call `attempt` until it returns within `timeout` seconds, backing off after each Transient failure."""
    failures = 0
    while True:
        try:
            return within(timeout, attempt)
        except Transient as failure:
            failures += 1
            _back_off(failure, failures, attempts, name, Event())


def _back_off(failure: Transient, failures: int, attempts: int, name: str, cancelled: Event) -> None:
    if failures >= attempts or (failure.retry_after or 0) > LONGEST_RETRY_AFTER:
        raise UnreachableError(
            f"{name} could not be fetched in {failures} attempts: {failure}.",
            "Check the network and run the command again; it resumes.",
        ) from None
    delay = min(LONGEST_DELAY, FIRST_DELAY * 2 ** (failures - 1)) * random.uniform(0.5, 1)
    delay = max(delay, failure.retry_after or 0)
    logger.debug("%s: attempt %d of %d failed (%s); waiting %.1f s", name, failures, attempts, failure, delay)
    if cancelled.wait(delay):
        raise InterruptedError


class RemoteFile(ByteSource):
    """A file on a server. Every response must be for the range that was asked, and of the same version."""

    def __init__(self, name: str, identity: str, size: int | None, timeout: float) -> None:
        self.name, self.identity = name, identity
        self._timeout = timeout
        """The seconds that a reply's headers, or the next READ_SIZE bytes of its body, may take."""
        memo = recall(identity) or {}
        self._size: int | None = memo.get("size", size)
        self._versions: dict[str, str] = memo.get("versions", {})
        self._reads: dict[str, str] = memo.get("reads", {})
        self._learned = False

    @abstractmethod
    def request(self, first: int, last: int) -> AbstractContextManager[Response]:
        """Make one attempt at the bytes from `first` to `last`, both included."""

    @property
    def size(self) -> int:
        """Return the size, asking the server if it is not known."""

        def probe() -> None:
            with self.request(0, 0) as response:
                self._check(response, 0, 0)

        if self._size is None:
            retrying(probe, self.name, self._timeout)
        assert self._size is not None
        return self._size

    def read(self, offset: int, size: int) -> bytes:
        """Return a small range, from the memo of an earlier run if that has it."""
        if (span := f"{offset}+{size}") not in self._reads:
            self._reads[span], self._learned = base64.b64encode(super().read(offset, size)).decode(), True
        return base64.b64decode(self._reads[span])

    def remember(self) -> None:
        """Save the small ranges that were read in a memo."""
        if self._learned:
            memorise(self.identity, {"size": self._size, "versions": self._versions, "reads": self._reads})
        self._reads, self._learned = {}, False

    def stream(self, offset: int, size: int, cancelled: Event | None = None) -> Iterator[bytes]:
        """Yield these bytes, carrying on from the last one after a failure."""
        cancelled, end, failures = cancelled or Event(), offset + size, 0
        while offset < end:
            began = offset
            try:
                with closing(each_within(self._timeout, self._attempt(offset, end), cancelled)) as runs:
                    for data in runs:
                        offset += len(data)
                        yield data
                if offset < end:
                    raise Transient("the response ended early")
            except Transient as failure:
                failures = 1 if offset > began else failures + 1
                _back_off(failure, failures, ATTEMPTS, self.name, cancelled)

    def read_into(self, offset: int, buffer: memoryview, cancelled: Event | None = None) -> None:
        """Fill `buffer`, first with no copy, which halves the processor's work, and then by streaming.

        Only the caller's thread ever writes to `buffer`, so no attempt that was given up can change it later.
        """
        done, last, deadline = 0, offset + len(buffer) - 1, time.monotonic() + self._timeout
        with suppress(Transient), self.request(offset, last) as response:
            self._check(response, offset, last)
            while time.monotonic() < deadline and (count := response.fill(buffer[done : done + _FILLED_AT_ONCE])):
                done += count
        super().read_into(offset + done, buffer[done:], cancelled)

    def _attempt(self, offset: int, end: int) -> Generator[bytes, None, None]:
        with self.request(offset, end - 1) as response:
            whole_file = self._check(response, offset, end - 1)
            for data in response.body:
                if len(data) > end - offset and not whole_file:
                    raise self._changed("came with more bytes than were asked for")
                yield data[: end - offset]
                offset += len(data)
                if offset >= end and whole_file:
                    return

    def _check(self, response: Response, first: int, last: int) -> bool:
        """Check a response, and return whether its body is the whole file, which helps only from its start."""
        if response.content_range is None:
            size = response.content_length
            if first or (size is None and self._size is None):
                raise RangeIgnoredError(
                    f"The server of {self.name} ignores Range requests, so the file cannot be streamed.",
                    "Download the model first: add --keep-download for a hub model, or give a local copy.",
                )
        else:
            match = re.fullmatch(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19}|\*)", response.content_range.strip())
            if not match or int(match[1]) != first or int(match[2]) > last or (match[3] == "*" and not self._size):
                raise Transient("the server answered with another range than was asked for")
            size = None if match[3] == "*" else int(match[3])
        if self._size is None:
            self._size = size
        changed = [self._versions.setdefault(who, etag) != etag for who, etag in response.versions.items()]
        if any(changed) or size not in (None, self._size):
            raise self._changed("changed on its server while it was being read")
        return response.content_range is None

    def _changed(self, cause: str) -> SourceChangedError:
        with suppress(OSError):
            (headers_dir() / f"{key_of(self.identity)}.json").unlink()
        return SourceChangedError(self.name, cause)


@contextmanager
def saving_no_memos() -> Iterator[None]:
    """Keep `memorise` from writing to the cache inside the block. Earlier memos are still read."""
    token = _saves_memos.set(False)
    try:
        yield
    finally:
        _saves_memos.reset(token)


def memorise(identity: str, fields: Mapping[str, Any]) -> None:
    """Save a memo in the cache. It only saves time, so a cache that cannot be written is no error."""
    if not _saves_memos.get():
        return
    with suppress(OSError):
        headers_dir().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=headers_dir(), prefix=key_of(identity), delete=False) as file:
            json.dump({"format_version": _MEMO_VERSION, "checksum": key_of(fields), "facts": fields}, file)
        os.chmod(file.name, 0o644)
        os.replace(file.name, headers_dir() / f"{key_of(identity)}.json")


def recall(identity: str) -> dict[str, Any] | None:
    """Return the memo that was saved under `identity`, or None if it is absent or damaged."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        path = headers_dir() / f"{key_of(identity)}.json"
        memo = json.loads(path.read_bytes())
        if memo["format_version"] == _MEMO_VERSION and memo["checksum"] == key_of(memo["facts"]):
            mark_used(path)
            return dict(memo["facts"])
    return None
