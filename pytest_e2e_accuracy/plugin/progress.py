"""Lines in the terminal while the run goes on."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable

import pytest

from pytest_e2e_accuracy.plugin.ledger import Ledger
from pytest_e2e_accuracy.reports.escape import one_line
from pytest_e2e_accuracy.reports.text import progress
from pytest_e2e_accuracy.result import Outcome, Result

_SECONDS_BETWEEN_LINES = 10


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


class Progress:
    def __init__(
        self, config: pytest.Config, ledger: Ledger, estimate: Callable[[str], float]
    ) -> None:
        self._config = config
        self._ledger = ledger
        self._estimate = estimate
        self._started: dict[str, float] = {}
        self.workers = 1
        self._estimated = self._took = 0.0
        self._last_line = -math.inf
        ledger.on_result.append(self._finished)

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
        if start is not None and result.outcome is not Outcome.SKIPPED:
            if not self._took:  # The first measured time corrects the estimate most.
                self._last_line = -math.inf
            self._estimated += self._estimate(result.case.id)
            self._took += time.monotonic() - start

    def _show(self) -> None:
        now = time.monotonic()
        if self._config.get_verbosity() < 0 or now - self._last_line < _SECONDS_BETWEEN_LINES:
            return
        if not (unfinished := self._ledger.unfinished):
            return
        self._last_line = now
        pace = self._took / self._estimated if self._estimated else 1.0
        waiting = [self._estimate(id_) * pace for id_ in unfinished if id_ not in self._started]
        running = [self._estimate(id_) * pace - (now - at) for id_, at in self._started.items()]
        total = len(self._ledger.selected)
        left = time_left(waiting, running, self.workers)
        say(self._config, progress(total - len(unfinished), len(running), total, left), cyan=True)
