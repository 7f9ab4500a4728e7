"""The Plan: every output tensor and what fills it, known before any weight is read, and the proof that it is whole.

A mistaken cut would write zeros in place of weights, and the model would still run.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from neuron_loader.checkpoint.types import SourceTensor
from neuron_loader.dtypes import itemsize
from neuron_loader.families.disguise import for_config_json
from neuron_loader.io.source import ByteSource
from neuron_loader.plans.matrix import Block, PlanError, Scales, Split
from neuron_loader.units import round_up

TILE = 128
HOST_EMBEDDING = "host_embedding.safetensors"
_HEADER_ALIGNMENT = 4096  # so that tensors start on disk blocks


@dataclass(frozen=True, eq=False)
class Output:
    """One tensor for each of `ranks`. `{rank}` stands for the rank in its file name or its key."""

    file: str
    key: str
    dtype: str
    shape: tuple[int, ...]
    split: Split
    ranks: Sequence[int]
    tiled: bool = False
    """Stored as out[a, n, k, b] = split[TILE * k + a, TILE * n + b]."""

    @cached_property
    def nbytes(self) -> int:
        """The size of one rank's tensor."""
        return math.prod(self.shape) * itemsize(self.dtype)

    @cached_property
    def tensors(self) -> tuple[SourceTensor, ...]:
        """The source tensors whose bytes it reads."""
        return tuple(self.split.tensors)

    @cached_property
    def scales(self) -> tuple[Scales, ...]:
        """The scales that must be measured before it can be made."""
        return tuple(self.split.scales)

    @property
    def files(self) -> set[str]:
        """The names of the files that it goes to."""
        return {Shard(self, rank).file for rank in self.ranks}

    @property
    def rows(self) -> int:
        """The stored tensor is this many equal runs of bytes, and can be made a few runs at a time."""
        return TILE if self.tiled else self.split.height

    @property
    def row_bytes(self) -> int:
        """The size of one of its `rows`."""
        return self.nbytes // self.rows


class Shard(NamedTuple):
    """One rank's tensor."""

    output: Output
    rank: int

    @property
    def file(self) -> str:
        """The name of the file that holds it."""
        return self.output.file.replace("{rank}", str(self.rank))

    @property
    def key(self) -> str:
        """Its name in that file."""
        return self.output.key.replace("{rank}", str(self.rank))


class FileLayout(NamedTuple):
    """Each file's header and size, and where every shard lies."""

    headers: dict[str, bytes]
    sizes: dict[str, int]
    starts: dict[Shard, int]
    """Each shard's offset in its file."""


@dataclass(frozen=True)
class Plan:
    """Every tensor of a prepared folder, and the source bytes that fill it.

    plan = make_plan(open_checkpoint("./model"), settings)
    for name, shards in plan.files.items():
        print(name, [(shard.key, shard.output.shape) for shard in shards])
    """

    outputs: tuple[Output, ...]
    """In the order of work, which keeps the uses of a source tensor together."""
    config: Mapping[str, Any]
    """The model's config, as the prepared folder has it."""
    warnings: tuple[str, ...] = ()
    taken: tuple[SourceTensor, ...] = ()
    """The source tensors that the outputs must hold, every element of them."""

    @property
    def nbytes(self) -> int:
        """The size of all its tensors."""
        return sum(output.nbytes * len(output.ranks) for output in self.outputs)

    @property
    def config_json(self) -> bytes:
        """The bytes of the folder's config.json."""
        return json.dumps(for_config_json(self.config), indent=2, sort_keys=True).encode() + b"\n"

    @property
    def host_bytes(self) -> int:
        """What stays in host memory while the model is served."""
        return sum(output.nbytes for output in self.outputs if output.file == HOST_EMBEDDING)

    @property
    def device_bytes_per_rank(self) -> int:
        """The size of the weights on each NeuronCore."""
        return sum(output.nbytes for output in self.outputs) - self.host_bytes

    @property
    def largest_upload(self) -> int:
        """An upload takes every rank's share of a tensor at once."""
        return max(output.nbytes * len(output.ranks) for output in self.outputs if output.file != HOST_EMBEDDING)

    @cached_property
    def files(self) -> dict[str, list[Shard]]:
        """Each file's tensors in stored order: wider elements first, which keeps every one aligned."""
        files: dict[str, list[Shard]] = {}
        for output in sorted(self.outputs, key=lambda output: -itemsize(output.dtype)):
            for rank in output.ranks:
                shard = Shard(output, rank)
                files.setdefault(shard.file, []).append(shard)
        return files

    def headers(self) -> dict[str, bytes]:
        """Return each file's header. Ranks whose files name their tensors alike share one."""
        made: dict[tuple[tuple[Output, str], ...], bytes] = {}
        headers = {}
        for name, shards in self.files.items():
            contents = tuple([(shard.output, shard.key) for shard in shards])
            headers[name] = made[contents] = made.get(contents) or header(shards)
        return headers

    def file_layout(self) -> FileLayout:
        """Work out the size of every file and the offset of every shard."""
        layout = FileLayout(self.headers(), {}, {})
        for name, shards in self.files.items():
            edges = _edges(shards, len(layout.headers[name]))
            layout.sizes[name] = edges.pop()
            layout.starts.update(zip(shards, edges, strict=True))
        return layout


def header(shards: Sequence[Shard]) -> bytes:
    """Return all that comes before the first tensor of a safetensors file."""
    entries = {
        shard.key: {"dtype": shard.output.dtype, "shape": shard.output.shape, "data_offsets": offsets}
        for shard, offsets in zip(shards, pairwise(_edges(shards, 0)), strict=True)
    }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = text.ljust(round_up(8 + len(text), _HEADER_ALIGNMENT) - 8)
    return len(text).to_bytes(8, "little") + text


def _edges(shards: Sequence[Shard], start: int) -> list[int]:
    """Return where each begins, and then where the last ends."""
    return list(accumulate([shard.output.nbytes for shard in shards], initial=start))


def require_valid(plan: Plan, tp: int) -> None:
    """Require that no name is written twice, and that `tp` ranks hold every element of each tensor that was taken."""
    shards = (Shard(output, 0) for output in plan.outputs)
    for (file, key), count in Counter((shard.file, shard.key) for shard in shards).items():
        if count > 1:
            raise PlanError(f"writes {key} to {file} {count} times")

    placed: dict[tuple[ByteSource, str], list[Block]] = defaultdict(list)  # a draft has the same names
    for output in plan.outputs:
        for block in output.split.blocks_of_all(tp):
            if tensor := block.tensor:
                if block.rows.stop > tensor.shape[0] or block.columns.stop > tensor.shape[1]:
                    raise PlanError(f"reads past the end of tensor {tensor.name}")
                placed[tensor.source, tensor.name].append(block)
    for tensor in plan.taken:
        size = math.prod(tensor.shape)
        if missing := size - _area(placed[tensor.source, tensor.name]):
            raise PlanError(f"leaves out {missing} of the {size} elements of tensor {tensor.name}")


def _area(blocks: Sequence[Block]) -> int:
    """Of their union, strip by strip of columns."""
    if len(blocks) == 1:
        return len(blocks[0].rows) * len(blocks[0].columns)
    edges = sorted({edge for block in blocks for edge in (block.columns.start, block.columns.stop)})
    from_the_top, area = sorted(blocks, key=lambda block: block.rows.start), 0
    for left, right in pairwise(edges):
        reached = 0
        for rows in (block.rows for block in from_the_top if left in block.columns):
            area += (right - left) * max(0, rows.stop - max(reached, rows.start))
            reached = max(reached, rows.stop)
    return area
