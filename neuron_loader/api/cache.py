"""`cache list` and `cache prune`."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from neuron_loader.errors import InputError, NeuronLoaderError
from neuron_loader.events import Progress, note, warn
from neuron_loader.paths import cache_root
from neuron_loader.store.inventory import Item, Ledger, is_named, list_items, remove_item, total_bytes
from neuron_loader.units import format_size, parse_size

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


@dataclass(frozen=True)
class Listing:
    root: Path
    items: Sequence[Item]
    """Most recently used first."""

    @property
    def nbytes(self) -> int:
        return total_bytes(self.items)

    def to_json(self) -> dict[str, Any]:
        return {"root": str(self.root), "bytes": self.nbytes, "items": [item.to_json() for item in self.items]}


@dataclass(frozen=True)
class Pruned:
    removed: Sequence[Item]
    freed_bytes: int
    remaining_bytes: int
    dry_run: bool

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "removed": [item.to_json() for item in self.removed]}


def list_cache() -> Listing:
    return Listing(cache_root(), list_items()[::-1])


def prune(
    names: Sequence[str] = (),
    *,
    max_size: str | int | None = None,
    older_than: str | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Pruned:
    """Remove what was last used before `older_than`, then the least recently used down to `max_size`.

    `names` narrows that to the items that they match; with no limit beside them, all of those are removed.
    """
    has_limit = max_size is not None or older_than is not None
    if not has_limit and not (names and all(names)):
        raise InputError(
            "Nothing says what to remove.", "Give a name, --older-than 30d or --max-size 100GiB; --max-size 0 is all."
        )
    limit = float("inf") if max_size is None else parse_size(max_size, "--max-size")
    cutoff = -float("inf") if older_than is None else time.time() - _parse_age(older_than)

    items = list_items()
    ledger, removed = Ledger(items), []
    before = ledger.nbytes
    for item in items:
        is_due = not has_limit or item.last_used < cutoff or ledger.nbytes > limit or limit == 0
        if is_due and is_named(names, item.name, item.description) and _removed(item, dry_run, progress):
            ledger.remove(item)
            removed.append(item)
    if ledger.nbytes > limit:
        warn(progress, f"The cache still holds {format_size(ledger.nbytes)}, which is more than --max-size.")
    return Pruned(removed, before - ledger.nbytes, ledger.nbytes, dry_run)


def _removed(item: Item, dry_run: bool, progress: Progress | None) -> bool:
    try:
        if remove_item(item, dry_run):
            return True
        note(progress, f"Kept {item.name}, which is in use.")
    except NeuronLoaderError as error:
        warn(progress, f"Kept {item.name}: {error.message} Remove it yourself if it is not needed.")
    return False


def _parse_age(age: str) -> float:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([smhdw])\s*", age, re.ASCII)
    if match is None:
        raise InputError(f"--older-than: {age!r} is not an age.", "Write it like 90m, 12h, 30d or 2w.")
    return float(match[1]) * _SECONDS[match[2]]
