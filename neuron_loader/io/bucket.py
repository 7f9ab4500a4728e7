"""Lists, writes and removes the objects under a prefix in S3. Ctrl-C ends any wait."""

import io
import logging
import math
import mmap
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from threading import Event
from typing import Any, TypeVar

from neuron_loader.errors import InputError, NeuronLoaderError
from neuron_loader.events import Progress
from neuron_loader.io import s3
from neuron_loader.io.objects import Append, Create
from neuron_loader.io.prefetch import CONNECTIONS
from neuron_loader.io.remote import retrying
from neuron_loader.io.source import ByteSource
from neuron_loader.io.waiting import POLL_INTERVAL, DaemonPool, await_end
from neuron_loader.units import KiB, MiB, round_up

logger = logging.getLogger(__name__)

PART = 8 * MiB
_MOST_PARTS = 10_000
_SMALL = MiB
_PARTS_IN_FLIGHT = 4
_READ_AT_ONCE = 256 * KiB
_ATTEMPTS = 2  # boto3 makes several of its own in each
_IF_ABSENT = {"IfNoneMatch": "*"}

T = TypeVar("T")


def part_size(object_size: int) -> int:
    """Return the size of each part but the last of an object that is uploaded in parts."""
    return max(PART, round_up(object_size // _MOST_PARTS + 1, MiB))


def parts_touched(object_size: int, offset: int, size: int) -> Iterator[tuple[int, range, int]]:
    """Yield, for each part that a byte range touches, its number, the bytes of the range in it, and its size."""
    if not size:
        return
    step = part_size(object_size)
    for start in range(offset - offset % step, offset + size, step):
        inside = range(max(start, offset), min(start + step, offset + size))
        yield start // step + 1, inside, min(step, object_size - start)


@dataclass
class Upload:
    """A multipart upload. Nobody sees its object until it is completed."""

    name: str
    size: int
    id: str | None
    """None once the object exists."""
    sent: dict[int, str] = field(default_factory=dict)
    """The ETag of each part that S3 has."""

    def has(self, offset: int, size: int) -> bool:
        """Return whether S3 has these bytes already."""
        return self.id is None or all(number in self.sent for number, _, _ in parts_touched(self.size, offset, size))


class Bucket:
    """An `ObjectStore` under a prefix in S3, with conditional writes and multipart uploads besides."""

    def __init__(self, url: str, progress: Progress | None) -> None:
        self._bucket, prefix = s3.split_url(url)
        self._prefix = prefix and f"{prefix}/"
        self.url, self._client = url.rstrip("/"), s3.client_for(url, progress)

    def files(self, folder: str, limit: int | None = None) -> dict[str, ByteSource]:
        """Return the objects under `folder`, or the first `limit` of them."""
        return {
            item["Key"].removeprefix(self._prefix): s3.S3Object(self._client, self._bucket, item)
            for item in self._list("list_objects_v2", "Contents", folder, limit)
        }

    def size(self, name: str) -> int | None:
        """Return the size of an object, or None if it is absent.

        It asks for one byte: a directory bucket will not list a whole key, and a refused HEAD gives no reason.
        """

        def ask() -> int | None:
            try:
                reply = self._client.get_object(**self._object(name), Range="bytes=0-0")
            except self._client.exceptions.ClientError as error:
                if s3.status_of(error) not in (404, 416):
                    raise
                return 0 if s3.status_of(error) == 416 else None
            reply["Body"].close()
            return int(reply.get("ContentRange", "").rpartition("/")[2] or reply["ContentLength"])

        return self._retrying(ask)

    def put(self, name: str, chunks: Iterable[bytes], size: int, *, overwrite: bool = True) -> bool:
        """Write an object, and return whether S3 took it. Without `overwrite`, one that exists is left as it is."""
        if size <= _SMALL:
            put = partial(self._client.put_object, **self._object(name), Body=b"".join(chunks))
            return self._write(put, overwrite, s3.TIMEOUT)
        upload = self.begin_upload(name, size)
        with DaemonPool(_PARTS_IN_FLIGHT) as pool:
            parts = PartWriter(self, pool, _PARTS_IN_FLIGHT)
            append = parts.appender(upload)
            for data in chunks:
                append(memoryview(data))
            parts.drain()
        return self.complete_upload(upload, overwrite=overwrite)

    @contextmanager
    def writing(self, memory: int) -> Iterator[Create]:
        """Write objects over as many connections as `memory` has parts for, which stay busy from one to the next."""
        in_flight = max(1, min(CONNECTIONS, memory // PART))
        uploads: list[Upload] = []

        @contextmanager
        def create(name: str, size: int) -> Iterator[Append]:
            if size > _SMALL:
                uploads.append(self.begin_upload(name, size))
                yield parts.appender(uploads[-1])
            else:
                yield (small := bytearray()).extend
                parts.start(partial(self.put, name, [bytes(small)], size), Event())

        with DaemonPool(in_flight) as pool:
            parts = PartWriter(self, pool, in_flight)
            try:
                yield create
                parts.drain()
                for upload in uploads:
                    parts.start(partial(self.complete_upload, upload, overwrite=True), Event())
                parts.drain()
            except Exception:
                parts.settle()  # or an object could arrive after our caller has cleared up
                raise

    def remove(self, name: str) -> None:
        """Remove an object, if it is there."""
        self._request("delete_object", name)

    def clear(self, folder: str, names: Iterable[str]) -> None:
        """Remove these objects of a folder, and abort every upload into it."""
        for name in names:
            self.remove(f"{folder}/{name}")
        self.abort_uploads(f"{folder}/", lambda name: True)

    def begin_upload(self, name: str, size: int) -> Upload:
        """Start a multipart upload."""
        return Upload(name, size, self._request("create_multipart_upload", name)["UploadId"])

    def resume_upload(self, name: str, size: int, upload_id: str) -> Upload | None:
        """Return an earlier upload with the parts that S3 has of it, or None if it was completed or aborted."""
        pages = self._client.get_paginator("list_parts").paginate(**self._object(name), UploadId=upload_id)
        with suppress(s3.NotFoundError):
            parts = self._retrying(lambda: [part for page in pages for part in page.get("Parts", ())])
            return Upload(name, size, upload_id, {part["PartNumber"]: part["ETag"] for part in parts})
        return None

    def send_part(self, upload: Upload, number: int, data: memoryview) -> None:
        """Send one part. On a slow link many parts share the rate, so only the socket has a timeout."""
        if not (upload_id := upload.id):
            return
        send = partial(self._client.upload_part, **self._object(upload.name), UploadId=upload_id, PartNumber=number)
        try:
            upload.sent[number] = self._retrying(lambda: send(Body=_Reader(data)), math.inf)["ETag"]
        except NeuronLoaderError as error:
            self._require_completed(upload, error)

    def complete_upload(self, upload: Upload, *, overwrite: bool) -> bool:
        """Make the object exist, and return whether it is known to be this upload's."""
        assert upload.has(0, upload.size), f"{upload.name} has a gap"
        if not upload.id:
            return False
        complete = partial(self._client.complete_multipart_upload, **self._object(upload.name), UploadId=upload.id)
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in sorted(upload.sent.items())]
        try:  # S3 may take minutes over it
            is_ours = self._write(partial(complete, MultipartUpload={"Parts": parts}), overwrite, math.inf)
        except NeuronLoaderError as error:
            # Under KMS, a part that a second writer has sent again has a new ETag.
            latest = self.resume_upload(upload.name, upload.size, upload.id) if "InvalidPart" in error.message else None
            if latest and latest.sent != upload.sent:
                return self.complete_upload(latest, overwrite=overwrite)
            self._require_completed(upload, error)
            return False
        if not is_ours:
            self.abort_upload(upload)
        return is_ours

    def abort_upload(self, upload: Upload) -> None:
        """Abort an upload that is still open, if our permissions reach that far."""
        if upload.id:
            self._abort(upload.name, upload.id)

    def abort_uploads(self, folder: str, is_ours: Callable[[str], bool]) -> None:
        """Abort the unfinished uploads under `folder` whose names are ours, if our permissions reach that far."""
        with suppress(InputError):
            for upload in self._list("list_multipart_uploads", "Uploads", folder):
                if is_ours(name := upload["Key"].removeprefix(self._prefix)):
                    self._abort(name, upload["UploadId"])

    def _abort(self, name: str, upload_id: str) -> None:
        with suppress(InputError):  # it is gone already, or we lack the permission
            self._request("abort_multipart_upload", name, UploadId=upload_id)

    def _require_completed(self, upload: Upload, error: NeuronLoaderError) -> None:
        """Raise `error` unless the object is whole: our own reply may have been lost, or a second writer was first."""
        with suppress(NeuronLoaderError):
            if self.size(upload.name) == upload.size:
                logger.debug("%s/%s is whole already", self.url, upload.name)
                upload.id = None
                return
        if isinstance(error, s3.NotFoundError):
            raise NeuronLoaderError(
                f"The upload of {self.url}/{upload.name} was aborted, by another process or by a rule of the bucket.",
                "Run the command again.",
            ) from error
        raise error

    def _write(self, request: Callable[..., object], overwrite: bool, timeout: float) -> bool:
        def attempt() -> bool:
            try:
                request(**({} if overwrite else _IF_ABSENT))
            except self._client.exceptions.ClientError as error:
                if s3.status_of(error) != 412:
                    raise
                return False
            return True

        return self._retrying(attempt, timeout)

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    def _list(self, operation: str, field: str, folder: str, limit: int | None = None) -> list[dict[str, Any]]:
        pages = self._client.get_paginator(operation).paginate(Bucket=self._bucket, Prefix=self._prefix + folder)
        return self._retrying(lambda: [*islice((item for page in pages for item in page.get(field, ())), limit)])

    def _request(self, operation: str, name: str, **fields: Any) -> Any:
        return self._retrying(partial(getattr(self._client, operation), **self._object(name), **fields))

    def _retrying(self, request: Callable[[], T], timeout: float | None = None) -> T:
        with s3.explaining_s3_errors(self.url):
            return retrying(s3.raising_transient()(request), self.url, timeout or s3.TIMEOUT, _ATTEMPTS)


class PartWriter:
    """Gathers bytes that come in any order into parts, and sends each part when it is full.

    Every byte must be written once, by one thread at a time. Only the parts that S3 does not have yet are held.
    """

    def __init__(self, bucket: Bucket, pool: DaemonPool, in_flight: int) -> None:
        self._bucket, self._pool, self._in_flight = bucket, pool, in_flight
        self._filling: dict[tuple[str, int], tuple[memoryview, int]] = {}
        self._sending: set[Future[object]] = set()

    def write(self, upload: Upload, offset: int, data: memoryview, cancelled: Event) -> None:
        """Copy `data` into its parts, and wait while too many are in flight."""
        for number, inside, size in parts_touched(upload.size, offset, len(data)):
            key = upload.name, number
            part, filled = self._filling.pop(key, (None, 0))
            if upload.has(inside.start, len(inside)):
                continue
            # A private mapping takes memory only where it has been written to, and gives all of it back.
            part = part or memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
            start = inside.start % part_size(upload.size)
            part[start : start + len(inside)] = data[inside.start - offset : inside.stop - offset]
            if filled + len(inside) < size:
                self._filling[key] = part, filled + len(inside)
            else:
                self.start(partial(self._send, upload, number, part), cancelled)

    def appender(self, upload: Upload) -> Append:
        """Return a function that takes an upload's bytes in order. A run that is just one part is sent with no copy."""
        offset, step = 0, part_size(upload.size)

        def append(data: memoryview) -> None:
            nonlocal offset
            if data and offset % step == 0 and len(data) == min(step, upload.size - offset):
                self.start(partial(self._send, upload, offset // step + 1, data[:]), Event())
            else:
                self.write(upload, offset, data, Event())
            offset += len(data)

        return append

    def start(self, request: Callable[[], object], cancelled: Event) -> None:
        """Start a request, once few enough are in flight."""
        self._wait_until(self._in_flight - 1, cancelled)
        self._sending.add(self._pool.submit(request))

    def drain(self) -> None:
        """Wait until S3 has every part that was full, and every other request has succeeded."""
        self._wait_until(0, Event())

    def settle(self) -> None:
        """Wait until no request is in flight, whatever becomes of them."""
        for request in self._sending:
            await_end(request)

    def _wait_until(self, most: int, cancelled: Event) -> None:
        while len(self._sending) > most:
            if cancelled.is_set():
                raise InterruptedError
            done, self._sending = wait(self._sending, POLL_INTERVAL, "FIRST_COMPLETED")
            for future in done:
                future.result()

    def _send(self, upload: Upload, number: int, part: memoryview) -> None:
        self._bucket.send_part(upload, number, part)
        part.release()  # boto3's objects refer to one another, and would keep it until they are collected


class _Reader(io.RawIOBase):
    """A file over a buffer, which BytesIO would copy."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def read(self, size: int = -1, /) -> Any:
        """Return a view, since boto3 reads a part up to three times.

        It is short, since over TLS boto3 copies it, and malloc would keep a large buffer for each thread.
        """
        data = self._data[self._position :][: None if size < 0 else min(size, _READ_AT_ONCE)]
        self._position += len(data)
        return data
