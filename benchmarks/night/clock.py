"""Runs blocking functions side by side, one at a time, on a simulated clock."""

from __future__ import annotations

import heapq
import itertools
import threading
from collections.abc import Callable


class DeadlockError(Exception):
    pass


class Task:
    def __init__(self, clock: Clock, work: Callable[[Task], None]) -> None:
        self.error: BaseException | None = None
        self.is_over = False
        self._clock, self._work, self._turn = clock, work, threading.Semaphore(0)
        threading.Thread(target=self._live, daemon=True).start()

    def sleep(self, seconds: float) -> None:
        self._clock.wake(self, seconds)
        self.wait()

    def wait(self) -> None:
        """Until the clock is told to wake it."""
        self._clock.control.release()
        self._turn.acquire()

    def step(self) -> None:
        self._turn.release()
        self._clock.control.acquire()

    def _live(self) -> None:
        self._turn.acquire()
        try:
            self._work(self)
        except BaseException as error:
            self.error = error
        self.is_over = True
        self._clock.control.release()


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self.control = threading.Semaphore(0)
        self._events: list[tuple[float, int, Task]] = []
        self._order = itertools.count()
        self._tasks: list[Task] = []

    def start(self, work: Callable[[Task], None]) -> None:
        self._tasks.append(Task(self, work))
        self.wake(self._tasks[-1])

    def wake(self, task: Task, after: float = 0.0) -> None:
        heapq.heappush(self._events, (self.now + after, next(self._order), task))

    def run(self, until: float = float("inf")) -> None:
        while self._events and self._events[0][0] <= until:
            self.now, _, task = heapq.heappop(self._events)
            task.step()
            if task.error:
                raise task.error
        if self._events:
            self.now = until
        elif not all(task.is_over for task in self._tasks):
            raise DeadlockError(f"everything waits, at {self.now:.0f} s")
