"""Which case may start, on which card and with how many cores. Pure logic, without a clock.

A case passes three gates in order: a seat on a card, host memory, then card memory for each
stage. It never waits for an earlier gate while it holds a later one, so there is no deadlock.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pytest_e2e_accuracy.isolation.limits import GIB
from pytest_e2e_accuracy.isolation.pool import Pool

Alone = Literal["", "card", "machine"]

CONTEXT = int(0.7 * GIB)
"""What a live process holds on its card, even between stages."""
_SHARE_FOR_CONTEXTS = 0.4
_USABLE_SHARE = 0.95
_SHORT_STAGE = "judge"


@dataclass(eq=False)
class Ticket:
    cards: Mapping[int, int] = field(default_factory=dict)
    """The bytes of each card that it could use; empty on a CPU."""
    alone: Alone = ""
    seated: bool = False
    refused: bool = False
    """Every card that it could use is retired."""
    card: int | None = None
    cores: int = 0
    threads: int = 0
    """Its cores at the first `reserve`."""
    shared_card: bool = False
    shared_machine: bool = False
    neighbour_hung: bool = False
    has_host_memory: bool = False
    wanted: tuple[int, bool] = (0, False)
    """The card's bytes for the stage that it last asked for, and whether that is short."""


class Admission:
    def __init__(self, cores: int, host_memory: int, cases_per_card: int | None = None) -> None:
        self.expected: int | None = None
        """The most cases that will still run at once; None if nobody has said."""
        self.retired: set[int] = set()
        self._cores = cores
        self._cases_per_card = cases_per_card
        self._host: Pool[Ticket] = Pool(int(host_memory * _USABLE_SHARE))
        self._cards: dict[int, Pool[Ticket]] = {}
        self._no_card: Pool[Ticket] = Pool(0)
        self._queue: list[Ticket] = []
        self._seated: list[Ticket] = []

    def enter(self, ticket: Ticket) -> None:
        for card, capacity in ticket.cards.items():
            self._cards.setdefault(card, Pool(int(capacity * _USABLE_SHARE)))
        self._queue.append(ticket)

    def reserve(
        self, ticket: Ticket, stage: str, host_bytes: int, card_bytes: int, now: float
    ) -> None:
        self.release(ticket)
        ticket.wanted = (card_bytes, stage == _SHORT_STAGE)
        if ticket.has_host_memory:
            self._claim_card(ticket, now)
        else:
            self._host.claim(ticket, host_bytes, now)

    def release(self, ticket: Ticket) -> None:
        self._pool_of(ticket).drop(ticket)

    def leave(self, ticket: Ticket) -> None:
        self.release(ticket)
        self._host.drop(ticket)
        for group in (self._queue, self._seated):
            if ticket in group:
                group.remove(ticket)

    def report_hang(self, ticket: Ticket) -> None:
        for neighbour in self._on(ticket.card):
            neighbour.neighbour_hung |= neighbour is not ticket

    def advance(self, now: float) -> list[Ticket]:
        """Seat or refuse whoever can be, and return those whose `reserve` is granted."""
        self._seat()
        for ticket in self._host.grant(now):
            ticket.has_host_memory = True
            self._claim_card(ticket, now)
        granted = self._no_card.grant(now)
        for card, pool in self._cards.items():
            granted += pool.grant(now, overhead=CONTEXT * len(self._on(card)))
        for ticket in granted:
            # The same in each stage: a thread count decides the order of sums, and so the rounding.
            ticket.threads = ticket.threads or self.widen(ticket)
        return granted

    def widen(self, ticket: Ticket) -> int:
        """Add the cores that have become spare since it started, and return all that it has."""
        ticket.cores = max(ticket.cores, self._share_of_cores(ticket))
        return ticket.cores

    def _pool_of(self, ticket: Ticket) -> Pool[Ticket]:
        return self._no_card if ticket.card is None else self._cards[ticket.card]

    def _claim_card(self, ticket: Ticket, now: float) -> None:
        size, short = ticket.wanted
        self._pool_of(ticket).claim(ticket, 0 if ticket.card is None else size, now, short=short)

    def _on(self, card: int | None) -> list[Ticket]:
        return [ticket for ticket in self._seated if ticket.card == card]

    def _seat(self) -> None:
        if any(ticket.alone == "machine" for ticket in self._seated):
            return
        closed = {ticket.card for ticket in self._seated if ticket.alone}
        for ticket in list(self._queue):
            cards = self._live_cards(ticket)
            if not cards:
                ticket.refused = True
                self._queue.remove(ticket)
                continue
            if ticket.alone == "machine":
                if not self._seated:
                    self._take_seat(ticket, cards[0])
                return
            cards = sorted(
                (card for card in cards if card not in closed),
                key=lambda card: (len(self._on(card)), -ticket.cards.get(card or 0, 0)),
            )
            if ticket.alone and cards:
                closed.add(cards[0])
                if not self._on(cards[0]):
                    self._take_seat(ticket, cards[0])
            elif free := [card for card in cards if len(self._on(card)) < self._seats(card)]:
                self._take_seat(ticket, free[0])

    def _live_cards(self, ticket: Ticket) -> list[int | None]:
        if not ticket.cards:
            return [None]
        return [card for card in ticket.cards if card not in self.retired]

    def _seats(self, card: int | None) -> float:
        seats = self._cases_per_card or float("inf")
        if card is None:
            return seats
        return min(seats, max(1, self._cards[card].capacity * _SHARE_FOR_CONTEXTS // CONTEXT))

    def _take_seat(self, ticket: Ticket, card: int | None) -> None:
        ticket.seated, ticket.card = True, card
        for other in self._seated:
            ticket.shared_machine = other.shared_machine = True
            if other.card == card:
                ticket.shared_card = other.shared_card = True
        self._queue.remove(ticket)
        self._seated.append(ticket)

    def _share_of_cores(self, ticket: Ticket) -> int:
        cards = self._live_cards(ticket)
        if ticket.alone == "machine" or (ticket.alone and len(cards) == 1):
            return self._cores
        at_once = min(self.expected or self._cores, sum(self._seats(card) for card in cards))
        fair = int(self._cores // max(at_once, len(self._seated)))
        spare = self._cores - sum(other.cores or 1 for other in self._seated if other is not ticket)
        return max(1, min(fair, spare))
