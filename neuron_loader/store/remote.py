"""The places that `cache push` and `cache pull` copy to and from: a directory, or a prefix in S3."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

from neuron_loader.checkpoint import s3
from neuron_loader.errors import InputError, NeuronLoaderError
from neuron_loader.paths import cache_root
from neuron_loader.units import MiB


class Reader(Protocol):
    def read(self, size: int = -1, /) -> bytes: ...


class Writer(Protocol):
    def write(self, data: bytes, /) -> int: ...


class Remote(Protocol):
    """Named blobs, each of which appears whole or not at all. `get` raises FileNotFoundError for an absent one."""

    url: str

    def names(self, folder: str) -> list[str]: ...
    def get(self, name: str, sink: Writer) -> None: ...
    def put(self, name: str, source: Reader, size: int) -> None: ...


def open_remote(url: str) -> Remote:
    if url.startswith("s3://"):
        return _Bucket(url)
    path = Path(url.removeprefix("file://")).expanduser().absolute()
    if not url or "://" in url.removeprefix("file://") or path.is_file():
        raise InputError(f"{url!r} is not a store.", "Give a directory, or s3://bucket/prefix.")
    if path.resolve() == cache_root().resolve():
        raise InputError(f"{url} is the cache itself.", "Give another directory, or s3://bucket/prefix.")
    return _Directory(path)


class FlushingFile:
    """Writes a file durably, without letting its pages pile up against a container's memory limit."""

    _WINDOW = 64 * MiB

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("wb")
        self._unflushed = 0

    def write(self, data: bytes, /) -> int:
        self._unflushed += self._file.write(data)
        if self._unflushed >= self._WINDOW:
            self._flush()
        return len(data)

    def close(self) -> None:
        with self._file:
            self._flush()

    def _flush(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._unflushed = 0


class _Directory:
    def __init__(self, root: Path) -> None:
        self.url, self._root = str(root), root

    def names(self, folder: str) -> list[str]:
        return [path.relative_to(self._root).as_posix() for path in (self._root / folder).rglob("*") if path.is_file()]

    def get(self, name: str, sink: Writer) -> None:
        with (self._root / name).open("rb") as source:
            shutil.copyfileobj(source, sink, MiB)

    def put(self, name: str, source: Reader, size: int) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".incoming-", dir=self._root) as scratch:
            with closing(FlushingFile(Path(scratch, "file"))) as sink:
                shutil.copyfileobj(source, sink, MiB)
            (self._root / name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, "file").replace(self._root / name)


class _Bucket:
    _PARTS_IN_FLIGHT = 4

    def __init__(self, url: str) -> None:
        self.url, self._client = url.rstrip("/"), s3.client()
        self._bucket, prefix = s3.split_url(url)
        self._prefix = prefix and f"{prefix}/"

    def names(self, folder: str) -> list[str]:
        with self._explaining(folder):
            pages = self._client.get_paginator("list_objects_v2")
            found = pages.paginate(Bucket=self._bucket, Prefix=f"{self._prefix}{folder}/")
            return [item["Key"].removeprefix(self._prefix) for page in found for item in page.get("Contents", ())]

    def get(self, name: str, sink: Writer) -> None:
        with self._explaining(name):
            self._client.download_fileobj(self._bucket, self._prefix + name, sink, Config=self._transfer_config())

    def put(self, name: str, source: Reader, size: int) -> None:
        with self._explaining(name):
            self._client.upload_fileobj(source, self._bucket, self._prefix + name, Config=self._transfer_config(size))

    def _transfer_config(self, size: int = 0) -> object:
        """Neither end can seek, so boto3 moves the parts in order and holds only so many."""
        from boto3.s3.transfer import TransferConfig

        part = max(8 * MiB, size // 9000)  # S3 takes 10,000 parts
        config = TransferConfig(multipart_chunksize=part, max_concurrency=self._PARTS_IN_FLIGHT, max_io_queue=16)
        config.max_in_memory_upload_chunks = config.max_in_memory_download_chunks = self._PARTS_IN_FLIGHT
        return config

    @contextmanager
    def _explaining(self, name: str) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import ClientError

        with s3.explaining_s3_errors(self.url):
            try:
                yield
            except ClientError as error:
                if error.response.get("Error", {}).get("Code") in ("404", "NoSuchKey"):
                    raise FileNotFoundError(errno.ENOENT, "No such object", f"{self.url}/{name}") from error
                raise
            except Boto3Error as error:
                raise NeuronLoaderError(f"{self.url}/{name}: {error}.", "Run the command again.") from error
