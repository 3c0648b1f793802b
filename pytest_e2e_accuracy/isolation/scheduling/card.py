"""One card's memory: the cases that have a context on it, and their turns."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_e2e_accuracy.isolation.scheduling.queue import Queue
from pytest_e2e_accuracy.isolation.scheduling.ticket import Ticket
from pytest_e2e_accuracy.supervision import CONTEXT, USABLE_SHARE, Grant, Holding

PATIENCE = 800
"""Emptying a card for a large turn idles many cores, and room often comes about by itself."""
_BUSY = 12
"""Cases on a card. Sending so many away before a large case has compiled idles too many cores."""
_LEAST_SHARE_FOR_TURNS = 0.3
_NEXT_TO_NOTHING = 128 * 2**20


def has_room(capacity: float, needs: Sequence[int], context: int = CONTEXT) -> bool:
    """Whether the largest of these cases can take its turn beside all their contexts."""
    largest = max(*needs, capacity * _LEAST_SHARE_FOR_TURNS)
    return len(needs) == 1 or len(needs) * context + largest <= capacity


class Card:
    def __init__(self, size: int) -> None:
        self.members: list[Ticket] = []
        """Those with a context."""
        self.turns: Queue[Ticket] = Queue(self._fit, PATIENCE)
        self._elders: dict[Ticket, set[Ticket]] = {}
        """The members at the time of each one's last request."""
        self._early: set[Ticket] = set()
        """Those that came before there was room for their large turns, and have asked for none."""
        self._served = 0
        self._size = size
        self._context = CONTEXT
        self._foreign = 0
        """What other programs hold, by the latest readings."""
        self._total = size
        """More than `size` where the user has set a limit."""

    @property
    def capacity(self) -> int:
        return int(min(self._size, self._total - self._foreign) * USABLE_SHARE)

    def has_room_for(self, tickets: Sequence[Ticket]) -> bool:
        """For the last of them, beside the others."""
        stuck = sum(ticket.stuck for ticket in tickets)
        needs = {ticket: ticket.card_bytes + stuck - ticket.stuck for ticket in tickets}
        # A case that only another program keeps out waits for it to go, while the others work.
        kept_out = {t for t in tickets if self.capacity - self._context < needs[t] < self._most}
        passed = kept_out | self._early | {*filter(self._waits_for_elders, tickets)}
        if self._may_come_early([*needs.values()]):
            passed.add(tickets[-1])
        counted = [0 if ticket in passed else needs[ticket] for ticket in tickets]
        return has_room(self.capacity, counted, self._context)

    def join(self, ticket: Ticket) -> None:
        self.members.append(ticket)
        if self._is_cramped(ticket.card_bytes, len(self.members)):
            self._early.add(ticket)

    def ask(self, ticket: Ticket, wanted: int, least: int, holding: Holding) -> None:
        # A case in the middle of its work holds memory while it waits.
        in_the_middle = ticket.grant is not None and holding.kept > _NEXT_TO_NOTHING
        self.release(ticket, holding)
        ticket.wanted, ticket.least = wanted, min(least, self._most - ticket.kept)
        ticket.card_bytes = max(ticket.card_bytes, ticket.kept + ticket.least)
        self._elders[ticket] = set(self.members)
        if 2 * (ticket.kept + ticket.least) > ticket.card_bytes:  # Its large turns have begun.
            self._early.discard(ticket)
        self.turns.join(ticket, urgent=in_the_middle)

    def release(self, ticket: Ticket, holding: Holding) -> None:
        self.turns.drop(ticket)
        was_sent_back = ticket.grant is not None and not ticket.grant.size
        ticket.stuck = holding.kept if was_sent_back else min(ticket.stuck, holding.kept)
        ticket.kept, ticket.grant = holding.kept, None
        if holding.total:
            self._learn(holding)

    def leave(self, ticket: Ticket) -> None:
        self.turns.drop(ticket)
        self._elders.pop(ticket, None)
        self._early.discard(ticket)
        if ticket in self.members:
            self.members.remove(ticket)
            self._served += 1

    def advance(self) -> list[Ticket]:
        """Those whose wait for a turn is over."""
        granted = []
        for ticket in self.turns.advance():
            self._grant(ticket, self._portion(ticket))
            granted.append(ticket)
        return granted or self._break_deadlock()

    @property
    def _most(self) -> int:
        """For a case that has the card to itself."""
        return int(self._size * USABLE_SHARE) - self._context

    def _may_come_early(self, needs: Sequence[int]) -> bool:
        """Those that must wait for room have to fit together, or they would wait for each other.

        Not at the start of a run: the card is still empty then, and is best kept so for them.
        """
        if min(len(needs), self._served) < _BUSY:
            return False
        cramped = [need for need in needs if self._is_cramped(need, len(needs))]
        return bool(cramped) and has_room(self.capacity, cramped, self._context)

    def _is_cramped(self, need: int, contexts: int) -> bool:
        return not has_room(self.capacity, [need] * contexts, self._context)

    def _waits_for_elders(self, ticket: Ticket) -> bool:
        """While their contexts keep it out anyway, a newcomer costs it nothing."""
        if ticket not in self.turns.waiting or ticket.kept > _NEXT_TO_NOTHING:
            return False
        elders = self._elders[ticket].intersection(self.members).difference(self.turns.waiting)
        return ticket.least + (1 + len(elders)) * self._context > self.capacity

    def _room(self, keeping: Sequence[Ticket]) -> int:
        return self.capacity - len(self.members) * self._context - sum(t.kept for t in keeping)

    def _portion(self, ticket: Ticket) -> int:
        """It wants a margin, but not at the price of sending its neighbours away."""
        if ticket.grant:
            return ticket.grant.size
        return max(ticket.least, min(ticket.wanted, self._room(self.members)))

    def _fit(self, tickets: Sequence[Ticket]) -> bool:
        return sum(map(self._portion, tickets)) <= self._room(self.members)

    def _grant(self, ticket: Ticket, size: int, *, is_last: bool = False) -> None:
        is_last |= ticket.kept + size >= self._most
        ticket.grant = Grant(size, is_last)
        if is_last:  # Should it run out now, this tells whether a try alone could help.
            ticket.shared_card = len(self.members) > 1

    def _break_deadlock(self) -> list[Ticket]:
        waiting = list(self.turns.waiting)
        keeping = [ticket for ticket in waiting if ticket.kept > _NEXT_TO_NOTHING]
        can_free = [ticket for ticket in keeping if ticket.kept - ticket.stuck > _NEXT_TO_NOTHING]
        if can_free and len(keeping) > 1 and all(t.least > self._room(keeping) for t in keeping):
            ticket = min(can_free, key=lambda ticket: ticket.kept)
            self.turns.let_in(ticket)
            self._grant(ticket, 0)
        elif waiting and len(waiting) == len(self.members):
            # Nobody will free anything. Another program may have, since the last reading.
            ticket = min(waiting, key=lambda ticket: (ticket not in keeping, ticket.least))
            others = sum(other.kept + self._context for other in waiting if other is not ticket)
            self.turns.let_in(ticket)
            self._grant(ticket, max(self._most - others - ticket.kept, 1), is_last=True)
        else:
            return []
        return [ticket]

    def _learn(self, holding: Holding) -> None:
        """A turn may be using any part of its grant, so one reading gives only bounds."""
        self._total, count = holding.total, len(self.members)
        most = holding.total - holding.free - sum(ticket.kept for ticket in self.members)
        least = most - sum(map(self._portion, self.turns.holders))
        if all(ticket.wanted for ticket in self.members):  # They have all made their contexts.
            self._context = max(0, min(CONTEXT, most // count, max(self._context, least // count)))
        contexts = count * self._context
        self._foreign = max(0, min(max(self._foreign, least - contexts), most - contexts))
