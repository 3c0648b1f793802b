"""Runs case items, in a worker or in a run without workers, and gives pytest their outcomes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import TextIO

import pytest

from pytest_e2e_accuracy.plugin.worker import artifacts
from pytest_e2e_accuracy.plugin.worker.case_runner import CaseRunner, wants_debug_output
from pytest_e2e_accuracy.plugin.worker.debugger import InProcessRunner
from pytest_e2e_accuracy.plugin.worker.item import EXECUTION, CaseFailure, CaseItem, FinalFailure
from pytest_e2e_accuracy.plugin.worker.reruns import Reruns, allow_reruns, spare_final_failures
from pytest_e2e_accuracy.plugin.worker.settling import expectation_of
from pytest_e2e_accuracy.plugin.xdist import transport
from pytest_e2e_accuracy.reports.text import describe
from pytest_e2e_accuracy.result import Outcome, Result

_RERUNS = pytest.StashKey[Reruns]()
_RESULT = pytest.StashKey[Result]()
"""So far: a rerun adds an attempt to it."""


def output_stream(config: pytest.Config) -> Callable[[str], None] | None:
    """Under `-s`, where a child's output goes. xdist takes a worker's stdout for itself."""
    if config.getoption("capture", "no") != "no":
        return None
    return partial(_write, sys.stderr if hasattr(config, "workerinput") else sys.stdout)


def _write(stream: TextIO, text: str) -> None:
    stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
    stream.flush()


class Execution:
    def __init__(
        self, config: pytest.Config, runner: CaseRunner, controller_root: Path | None = None
    ) -> None:
        """`controller_root` is for a remote worker: where its evidence is to end up."""
        self._runner = runner
        self._controller_root = controller_root
        config.stash[EXECUTION] = self
        spare_final_failures(config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        spec, probe = self._runner.spec, self._runner.probe
        if isinstance(item, CaseItem) and _RERUNS not in item.stash:
            single = spec.settings.repeat or spec.settings.bisect
            expectation = expectation_of(spec, probe, item.case)
            item.stash[_RERUNS] = Reruns() if single else allow_reruns(item, expectation)

    def run(self, item: CaseItem) -> None:
        runner = self._runner
        earlier = item.stash[_RESULT].attempts if _RESULT in item.stash else ()
        result = runner.run(item.case, earlier)
        if reason := runner.reason_to_stop(result):
            item.session.shouldfail = transport.encodable(reason)
        failed = result.outcome is Outcome.FAILED and not reason
        again = failed and item.stash[_RERUNS].follow(result, describe(result))
        if failed and not again and runner.spec.settings.triage:
            result = runner.triage(result)
        if self._controller_root:
            moves = {str(runner.root): str(self._controller_root), runner.source: item.case.source}
            result = transport.relocate(result, moves)
        item.stash[_RESULT] = result

        if wants_debug_output() and not runner.on_output:
            log = transport.encodable(result.decisive.output_tail)
            item.add_report_section("call", f"end of the log, attempt {len(result.attempts)}", log)
        if runner.spec.is_red(result):
            failure = (CaseFailure if again else FinalFailure)(_message(result))
            if isinstance(runner, InProcessRunner):
                runner.stop(failure)
            raise failure

    # The innermost wrapper, so that other plugins see the outcome that we mean.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        ran = not call.excinfo or call.excinfo.errisinstance(CaseFailure)
        if isinstance(item, CaseItem) and call.when == "call" and ran:
            transport.attach_result(report, item.stash[_RESULT])
            if self._controller_root:
                folder = artifacts.case_folder(self._runner.root, item.case)
                transport.attach_evidence(report, folder)
            if not call.excinfo:
                _mark_outcome(report, item.stash[_RESULT])
        return report

    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        # A worker lives all night, and a result has a finding for each key.
        if _RESULT in item.stash and item.stash[_RESULT].outcome is not Outcome.FAILED:
            del item.stash[_RESULT]


def _message(result: Result) -> str:
    text = describe(result)
    if result.outcome is Outcome.NEWLY_PASSING:
        text = f"newly passing, which is red under --e2e-strict: {text}"
    return transport.encodable(text)


def _mark_outcome(report: pytest.TestReport, result: Result) -> None:
    reason = transport.encodable(result.reason)
    if result.outcome is Outcome.SKIPPED:
        report.outcome = "skipped"
        report.longrepr = (report.location[0], 0, f"Skipped: {result.case.model}: {reason}")
    elif result.outcome is Outcome.EXPECTED_FAILURE:
        report.outcome = "skipped"
        report.longrepr = _message(result)
        report.wasxfail = reason
    elif result.outcome is Outcome.NEWLY_PASSING:
        report.wasxfail = reason
