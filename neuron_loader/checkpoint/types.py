"""A checkpoint as plain data: a config and, for each tensor, a typed window on bytes."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from neuron_loader.dtypes import itemsize
from neuron_loader.families.config import Architecture
from neuron_loader.io.source import ByteSource, is_licence


@dataclass(slots=True)
class SourceTensor:
    """Where a tensor's bytes lie, and how to read them.

    It is never changed, though not declared frozen: that makes one slower to build, and a model has many.
    """

    name: str
    source: ByteSource
    offset: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements. Only a `.bin` file can have any but `row_major(shape)`."""

    def __hash__(self) -> int:
        """Hash the name alone: it nearly always tells tensors apart, and hashing more slows a large schedule."""
        return hash(self.name)

    @property
    def nbytes(self) -> int:
        """The size of its elements."""
        return _nbytes(self.dtype, self.shape)

    @property
    def extent(self) -> int:
        """The bytes from the first element to the end of the last."""
        return _extent(self.dtype, self.shape, self.strides)

    @property
    def T(self) -> "SourceTensor":
        """The transposed view of the same bytes."""
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def rows(self, rows: range) -> "SourceTensor":
        """Return a view of some rows."""
        offset = self.offset + rows.start * self.strides[0] * itemsize(self.dtype)
        return SourceTensor(self.name, self.source, offset, self.dtype, (len(rows), *self.shape[1:]), self.strides)

    def matrix(self, index: int) -> "SourceTensor":
        """Return a view of one of the matrices in a tensor of three axes."""
        return replace(self.rows(range(index, index + 1)), shape=self.shape[1:], strides=self.strides[1:])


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
    """Return the strides, in elements, of a tensor that is stored row by row."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Checkpoint:
    """A model's config, and where each of its tensors and auxiliary files lies. It holds no weights.

    checkpoint = open_checkpoint("meta-llama/Meta-Llama-3-8B")
    checkpoint.architecture.kv_heads  # 8
    checkpoint.tensors["lm_head.weight"].shape  # (128256, 4096)
    """

    name: str
    commit: str | None
    config: dict[str, Any]
    """config.json in transformers 4's spellings, with defaults filled in."""
    tensors: Mapping[str, SourceTensor]
    auxiliary_files: Mapping[str, ByteSource]
    """The tokenizer, chat template, generation config and licence, by file name."""
    recipe: tuple[Any, ...] = ()
    """The settings by which tensors are computed from the files, as JSON data. Empty if none is."""
    base: Mapping[str, str | None] | None = None
    """Where `name` is an adapter's, the `model` that it is merged into and that model's `commit`."""
    tokenizer: Mapping[str, str | None] | None = None
    """Where the tokenizer comes from elsewhere, that `model` and its `commit`."""
    draft: "Checkpoint | None" = None
    """The model that proposes tokens for this one, in speculative decoding."""
    overrides: Mapping[str, Any] | None = None
    """The fields that the user put in place of those in config.json. `config` has them already."""
    is_text_part: bool = False
    """Whether it was taken out of a model that also takes images."""

    @cached_property
    def architecture(self) -> Architecture:
        """The validated sizes in the config."""
        return Architecture.of(self.config, f"{self.name}/config.json")

    @cached_property
    def sources(self) -> list[ByteSource]:
        """The files that hold tensors."""
        sources = dict.fromkeys([tensor.source for tensor in self.tensors.values()])
        own = (file for source in sources for file in source.files)
        return list(dict.fromkeys([*own, *(self.draft.sources if self.draft else ())]))

    @property
    def download_bytes(self) -> int:
        """The size of the weights that are not on this machine."""
        return sum(source.download_bytes for source in self.sources)

    @property
    def is_spooled(self) -> bool:
        """Whether any weights cannot be mapped where they lie: they are remote, or inside an archive."""
        return not all(source.path for source in self.sources)

    @property
    def identity(self) -> list[Any]:
        """JSON data that changes whenever the checkpoint does. A licence is no reason to prepare it again."""
        auxiliary = (source for name, source in self.auxiliary_files.items() if not is_licence(name))
        files = sorted(source.identity for source in (*self.sources, *auxiliary))
        return [self.config, files, *self.recipe, *([self.draft.identity] if self.draft else ())]
