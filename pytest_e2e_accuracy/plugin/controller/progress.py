"""Lines in the terminal while the run goes on."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping

import pytest

from pytest_e2e_accuracy.plugin.controller.ledger import Ledger
from pytest_e2e_accuracy.reports.escape import one_line
from pytest_e2e_accuracy.reports.speed import progress
from pytest_e2e_accuracy.result import Outcome, Result

_SECONDS_BETWEEN_LINES = 10
_LONGEST_SILENCE = 30


def say(config: pytest.Config, line: str, **markup: bool) -> None:
    """A line of its own, also in the middle of pytest's dots."""
    if terminal := config.pluginmanager.get_plugin("terminalreporter"):
        terminal.ensure_newline()
        if config.get_terminal_writer().width_of_current_line:
            terminal.line("")
        terminal.line(one_line(line), **markup)
        terminal.flush()


def time_left(waiting: Iterable[float], running: Iterable[float], workers: int) -> float:
    """From the seconds that each case still needs. No case can be split over workers."""
    needs = [*waiting, *(max(seconds, 0) for seconds in running)]
    return max([sum(needs) / workers, *needs])


def still_needs(expected: float, spent: float) -> float:
    """A case that is overdue is seldom about to end."""
    return max(expected - spent, spent / 5)


class Progress:
    def __init__(
        self, config: pytest.Config, ledger: Ledger, estimate: Callable[[str], float]
    ) -> None:
        self._config = config
        self._ledger = ledger
        self._estimate = estimate
        self._started: dict[str, float] = {}
        self.workers = 1
        self.waits: Callable[[], Mapping[str, int]] = dict
        """How many cases on this machine wait, by what for."""
        self._lock = threading.Lock()
        self._estimated = self._took = 0.0
        self._last_line = -math.inf
        ledger.on_result.append(self._finished)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """While every case waits or compiles, no hook is called."""
        over = threading.Event()

        def break_silences() -> None:
            while not over.wait(_SECONDS_BETWEEN_LINES):
                if self._started:
                    self._show(_LONGEST_SILENCE)

        if not self._config.getoption("usepdb", False):
            threading.Thread(target=break_silences, daemon=True).start()
        try:
            return (yield)
        finally:
            with self._lock:
                over.set()

    # Before pytest starts the case's own line, and after it has ended the last one's.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if nodeid in self._ledger.selected:
            self._started.setdefault(nodeid, time.monotonic())
        if self._took or len(self._started) == min(self.workers, len(self._ledger.unfinished)):
            self._show()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self) -> None:
        # At the tail nothing more starts.
        if self._started and len(self._started) == len(self._ledger.unfinished):
            self._show()

    def pytest_report_teststatus(
        self, report: pytest.TestReport | pytest.CollectReport
    ) -> tuple[str, str, tuple[str, dict[str, bool]]] | None:
        result = self._ledger.results.get(report.nodeid)
        if result and result.outcome is Outcome.FLAKY and report.when == "call" and report.passed:
            return "passed", ".", ("FLAKY", {"yellow": True})
        return None

    def _finished(self, result: Result) -> None:
        start = self._started.pop(result.case.id, None)
        # One that stopped early says nothing about the pace of the others.
        if start is not None and result.attempts and result.decisive.findings:
            if not self._took:  # The first measured time corrects the estimate most.
                self._last_line = -math.inf
            self._estimated += self._estimate(result.case.id)
            self._took += time.monotonic() - start

    def _show(self, silence: float = _SECONDS_BETWEEN_LINES) -> None:
        with self._lock:
            now, unfinished = time.monotonic(), self._ledger.unfinished
            if (
                unfinished
                and self._config.get_verbosity() >= 0
                and now - self._last_line >= silence
            ):
                self._last_line = now
                say(self._config, self._line(now, unfinished, dict(self._started)), cyan=True)

    def _line(self, now: float, unfinished: list[str], started: dict[str, float]) -> str:
        # The first to finish are those that were overrated, so the others must count too.
        spent = [(now - at, self._estimate(id_)) for id_, at in started.items()]
        took = self._took + sum(seconds for seconds, _ in spent)
        pace = took / ((self._estimated + sum(map(min, spent))) or took or 1) or 1.0
        pending = [self._estimate(id_) * pace for id_ in unfinished if id_ not in started]
        running = [still_needs(estimate * pace, seconds) for seconds, estimate in spent]
        total, left = len(self._ledger.selected), time_left(pending, running, self.workers)
        return progress(total - len(unfinished), len(running), total, left, self.waits())
