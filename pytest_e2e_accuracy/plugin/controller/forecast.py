"""How long a run still has to go, from its cases' estimates and its pace so far."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence


class Forecast:
    def __init__(self, estimate: Callable[[str], float]) -> None:
        self._estimate = estimate
        self.started: dict[str, float] = {}
        """By id, when each running case began."""
        self.cores = math.inf
        """Where there are spare workers, which only fill the waits for a card."""
        self.kept_for_the_end: Collection[str] = ()
        self._estimated = self._took = self._worked = 0.0

    @property
    def knows_the_pace(self) -> bool:
        return bool(self._took)

    def finish(self, case_id: str, now: float, worked: float | None) -> None:
        """`worked` leaves out the case's waits. It is None if that says nothing of the pace."""
        start = self.started.pop(case_id, None)
        if start is not None and worked is not None:
            self._estimated += self._estimate(case_id)
            self._took += now - start
            self._worked += min(worked, now - start)

    def seconds_left(self, now: float, unfinished: Sequence[str], workers: int) -> float:
        """No case can be split over workers. But the longest waits little once the others end."""
        cases = [(now - self.started.get(id_, now), self._estimate(id_)) for id_ in unfinished]
        # The first to finish are those that were overrated, so the others must count too.
        took = self._took + sum(spent for spent, _ in cases)
        pace = took / ((self._estimated + sum(map(min, cases))) or took or 1) or 1.0
        pace_alone = pace * self._worked / self._took if self._took else pace
        with_waits = sum(_still_needs(estimate * pace, spent) for spent, estimate in cases)
        alone = [_still_needs(estimate * pace_alone, spent) for spent, estimate in cases]
        shared = max(with_waits / workers, sum(alone) / self.cores)
        return max([shared + self._tail(unfinished) * pace_alone, *alone])

    def _tail(self, unfinished: Sequence[str]) -> float:
        """A case that is kept for the end gets its turns only after the others have started."""
        last = (id_ for id_ in self.kept_for_the_end if id_ in unfinished)
        have_all_begun = len(unfinished) <= len(self.started)
        return 0.0 if have_all_begun else max(map(self._estimate, last), default=0.0)


def _still_needs(expected: float, spent: float) -> float:
    """A case that is overdue is seldom about to end."""
    return max(expected - spent, spent / 5)
