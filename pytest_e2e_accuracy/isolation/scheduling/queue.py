"""A queue for room that comes in unequal portions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Queue(Generic[T]):
    """First come, first served, but a claim that does not fit yet may be overtaken.

    It lets anyone pass for `patience` events, each a claim that joins or gets in. While those that
    were in by then keep it out anyway, overtaking costs it nothing. After that, others get only the
    room that it will not need. So it waits for two more rounds at most.
    """

    def __init__(self, fit: Callable[[Sequence[T]], bool], patience: int = 0) -> None:
        self.holders: dict[T, int] = {}
        self.waiting: dict[T, int] = {}
        """Both tell the order of events."""
        self._fit, self._patience = fit, patience
        self._urgent: set[T] = set()
        self._events = itertools.count()

    def join(self, claim: T, *, urgent: bool = False) -> None:
        """An urgent claim goes as soon as it fits."""
        self.drop(claim)
        self.waiting[claim] = next(self._events)
        if urgent:
            self._urgent.add(claim)

    def drop(self, claim: T) -> None:
        self.holders.pop(claim, None)
        self.waiting.pop(claim, None)
        self._urgent.discard(claim)

    def let_in(self, claim: T) -> None:
        self.drop(claim)
        self.holders[claim] = next(self._events)

    def advance(self) -> Iterator[T]:
        blocked: T | None = None
        for claim in sorted(self.waiting, key=lambda claim: claim not in self._urgent):
            if not self._fit([*self.holders, claim]):
                # One that would not fit even alone waits for something else, and holds nobody up.
                if blocked is None and self._fit([claim]):
                    blocked = claim
            elif blocked is None or claim in self._urgent or self._may_overtake(claim, blocked):
                self.let_in(claim)
                yield claim

    def _may_overtake(self, claim: T, blocked: T) -> bool:
        since = self.waiting[blocked] + self._patience
        if self.waiting[claim] <= since:
            return True
        older = [holder for holder, granted in self.holders.items() if granted < since]
        newer = [holder for holder, granted in self.holders.items() if granted > since]
        return not self._fit([*older, blocked]) or self._fit([*newer, claim, blocked])
