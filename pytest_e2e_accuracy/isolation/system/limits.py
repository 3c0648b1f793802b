"""What a run may use of a machine."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from pytest_e2e_accuracy.isolation.system import cgroups
from pytest_e2e_accuracy.supervision import GIB

MEMORY_OF_A_WORKER = 2 * GIB
_CORES_FOR_A_SPARE_WORKER = 4


@dataclass(frozen=True)
class Limits:
    cases_per_card: int | None = None
    card_memory: int | None = None
    """Bytes: treat every card as no larger than this."""
    cache_dir: Path | str | None = None
    """Where kernels are kept from run to run. Without it nothing compiled outlives the run."""
    recorded_peaks: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """From `scheduling.peaks.recorded_peaks`."""

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "cache_dir": os.path.abspath(self.cache_dir) if self.cache_dir else None,
            "recorded_peaks": {key: dict(peaks) for key, peaks in self.recorded_peaks.items()},
        }


def usable_cores() -> int:
    """The cores that affinity and cgroups leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(cores or 1, cgroups.cpu_quota())))


def usable_memory() -> int:
    """The bytes that are free now, on the machine and under this process's cgroups."""
    return int(min(psutil.virtual_memory().available, cgroups.free_memory()))


def workers_for(cores: int, *, may_wait: bool) -> int:
    """A case compiles on one core. A few more workers fill the waits for a card."""
    return cores + cores // _CORES_FOR_A_SPARE_WORKER * may_wait


def worker_count(*, may_wait: bool = False) -> int:
    wanted = workers_for(usable_cores(), may_wait=may_wait)
    return max(1, min(wanted, usable_memory() // MEMORY_OF_A_WORKER))
