"""The limits that Linux control groups, version 1 or 2, put on this process."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

# The limit, the usage, and the line of memory.stat with the part that the kernel can drop.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def cpu_quota(root: Path = Path("/")) -> float:
    """In cores; infinite where there is no quota."""
    cores = math.inf
    for group in _groups(root, "cpu"):
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, int(words[0]) / int(words[1]))
    return cores


def free_memory(root: Path = Path("/")) -> float:
    """In bytes; infinite where there is no limit."""
    free = math.inf
    for group in _groups(root, "memory"):
        for limit_file, usage_file, droppable in _MEMORY_FILES:
            limit = "".join(_words(group / limit_file))
            if limit.isdigit():
                usage = int("".join(_words(group / usage_file)) or 0)
                usage -= counter(group / "memory.stat", droppable)
                free = min(free, max(0, int(limit) - usage))
    return free


def counter(path: Path, name: str) -> int:
    """A value from one of the kernel's `name value` tables; 0 if it is not there."""
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Our group and those above it. In a container only the top one may be visible."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / path for path in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
