"""Which case a free worker gets next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.scheduling.admission import HOST_SHARE
from pytest_e2e_accuracy.isolation.scheduling.card import has_room
from pytest_e2e_accuracy.isolation.scheduling.peaks import Peaks, interpreter_bytes
from pytest_e2e_accuracy.supervision import CONTEXT, MARGIN_TO_FIT, USABLE_SHARE

_MARGIN_ON_HOST = 1.1
_MARGIN_ON_TIME = 1.5
_SHARE_BEFORE_LARGE_TURNS = 0.7
"""Of a case's time, that in which it builds and compiles."""


class Demand(NamedTuple):
    """What a case is expected to take. The bytes are 0 where nothing like it was measured."""

    seconds: float
    host_bytes: int = 0
    card_bytes: int = 0
    kernels: str = ""
    """Cases with the same text here generate mostly the same kernels."""


@dataclass(frozen=True)
class Order:
    """The longest first, so that the cores finish together, unless memory forbids it."""

    workers: int
    host_memory: float = float("inf")
    cards: Sequence[int] = ()
    """The bytes of each."""

    def demand(self, case: Case, seconds: float, peaks: Peaks) -> Demand:
        measured = peaks.of(case)
        # transformers names a class by its family and its task, as in BertForMaskedLM.
        kernels = replace(case, model=case.model.partition("For")[0]).id
        automatic = ("full", "shallow")[case.starts_shallow :] if self.cards else ("tiny",)
        for size in automatic if case.size == "auto" else (case.size,):
            found = measured.get(size, {}).get("peaks", {})
            card = int(found.get("card", 0) * MARGIN_TO_FIT)
            if found and (not self.cards or card + CONTEXT <= self._capacity):
                host = found.get("host", 0) * _MARGIN_ON_HOST + interpreter_bytes(bool(self.cards))
                return Demand(seconds, int(host), card, kernels)
        return Demand(seconds, kernels=kernels)

    def rank(self, demand: Demand) -> tuple[int, float]:
        """Lower goes first.

        Cases that leave room for few contexts cost least together, and at the start, when no card
        has to be emptied for them. `choose` keeps them for the end if they are few.
        """
        if not self.cards:
            return 0, -demand.seconds
        counts = range(1, -(-self.workers // len(self.cards)) + 1)
        company = max(n for n in counts if has_room(self._capacity, [demand.card_bytes] * n))
        return company, -demand.seconds

    def choose(self, pending: Sequence[Demand], running: Sequence[Demand]) -> int:
        """The position of the first case that is due, if possible one that the host has room for.

        Side by side, two cases of a family would each compile the kernels that they could share.
        So the second waits, while there is other work and time enough to start it later.
        """
        later = self.kept_for_the_end(pending, running)
        first_due = next((n for n in range(len(pending)) if n not in later), 0)
        fitting = [n for n in self._fitting(pending, running) if n not in later] or [first_due]
        seconds_left = self._seconds_left(pending)
        compiling = {demand.kernels for demand in running if demand.kernels}

        def can_wait(demand: Demand) -> bool:
            has_time = demand.seconds * _MARGIN_ON_TIME < seconds_left
            return demand.kernels in compiling and has_time and not self._crowds(demand)

        return next((n for n in fitting if not can_wait(pending[n])), fitting[0])

    def is_full(self, pending: Sequence[Demand], running: Sequence[Demand]) -> bool:
        """Whether any case more would have to wait for the host's memory."""
        return bool(running) and not self._fitting(pending, running)

    def kept_for_the_end(self, pending: Sequence[Demand], running: Sequence[Demand]) -> set[int]:
        """The positions of cases that leave room for few contexts, if they all fit on one card.

        At the start they would keep most cores idle. At the end the card empties by itself.
        """
        crowding = [*takewhile(self._crowds, pending[: self.workers])]
        together = [demand.card_bytes for demand in (*crowding, *filter(self._crowds, running))]
        if not (crowding and has_room(self._capacity, together)):
            return set()
        longest = self._seconds_left(pending) / _SHARE_BEFORE_LARGE_TURNS
        return {n for n, demand in enumerate(crowding) if demand.seconds < longest}

    def _seconds_left(self, pending: Sequence[Demand]) -> float:
        return sum(demand.seconds for demand in pending) / self.workers

    def _fitting(self, pending: Sequence[Demand], running: Sequence[Demand]) -> list[int]:
        room = self.host_memory * HOST_SHARE - sum(demand.host_bytes for demand in running)
        return [n for n, demand in enumerate(pending) if demand.host_bytes <= room]

    def _crowds(self, demand: Demand) -> bool:
        return self.rank(demand)[0] < self.rank(Demand(0))[0]

    @property
    def _capacity(self) -> float:
        return max(self.cards) * USABLE_SHARE
