"""Lines in the terminal while the run goes on."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Generator, Mapping

import pytest

from pytest_e2e_accuracy.plugin.controller.forecast import Forecast
from pytest_e2e_accuracy.plugin.controller.held_back import HeldBack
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


class Progress:
    def __init__(
        self, config: pytest.Config, ledger: Ledger, estimate: Callable[[str], float]
    ) -> None:
        self._config = config
        self._ledger = ledger
        self.forecast = Forecast(estimate)
        self.held_back = HeldBack()
        self.workers = 1
        self.waits: Callable[[], Mapping[str, int]] = dict
        """How many cases on this machine wait, by what for."""
        self._lock = threading.Lock()
        self._last_line = -math.inf
        ledger.on_result.append(self._finished)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """While every case waits or compiles, no hook is called."""
        over = threading.Event()

        def break_silences() -> None:
            while not over.wait(_SECONDS_BETWEEN_LINES):
                if self.forecast.started:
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
        started = self.forecast.started
        if nodeid in self._ledger.selected:
            started.setdefault(nodeid, time.monotonic())
        due = min(self.workers, len(self._ledger.unfinished)) - self.held_back.count
        have_all_begun = len(started) == due
        if self.forecast.knows_the_pace or have_all_begun:
            self._show()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self) -> None:
        # At the tail nothing more starts.
        if 0 < len(self.forecast.started) == len(self._ledger.unfinished):
            self._show()

    def pytest_report_teststatus(
        self, report: pytest.TestReport | pytest.CollectReport
    ) -> tuple[str, str, tuple[str, dict[str, bool]]] | None:
        result = self._ledger.results.get(report.nodeid)
        if result and result.outcome is Outcome.FLAKY and report.when == "call" and report.passed:
            return "passed", ".", ("FLAKY", {"yellow": True})
        return None

    def _finished(self, result: Result) -> None:
        # One that stopped early says nothing about the pace of the others.
        is_telling = bool(result.attempts and result.decisive.findings)
        if is_telling and not self.forecast.knows_the_pace:  # The first corrects the most.
            self._last_line = -math.inf
        worked = sum(attempt.seconds for attempt in result.attempts) if is_telling else None
        self.forecast.finish(result.case.id, time.monotonic(), worked)

    def _show(self, silence: float = _SECONDS_BETWEEN_LINES) -> None:
        with self._lock:
            now, unfinished = time.monotonic(), self._ledger.unfinished
            if (
                unfinished
                and self._config.get_verbosity() >= 0
                and now - self._last_line >= silence
            ):
                self._last_line = now
                say(self._config, self._line(now, unfinished), cyan=True)

    def _line(self, now: float, unfinished: list[str]) -> str:
        total = len(self._ledger.selected)
        running = len(self.forecast.started) + self.held_back.count
        left = self.forecast.seconds_left(now, unfinished, self.workers)
        return progress(total - len(unfinished), running, total, left, self.waits())
