"""A checkpoint as plain data: a config and, for each tensor, a typed window on bytes."""

import math
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from threading import Event
from typing import Any

from neuron_loader.dtypes import itemsize
from neuron_loader.errors import NeuronLoaderError
from neuron_loader.families.config import Architecture

_LICENCE = re.compile(r"(?i)([a-z]+[-_])?(licen[cs]e|copying|notice|use_policy)([-_.][\w.-]*)?")


def is_licence(name: str) -> bool:
    """Whether the file at the top of a repository that has this name holds terms of use."""
    return bool(_LICENCE.fullmatch(name)) and not name.endswith((".py", ".json", ".safetensors", ".bin"))


class SourceChangedError(NeuronLoaderError):
    """What was converted so far cannot be trusted."""

    def __init__(self, name: str, cause: str = "changed while it was being read") -> None:
        super().__init__(f"{name} {cause}.", "Run the command again once nothing is writing to the checkpoint.")


class Place(ABC):
    """Anything that serves byte ranges."""

    name: str
    """For messages. It never holds a token or a signature."""
    identity: str
    """Changes whenever the contents do."""
    path: Path | None = None
    """The file on this machine that holds these bytes, if one does."""
    scratch = 0
    """The memory that a worker needs to make these bytes, if they are computed."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    def files(self) -> tuple["Place", ...]:
        """The stored files that these bytes come from: this one, unless they are computed."""
        return (self,)

    @property
    def download_bytes(self) -> int:
        return sum(file.size for file in self.files if not file.path)

    @abstractmethod
    def stream(self, offset: int, size: int, cancelled: Event | None = None) -> Iterator[bytes]:
        """Exactly these bytes, in short runs. Setting `cancelled` ends any wait with InterruptedError."""

    def read(self, offset: int, size: int) -> bytes:
        """For headers and other small reads. Stops short at the end of the file."""
        size = min(size, self.size - offset)
        return b"".join(self.stream(offset, size)) if size > 0 else b""

    def read_into(self, offset: int, buffer: memoryview, cancelled: Event | None = None) -> None:
        """Fill `buffer` with the bytes from `offset` on."""
        for data in self.stream(offset, len(buffer), cancelled):
            buffer[: len(data)] = data
            buffer = buffer[len(data) :]

    def remember(self) -> None:  # noqa: B027
        """Keep what was read so far, which has proved sound, to save asking for it again."""

    def require_unchanged(self) -> None:  # noqa: B027
        """Raise SourceChangedError if it has changed. A remote file is checked with every response instead."""


class Repository(ABC):
    """A folder of files: on this machine, at one commit on the hub, or under an S3 prefix."""

    name: str
    names: frozenset[str]
    commit: str | None = None

    @property
    def folders(self) -> frozenset[str]:
        """Those at its top."""
        return frozenset(name.partition("/")[0] for name in self.names if "/" in name)

    @abstractmethod
    def place(self, name: str) -> Place: ...


@dataclass(slots=True)
class SourceTensor:
    """Never changed, though not declared frozen: that makes one slower to build, and a model has many."""

    name: str
    place: Place
    offset: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements. Only a `.bin` file can have any but `row_major(shape)`."""

    def __hash__(self) -> int:
        """The name nearly always tells tensors apart, and hashing every field shows in a large model's schedule."""
        return hash(self.name)

    @property
    def nbytes(self) -> int:
        return _nbytes(self.dtype, self.shape)

    @property
    def extent(self) -> int:
        """Bytes from the first element to the end of the last."""
        return _extent(self.dtype, self.shape, self.strides)

    @property
    def T(self) -> "SourceTensor":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def rows(self, rows: range) -> "SourceTensor":
        offset = self.offset + rows.start * self.strides[0] * itemsize(self.dtype)
        return SourceTensor(self.name, self.place, offset, self.dtype, (len(rows), *self.shape[1:]), self.strides)


# A model has tens of thousands of tensors, and a handful of shapes.
@lru_cache
def _nbytes(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * itemsize(dtype)


@lru_cache
def _extent(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    last = sum(map(operator.mul, shape, strides)) - sum(strides)
    return 0 if 0 in shape else (last + 1) * itemsize(dtype)


@lru_cache
def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Checkpoint:
    name: str
    commit: str | None
    config: dict[str, Any]
    """config.json in transformers 4's spellings, with defaults filled in."""
    tensors: Mapping[str, SourceTensor]
    companions: Mapping[str, Place]
    """The tokenizer, chat template, generation config and licence, by file name."""
    recipe: tuple[Any, ...] = ()
    """The settings by which tensors are computed from the files, as JSON data. Empty if none is."""
    base: Mapping[str, str | None] | None = None
    """Where `name` is an adapter's, the `model` that it is merged into and that model's `commit`."""
    tokenizer: Mapping[str, str | None] | None = None
    """Where the tokenizer comes from elsewhere, that `model` and its `commit`."""
    draft: "Checkpoint | None" = None
    """The model that proposes tokens for this one, in speculative decoding."""

    @cached_property
    def architecture(self) -> Architecture:
        return Architecture.of(self.config, f"{self.name}/config.json")

    @cached_property
    def places(self) -> list[Place]:
        """The files that hold tensors."""
        places = dict.fromkeys([tensor.place for tensor in self.tensors.values()])
        own = (file for place in places for file in place.files)
        return list(dict.fromkeys([*own, *(self.draft.places if self.draft else ())]))

    @property
    def download_bytes(self) -> int:
        """The size of the weights that are not on this machine."""
        return sum(place.download_bytes for place in self.places)

    @property
    def is_spooled(self) -> bool:
        """Whether any weights cannot be mapped where they lie: they are remote, or inside an archive."""
        return not all(place.path for place in self.places)

    @property
    def identity(self) -> list[Any]:
        """JSON data that changes whenever the checkpoint does. A licence is no reason to prepare it again."""
        companions = (place for name, place in self.companions.items() if not is_licence(name))
        files = sorted(place.identity for place in (*self.places, *companions))
        return [self.config, files, *self.recipe, *([self.draft.identity] if self.draft else ())]
