"""Reads a prepared folder's tensors into torch, each through a mapping that lasts only as long as the tensor."""

import json
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash

from neuron_loader.errors import NeuronLoaderError
from neuron_loader.store.manifest import PREPARE_AGAIN, Folder, checksum
from neuron_loader.units import MiB

_DTYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
}


@dataclass(frozen=True)
class Stored:
    path: Path
    name: str
    dtype: Any
    shape: tuple[int, ...]
    offset: int
    nbytes: int
    checksum: str

    def mapped(self) -> Any:
        """The tensor, checked. Its pages are the file's own, so the kernel can take them back at any time."""
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(), skipped + self.nbytes, access=mmap.ACCESS_COPY, offset=self.offset - skipped
            )
        data = memoryview(pages)[skipped:]
        self._require(xxhash.xxh3_64_hexdigest(data))
        return as_tensor(data, self.dtype, self.shape)

    def check(self) -> None:
        """The same check in little memory, for a tensor that is never held whole."""
        digest = xxhash.xxh3_64()
        with self.path.open("rb") as file:
            for done in range(0, self.nbytes, 4 * MiB):
                digest.update(os.pread(file.fileno(), min(4 * MiB, self.nbytes - done), self.offset + done))
        self._require(digest.hexdigest())

    def _require(self, found: str) -> None:
        if found != self.checksum:
            raise NeuronLoaderError(f"{self.path}: {self.name} does not match its checksum.", PREPARE_AGAIN)


def stored_tensors(folder: Folder, file: str) -> dict[str, Stored]:
    """What `file` holds: nothing, if the folder was made without it. The manifest vouches for the header."""
    if (record := folder.manifest.files.get(file)) is None:
        return {}
    path = folder.path / file
    with path.open("rb") as stream:
        head = stream.read(8)
        head += stream.read(min(int.from_bytes(head, "little"), 16 * MiB))
    if checksum(head) != record.checksum:
        raise NeuronLoaderError(f"{path}: its header does not match its checksum.", PREPARE_AGAIN)
    header, tensors = json.loads(head[8:]), {}
    for name, digest in record.tensors.items():
        start, end = header[name]["data_offsets"]
        dtype = getattr(torch, _DTYPES[header[name]["dtype"]])
        tensors[name] = Stored(path, name, dtype, tuple(header[name]["shape"]), len(head) + start, end - start, digest)
    return tensors


def as_tensor(buffer: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """A view that keeps `buffer` alive."""
    return torch.frombuffer(buffer, dtype=dtype).reshape(shape)
