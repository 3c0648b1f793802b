"""An xdist scheduler that hands out one case at a time, in the order that suits the machine.

An xdist worker starts a test only once it holds the next one too. That binds a case to a worker
long before the worker is free, and leaves others idle at the end. So each case is sent twice: the
second copy is only there to be the next one, and `SecondCopies` drops it on the worker.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import pytest

from pytest_e2e_accuracy.isolation.scheduling.order import Demand, Order

Node = Any


class OneAtATime:
    """Implements `xdist.scheduler.Scheduling`. All workers hold the same ids, in any order."""

    def __init__(
        self,
        config: pytest.Config,
        workers: int,
        order: Order,
        demand: Callable[[str], Demand],
        has_result: Callable[[str], bool],
    ) -> None:
        self.config = config
        self.kept_for_the_end: list[str] = []
        """Filled once the cases are known."""
        self.on_held_back: Callable[[int, int], None] = lambda count, begun: None
        self._workers = workers
        self._order = order
        self._demand = cache(demand)
        self._has_result = has_result
        self._collections = 0
        self._indices: dict[Node, dict[str, int]] = {}
        self._running: dict[Node, str] = {}
        self._pending: list[str] = []
        self._scheduling = False

    @property
    def nodes(self) -> list[Node]:
        return list(self._indices)

    @property
    def collection_is_completed(self) -> bool:
        return self._collections >= self._workers

    @property
    def has_pending(self) -> bool:
        return self._scheduling and bool(self._pending or self._running)

    @property
    def tests_finished(self) -> bool:
        return self._scheduling and not self.has_pending

    def add_node(self, node: Node) -> None:
        self._indices[node] = {}

    def add_node_collection(
        self, node: Node, collection: Sequence[str], group_names: object = None
    ) -> None:
        self._indices[node] = {node_id: index for index, node_id in enumerate(collection)}
        if not self._collections:
            self._pending += sorted(collection, key=lambda id_: self._order.rank(self._demand(id_)))
            later = self._order.kept_for_the_end(*self._demands())
            self.kept_for_the_end += (self._pending[position] for position in later)
        self._collections += 1

    def schedule(self) -> None:
        is_first_round, self._scheduling = not self._scheduling, True
        for node in self._indices:
            # All start at once, so a case too many could take the memory of the longest one.
            if not (is_first_round and self._order.is_full(*self._demands())):
                self._feed(node)
        free = len(self._indices) - len(self._running) if is_first_round else 0
        self.on_held_back(min(free, len(self._pending)), len(self._running))

    def mark_test_complete(self, node: Node, item_index: int, duration: float = 0) -> None:
        # The second copy is reported too, after the next case was sent.
        if node in self._running and self._indices[node][self._running[node]] == item_index:
            del self._running[node]
            self.schedule()

    def mark_test_pending(self, item: str) -> None:
        self._pending.insert(0, item)
        self.schedule()

    def remove_node(self, node: Node) -> str | None:
        """The case that went down with the worker, if any."""
        del self._indices[node]
        running = self._running.pop(node, None)
        return running if running and not self._has_result(running) else None

    def _demands(self) -> tuple[list[Demand], list[Demand]]:
        """Of the pending cases, and of those that run."""
        return [*map(self._demand, self._pending)], [*map(self._demand, self._running.values())]

    def _feed(self, node: Node) -> None:
        if node in self._running or node.shutting_down:
            return
        if self._pending and self._indices[node]:
            position = self._order.choose(*self._demands())
            index = self._indices[node][self._pending[position]]
            with suppress(OSError):  # The worker is dead, and xdist is about to replace it.
                node.send_runtest_some([index, index])
                self._running[node] = self._pending.pop(position)


class SecondCopies:
    """The worker's half of `OneAtATime`."""

    def __init__(self) -> None:
        self._just_ran: pytest.Item | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if nextitem is item:
            # With itself as the next item, pytest would not tear it down.
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
            self._just_ran = item
            return True
        return True if item is self._just_ran else None
