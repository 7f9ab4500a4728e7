"""A store under a prefix in S3. Every wait has a deadline, and is done by threads that Ctrl-C can leave behind."""

import errno
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from neuron_loader.checkpoint import s3
from neuron_loader.checkpoint.remote import retrying
from neuron_loader.checkpoint.waiting import DaemonPool
from neuron_loader.errors import InputError, NeuronLoaderError
from neuron_loader.events import Progress
from neuron_loader.store.remote import Blob, OnBytes, Readable, Writable
from neuron_loader.units import MiB

_PARTS_IN_FLIGHT = 4
_ATTEMPTS = 2  # boto3 makes several of its own in each


class Bucket:
    def __init__(self, url: str, progress: Progress | None) -> None:
        self._bucket, prefix = s3.split_url(url)
        self._prefix = prefix and f"{prefix}/"
        self.url, self._client = url.rstrip("/"), s3.client_for(url, progress)

    def blobs(self, prefix: str) -> dict[str, Blob]:
        return {
            item["Key"].removeprefix(self._prefix): Blob(item["Size"], item["LastModified"].timestamp())
            for item in self._listed("list_objects_v2", "Contents", prefix)
        }

    def get(self, name: str, sink: Writable, on_bytes: OnBytes) -> None:
        self._transfer(name, 0, on_bytes, "download", sink)

    def put(self, name: str, source: Readable, size: int, on_bytes: OnBytes) -> None:
        self._transfer(name, size, on_bytes, "upload", source)

    def remove(self, name: str) -> None:
        self._ask(name, lambda: self._client.delete_object(Bucket=self._bucket, Key=self._prefix + name))

    def clear(self, folder: str, names: Iterable[str]) -> None:
        for name in names:
            self.remove(f"{folder}/{name}")
        with suppress(InputError):  # these take permissions of their own
            for upload in self._listed("list_multipart_uploads", "Uploads", f"{folder}/"):
                which = {"Bucket": self._bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                self._ask(folder, partial(self._client.abort_multipart_upload, **which))

    def _listed(self, operation: str, field: str, prefix: str) -> list[dict[str, Any]]:
        pages = self._client.get_paginator(operation).paginate(Bucket=self._bucket, Prefix=self._prefix + prefix)
        return list(self._ask(prefix, lambda: [item for page in pages for item in page.get(field, ())]))

    def _ask(self, name: str, request: Callable[[], Any]) -> Any:
        with self._explaining(name):
            return retrying(request, self.url, s3.PATIENCE, _ATTEMPTS)

    def _transfer(self, name: str, size: int, on_bytes: OnBytes, way: str, file: Readable | Writable) -> None:
        """Neither end can seek, so boto3 moves the parts in order and holds only so many."""
        from s3transfer.manager import TransferConfig, TransferManager

        config = TransferConfig(
            multipart_chunksize=max(8 * MiB, size // 9000),  # S3 takes 10,000 parts
            max_request_concurrency=_PARTS_IN_FLIGHT,
            max_submission_concurrency=1,
            max_io_queue_size=16,
            max_in_memory_upload_chunks=_PARTS_IN_FLIGHT,
            max_in_memory_download_chunks=_PARTS_IN_FLIGHT,
        )
        pulse, patience = _Pulse(), s3.PATIENCE * _ATTEMPTS
        with self._explaining(name), ExitStack() as held:
            manager = TransferManager(
                self._client, config, executor_cls=lambda max_workers: held.enter_context(DaemonPool(max_workers))
            )
            future = getattr(manager, way)(
                bucket=self._bucket, key=self._prefix + name, fileobj=file, subscribers=[pulse]
            )
            held.callback(future.cancel)
            try:
                while (count := pulse.counts.get(timeout=patience)) is not None:
                    on_bytes(count)
            except Empty:
                raise NeuronLoaderError(
                    f"{self.url}/{name}: next to nothing moved in {patience:g} seconds.",
                    "Check the network, then run the command again.",
                ) from None
            future.result()

    @contextmanager
    def _explaining(self, name: str) -> Iterator[None]:
        from botocore.exceptions import ClientError
        from s3transfer.exceptions import RetriesExceededError

        with s3.explaining_s3_errors(self.url):
            try:
                yield
            except ClientError as error:
                if error.response.get("Error", {}).get("Code") in ("404", "NoSuchKey"):
                    raise FileNotFoundError(errno.ENOENT, "No such object", f"{self.url}/{name}") from error
                raise
            except RetriesExceededError as error:
                raise NeuronLoaderError(f"{self.url}/{name}: {error}.", "Run the command again.") from error


class _Pulse:
    """What boto3 calls as a transfer goes on, which is for every 256 KiB, and when it ends."""

    def __init__(self) -> None:
        self.counts: SimpleQueue[int | None] = SimpleQueue()

    def on_progress(self, bytes_transferred: int, **_: object) -> None:
        self.counts.put(bytes_transferred)

    def on_done(self, **_: object) -> None:
        self.counts.put(None)
