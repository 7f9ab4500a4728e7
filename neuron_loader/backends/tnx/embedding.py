"""Token embeddings that give float32 rows, as the library's own does, without holding the table in float32."""

import os
import weakref
from pathlib import Path
from typing import Any

import torch

from neuron_loader.backends.tnx.tensors import Stored, as_tensor


class DiskEmbedding(torch.nn.Module):  # type: ignore[misc]
    """Reads the rows that it is asked for. Mapping would not do: a long prompt touches most of a gigabyte."""

    def __init__(self, table: Stored, path: Path) -> None:
        super().__init__()
        table.check(path)  # which also brings it into the page cache, if there is room
        self.table = table
        self._fd = os.open(path, os.O_RDONLY)  # held open, so the folder may move or go
        weakref.finalize(self, os.close, self._fd)

    def forward(self, token_ids: Any) -> Any:
        count, width = self.table.shape
        size = self.table.nbytes // count
        unique, positions = torch.unique(token_ids, return_inverse=True)
        rows = bytearray()
        for token in unique.tolist():
            if not 0 <= token < count:
                raise IndexError(f"token {token} is outside the vocabulary of {count}")
            rows += os.pread(self._fd, size, self.table.offset + token * size)
        return as_tensor(rows, self.table.dtype, (len(unique), width)).float()[positions]


class MemoryEmbedding(torch.nn.Module):  # type: ignore[misc]
    """Holds a table that is on no disk, in its stored type."""

    def __init__(self, table: Any) -> None:
        super().__init__()
        self.table = table

    def forward(self, token_ids: Any) -> Any:
        return torch.nn.functional.embedding(token_ids, self.table).float()
