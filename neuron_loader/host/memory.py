"""How much memory this process has, uses and may still take. `root` lets tests stand in for /proc and /sys."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from neuron_loader.host.files import text_or_empty
from neuron_loader.units import KiB

_ROOT = Path("/")
_highest_rss = 0


class Cgroup(NamedTuple):
    limit: int
    used: int
    """Without clean page cache, which the kernel takes back before it kills anything."""


def current_rss(root: Path = _ROOT) -> int:
    global _highest_rss
    rss = _figures(root / "proc/self/status")["VmRSS"] * KiB
    _highest_rss = max(_highest_rss, rss)
    return rss


def peak_rss(root: Path = _ROOT) -> int:
    """This process's own peak. gVisor keeps none, so there it is the most that `current_rss` has seen.

    `ru_maxrss` would also carry the peak of the process that started this one.
    """
    return _figures(root / "proc/self/status").get("VmHWM", 0) * KiB or max(current_rss(root), _highest_rss)


def memory_limit(root: Path = _ROOT) -> int:
    """The host's memory, or the tightest cgroup limit if that is smaller."""
    total = _figures(root / "proc/meminfo")["MemTotal"] * KiB
    return min([total, *(group.limit for group in cgroups(root))])


def available_memory(root: Path = _ROOT) -> int:
    """What this process could still take without swapping or being killed."""
    host = _figures(root / "proc/meminfo")["MemAvailable"] * KiB
    return max(0, min([host, *(group.limit - group.used for group in cgroups(root))]))


def cgroups(root: Path = _ROOT) -> Iterator[Cgroup]:
    """Each cgroup, v1 or v2, that limits this process: its own and every ancestor."""
    for line in text_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, limit_file, usage_file, total = "sys/fs/cgroup", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, limit_file, usage_file = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"
            total = "total_"
        else:
            continue
        # A container may see its host's path for a cgroup that is mounted at the root, so the root is tried too.
        own = PurePosixPath(path.lstrip("/"))
        for folder in (root / mount / part for part in (own, *own.parents)):
            limit = text_or_empty(folder / limit_file).strip()
            if limit.isdigit():
                stat = _figures(folder / "memory.stat")
                cached = stat.get(f"{total}inactive_file", 0) + stat.get(f"{total}active_file", 0)
                dirty = stat.get("total_dirty" if total else "file_dirty", 0)
                usage = int(text_or_empty(folder / usage_file) or 0)
                yield Cgroup(int(limit), max(0, usage - cached + dirty))


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", text_or_empty(path), re.MULTILINE)}
