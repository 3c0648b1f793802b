"""Keeps the books on a machine's cores: how busy they were, and what held them back."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from pytest_e2e_accuracy.isolation.scheduling.admission import Admission


@dataclass(frozen=True)
class Load:
    """From the start of the first case. `busy`, `idle` and `unasked` are in core-seconds."""

    cores: int
    seconds: float = 0.0
    busy: float = 0.0
    """The CPU time of the cases that have ended."""
    idle: dict[str, float] = field(default_factory=dict)
    """By what cases were waiting for."""
    unasked: float = 0.0
    """There were fewer cases than cores."""
    waiting: dict[str, int] = field(default_factory=dict)
    """The cases that wait now, by what for."""


class IdleClock:
    def __init__(self, admission: Admission) -> None:
        self.busy = 0.0
        self._admission = admission
        self._idle: dict[str, float] = defaultdict(float)
        self._unasked = self._seconds = 0.0
        self._last: float | None = None

    def tick(self, now: float) -> None:
        """Call this before each change to the admission."""
        admission = self._admission
        running, waits = admission.running(), admission.waits()
        if self._last is not None:
            passed, free = now - self._last, max(0, admission.cores - running)
            held_back = min(free, waits.total())
            for wait, count in waits.items():
                self._idle[wait] += passed * held_back * count / waits.total()
            self._unasked += passed * (free - held_back)
            self._seconds += passed
        if self._last is not None or running or waits:
            self._last = now

    def load(self) -> Load:
        waiting = {str(wait): count for wait, count in self._admission.waits().items()}
        cores, idle = self._admission.cores, dict(self._idle)
        return Load(cores, self._seconds, self.busy, idle, self._unasked, waiting)
