"""A check's turns on a shared card: each stage gets what it needs, and only while it runs."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch

from pytest_e2e_accuracy.checker.hardware.allocator import Allocator
from pytest_e2e_accuracy.checker.hardware.troubles import is_out_of_memory
from pytest_e2e_accuracy.result import Stage
from pytest_e2e_accuracy.supervision import CONTEXT, GIB, USABLE_SHARE, Grant, Supervision

T = TypeVar("T")
OFF_CARD = "off_card"
_MOST_TRIES = 13
"""Doubling so often gets from the smallest grant to the largest card."""


class Turns:
    """On a CPU there is no allocator, and the work simply runs."""

    def __init__(
        self,
        supervision: Supervision | None = None,
        allocator: Allocator | None = None,
        needs: Mapping[str, int] | None = None,
    ) -> None:
        self.needs = dict(needs or {})
        """By stage, the bytes to ask for on top of what is kept."""
        self.stages: list[Stage] = []
        self._supervision = supervision or Supervision()
        self._allocator = allocator
        self._too_little: dict[str, int] = {}
        self._grant: Grant | None = None
        self._stage = Stage(OFF_CARD)
        self._since = time.perf_counter()
        self._elsewhere = 0

    @property
    def waited(self) -> float:
        return sum(stage.waiting for stage in (*self.stages, self._stage))

    def peak(self, *names: str) -> int:
        """Of the stages that have ended; with names, of those stages alone."""
        chosen = (s for s in self.stages if s.name in names or not names)
        return max((stage.kept + stage.peak for stage in chosen), default=0)

    def may_fit(self, name: str) -> bool:
        """On a shared card, once the case has it to itself."""
        card = self._supervision.card_memory
        if not (self._allocator and card and self._supervision.may_park):
            return True
        return _without_margin(self.needs[name]) + CONTEXT <= card * USABLE_SHARE

    def run(self, work: Callable[[], T]) -> T:
        """`work` begins its own stages. If one runs out of memory, it all runs again with more."""
        tries = 0
        while True:
            try:
                result = work()
            except Exception as error:
                tries += 1
                if not (is_out_of_memory(error) and tries < _MOST_TRIES and self._want_more()):
                    raise
            else:
                self.clear()
                return result
            self.clear()  # Only here has the error let go of the frames, and their tensors.

    def begin(self, name: str) -> None:
        """Wait for the stage's memory. What is still allocated stays."""
        if not self._allocator:
            return
        allocator = self._allocator
        self._end_stage(allocator)
        holding, wanted, overhead = allocator.holding(), self.needs[name], allocator.overhead
        least = self._too_little.get(name, 0) * 9 // 8 or _without_margin(wanted)
        grant = self._grant = self._supervision.reserve(
            wanted + overhead, least + overhead, holding
        )
        asked, self._since = self._since, time.perf_counter()
        size = max(0, grant.size - overhead) if grant else 0
        self._stage = Stage(name, waiting=self._since - asked, kept=holding.kept, granted=size)
        if grant and not size:
            raise torch.OutOfMemoryError("out of memory: other cases hold the card")
        if grant:
            allocator.open(holding.kept + size)

    def leave(self) -> None:
        """For work that needs only a core. What is still allocated stays."""
        if not self._allocator:
            return
        self._end_stage(self._allocator)
        holding = self._allocator.holding()
        self._supervision.release(holding)
        self._grant, self._stage = None, Stage(OFF_CARD, kept=holding.kept)

    def clear(self) -> None:
        if self._allocator:
            self._allocator.collect_garbage()
        self.leave()

    def trim(self) -> None:
        if self._allocator and self._stage.name == OFF_CARD:
            self._allocator.trim()

    def count_elsewhere(self, size: int) -> None:
        """Bytes that other processes of this case took in the current stage."""
        self._elsewhere = size

    def _want_more(self) -> bool:
        self._stage = replace(self._stage, ran_out=True)
        name, grant = self._stage.name, self._grant
        if name == OFF_CARD:  # The card itself was full. One more try finds it emptier.
            return self._supervision.may_park and not any(stage.ran_out for stage in self.stages)
        if grant is None or grant.is_last:
            return False
        if size := self._stage.granted:
            # Most miss by little, and twice a large turn would empty the card.
            more = size if name in self._too_little else min(size, max(size // 4, 2 * GIB))
            self._too_little[name], self.needs[name] = size, size + more
        return True

    def _end_stage(self, allocator: Allocator) -> None:
        peak = max(0, allocator.peak() - self._stage.kept) + self._elsewhere
        allocator.trim()
        allocator.reset_peak()
        if self._grant or self._supervision.card_memory:  # A caller's own limit stays.
            allocator.close(self._supervision.card_memory or 2**62)
        began, self._since, self._elsewhere = self._since, time.perf_counter(), 0
        seconds, waiting = round(self._since - began, 3), round(self._stage.waiting, 3)
        self.stages.append(replace(self._stage, seconds=seconds, waiting=waiting, peak=peak))
        self._stage = Stage(OFF_CARD)


def _without_margin(need: int) -> int:
    """The margin is not worth a long wait."""
    return need * 15 // 16
