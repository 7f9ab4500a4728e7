"""A token embedding that stays on disk. Mapping it would not do: a long prompt touches most of a gigabyte."""

import os
import weakref
from typing import Any

import torch

from neuron_loader.backends.tnx.tensors import Stored, as_tensor


class DiskEmbedding(torch.nn.Module):  # type: ignore[misc]
    """Reads the rows that it is asked for, and returns them in float32 as the library's own embedding does."""

    def __init__(self, table: Stored) -> None:
        super().__init__()
        table.check()  # which also brings it into the page cache, if there is room
        self.table = table
        self._fd = os.open(table.path, os.O_RDONLY)  # held open, so the folder may move or go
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
