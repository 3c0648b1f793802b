"""A queue for one memory, a card's or the host's. Pure logic: the caller brings the time."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

Holder = TypeVar("Holder", bound=Hashable)

# Emptying the pool for a large claim idles each holder's core for about this long. So claims
# are overtaken freely until they have together waited as much.
_SECONDS_TO_DRAIN = 20.0
# A short claim ends its case and frees a worker, so it queues as if it had come this much earlier.
_HEAD_START = 300.0


@dataclass
class _Claim:
    size: int
    short: bool
    since: float
    """When it was made or, once held, granted."""


class Pool(Generic[Holder]):
    """Each holder has one claim at most, and gives it back before making another."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._held: dict[Holder, _Claim] = {}
        self._waiting: dict[Holder, _Claim] = {}

    def claim(self, holder: Holder, size: int, now: float, *, short: bool = False) -> None:
        self.drop(holder)
        self._waiting[holder] = _Claim(size, short, now)

    def drop(self, holder: Holder) -> None:
        self._held.pop(holder, None)
        self._waiting.pop(holder, None)

    def grant(self, now: float, overhead: int = 0) -> list[Holder]:
        """Those that may go on now. A claim above the capacity gets the pool to itself."""
        room = self.capacity - overhead
        waited = sum(now - claim.since for claim in self._waiting.values())
        patient = waited < _SECONDS_TO_DRAIN * (len(self._held) + len(self._waiting))
        queue = sorted(self._waiting.items(), key=lambda e: e[1].since - _HEAD_START * e[1].short)
        granted = []
        first_blocked: _Claim | None = None
        for holder, claim in queue:
            used = sum(held.size for held in self._held.values())
            if self._held and used + claim.size > room:
                first_blocked = first_blocked or claim
            elif not first_blocked or self._may_overtake(claim, first_blocked, room, patient):
                del self._waiting[holder]
                self._held[holder] = _Claim(claim.size, claim.short, now)
                granted.append(holder)
        return granted

    def _may_overtake(self, claim: _Claim, blocked: _Claim, room: int, patient: bool) -> bool:
        long_held = [held for held in self._held.values() if not held.short]
        held_up_for_long = bool(long_held) and sum(h.size for h in long_held) + blocked.size > room
        if held_up_for_long and (patient or claim.short):
            return True
        # Otherwise only into room that the blocked claim will not need when its turn comes.
        staying = [h for h in self._held.values() if h.since >= blocked.since]
        if not held_up_for_long:
            staying = long_held + [held for held in staying if held.short]
        return sum(held.size for held in staying) + claim.size + blocked.size <= room
