"""The folder through which the cases of a run share kernels with identical source."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_e2e_accuracy.isolation.system.scratch import Scratch
from pytest_e2e_accuracy.supervision import GIB

_CASES_BETWEEN_WEIGHINGS = 25


@dataclass
class Generation:
    folder: Path
    suspect: bool = False
    """It may hold a half-written file, which Inductor would take for a finished kernel."""
    users: int = 0
    uses: int = 0


class KernelCache:
    """A folder that is suspect or too large gets no new cases, and goes with its last one."""

    def __init__(self, scratch: Scratch, kept: Path | None, largest: int = 2 * GIB) -> None:
        self._scratch = scratch
        self._kept = kept
        self._largest = largest
        self._current: Generation | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def use(self, *, fresh: bool) -> Iterator[Generation]:
        if self._kept and not fresh:
            yield Generation(self._kept, suspect=True)
            return
        with self._lock:
            generation = None if fresh else self._current
            if generation is None or generation.suspect:
                generation = Generation(self._scratch.new_folder("kernels"))
            if not fresh:
                self._current = generation
            generation.users += 1
            generation.uses += 1
            weigh = generation.uses % _CASES_BETWEEN_WEIGHINGS == 0
        try:
            yield generation
        finally:
            self._leave(generation, weigh and _size(generation.folder) > self._largest)

    def _leave(self, generation: Generation, too_large: bool) -> None:
        with self._lock:
            generation.users -= 1
            if generation is self._current and (too_large or generation.suspect):
                self._current = None
            unused = not generation.users and generation is not self._current
        if unused:
            shutil.rmtree(generation.folder, ignore_errors=True)


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
