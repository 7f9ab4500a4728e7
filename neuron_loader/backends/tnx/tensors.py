"""Reads a prepared folder's tensors into torch, each through a mapping that lasts only as long as the tensor."""

import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash

from neuron_loader.checkpoint.local import LocalFile
from neuron_loader.checkpoint.safetensors_file import read_safetensors
from neuron_loader.dtypes import NUMPY
from neuron_loader.errors import NeuronLoaderError
from neuron_loader.store.manifest import PREPARE_AGAIN, Folder, checksum, hash_range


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
        self._require(hash_range(self.path, self.offset, self.nbytes).hexdigest())

    def _require(self, found: str) -> None:
        if found != self.checksum:
            raise NeuronLoaderError(f"{self.path}: {self.name} does not match its checksum.", PREPARE_AGAIN)


def stored_tensors(folder: Folder, file: str) -> dict[str, Stored]:
    path, record = folder.path / file, folder.manifest.files[file]
    place = LocalFile(path)
    tensors = read_safetensors(place)
    if checksum(place.read(0, min(tensor.offset for tensor in tensors.values()))) != record.checksum:
        raise NeuronLoaderError(f"{path}: its header does not match its checksum.", PREPARE_AGAIN)
    return {
        name: Stored(path, name, getattr(torch, NUMPY[t.dtype].name), t.shape, t.offset, t.nbytes, record.tensors[name])
        for name, t in tensors.items()
    }


def as_tensor(buffer: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """A view that keeps `buffer` alive."""
    return torch.frombuffer(buffer, dtype=dtype).reshape(shape)
