"""Which case may start, on which card and with how many cores.

A case passes three gates: a seat, which gives it a card and a process; admission, which gives it
host memory and room for a context on that card; and a turn on the card for each stage.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pytest_e2e_accuracy.isolation.scheduling.card import Card
from pytest_e2e_accuracy.isolation.scheduling.queue import Queue
from pytest_e2e_accuracy.isolation.scheduling.ticket import Ticket, Wait
from pytest_e2e_accuracy.supervision import Holding

HOST_SHARE = 0.95


class Admission:
    def __init__(self, cores: int, host_memory: int, cases_per_card: int | None = None) -> None:
        self.expected: int | None = None
        """The most cases that will still run at once; None if nobody has said."""
        self.retired: set[int] = set()
        self.cores = cores
        self._cases_per_card = cases_per_card or float("inf")
        self._host_memory = host_memory * HOST_SHARE
        self._cards: dict[int, Card] = {}
        self._queue: list[Ticket] = []
        self._seated: list[Ticket] = []
        self._door: Queue[Ticket] = Queue(self._fit)
        self._let_through: list[Ticket] = []

    def enter(self, ticket: Ticket) -> None:
        for card, size in ticket.cards.items():
            self._cards.setdefault(card, Card(size))
        self._queue.append(ticket)

    def admit(self, ticket: Ticket, host_bytes: int, card_bytes: int) -> None:
        if ticket in self._door.holders:  # Triage asks once for each of its processes.
            self._let_through.append(ticket)
        else:
            ticket.host_bytes, ticket.card_bytes = host_bytes, card_bytes
            self._door.join(ticket)

    def reserve(self, ticket: Ticket, wanted: int, least: int, holding: Holding) -> None:
        assert ticket.card is not None
        self._cards[ticket.card].ask(ticket, wanted, least, holding)

    def release(self, ticket: Ticket, holding: Holding) -> None:
        if ticket.card is not None:
            self._cards[ticket.card].release(ticket, holding)

    def leave(self, ticket: Ticket) -> None:
        self._door.drop(ticket)
        if ticket.card is not None:
            self._cards[ticket.card].leave(ticket)
        for group in (self._queue, self._seated):
            if ticket in group:
                group.remove(ticket)

    def report_hang(self, ticket: Ticket) -> None:
        for neighbour in self._on(ticket.card):
            neighbour.neighbour_hung |= neighbour is not ticket

    def advance(self) -> list[Ticket]:
        """Seat or refuse whoever can be, and return those whose `admit` or `reserve` is over."""
        self._seat()
        answered, self._let_through = self._let_through, []
        for ticket in self._door.advance():
            if ticket.card is not None:
                self._cards[ticket.card].join(ticket)
            answered.append(ticket)
        for ticket in answered:
            # The same to the end: a thread count decides the order of sums, and so the rounding.
            ticket.threads = ticket.threads or self.widen(ticket)
        return answered + [ticket for card in self._cards.values() for ticket in card.advance()]

    def widen(self, ticket: Ticket) -> int:
        """Add the cores that have become spare since it started, and return all that it has."""
        ticket.cores = max(ticket.cores, self._share_of_cores(ticket))
        return ticket.cores

    def waits(self) -> Counter[Wait]:
        for_one = any(ticket.alone for ticket in (*self._queue, *self._seated))
        waits = Counter([Wait.ALONE if for_one else Wait.SEAT] * len(self._queue))
        for ticket in self._door.waiting:
            fits_host = self._fit_the_host([*self._door.holders, ticket])
            waits[Wait.CARD if fits_host and ticket.card is not None else Wait.HOST] += 1
        waits[Wait.CARD] += sum(len(card.turns.waiting) for card in self._cards.values())
        return +waits

    def running(self) -> int:
        return len(self._queue) + len(self._seated) - self.waits().total()

    def _fit(self, tickets: Sequence[Ticket]) -> bool:
        card = tickets[-1].card
        neighbours = [ticket for ticket in tickets if ticket.card == card]
        fit_the_card = card is None or self._cards[card].has_room_for(neighbours)
        return fit_the_card and self._fit_the_host(tickets)

    def _fit_the_host(self, tickets: Sequence[Ticket]) -> bool:
        return len(tickets) == 1 or sum(t.host_bytes for t in tickets) <= self._host_memory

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
            elif cards and len(self._on(cards[0])) < self._cases_per_card:
                self._take_seat(ticket, cards[0])

    def _live_cards(self, ticket: Ticket) -> list[int | None]:
        if not ticket.cards:
            return [None]
        return [card for card in ticket.cards if card not in self.retired]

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
            return self.cores
        at_once = min(self.expected or self.cores, self._cases_per_card * len(cards))
        fair = int(self.cores // max(at_once, len(self._seated)))
        spare = self.cores - sum(other.cores or 1 for other in self._seated if other is not ticket)
        return max(1, min(fair, spare))
