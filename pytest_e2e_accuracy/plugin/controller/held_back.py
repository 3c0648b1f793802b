"""The cases that a run does not begin at first, since the host has no memory for them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from pytest_e2e_accuracy.isolation.scheduling.idle import Load
from pytest_e2e_accuracy.isolation.scheduling.ticket import Wait


class HeldBack:
    """The machine has not heard of them, and would take their cores for unwanted."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.count = 0
        """Now. They all go on when the first case ends."""
        self._clock = clock
        self._held = self._begun = 0
        self._since = self._seconds = 0.0

    def note(self, count: int, begun: int) -> None:
        if count:
            self._held, self._begun, self._since = count, begun, self._clock()
        elif self.count:
            self._seconds = self._clock() - self._since
        self.count = count

    def added_to(self, load: Load) -> Load:
        cores = min(self._held, max(0, load.cores - self._begun))
        lost = min(cores * self._seconds, load.unasked)
        idle = {**load.idle, Wait.HOST: load.idle.get(Wait.HOST, 0.0) + lost}
        waiting = Counter(load.waiting) + Counter({str(Wait.HOST): self.count})
        return replace(load, idle=idle, unasked=load.unasked - lost, waiting=waiting)
