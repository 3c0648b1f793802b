"""A baseline as the old side of a comparison.

Not through `Expectations`, which needs packages that the commands do without.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.reports import phrases
from pytest_e2e_accuracy.result import Attempt, Outcome, Result, RunResults, Status
from pytest_e2e_accuracy.selection.baselines.lookup import Baseline, is_named_for
from pytest_e2e_accuracy.selection.tables.table import Notify


class Recorded:
    def __init__(self, path: Path, notify: Notify) -> None:
        self._path = path
        self._notify = cache(notify)  # Each notice once.
        self._baseline = cache(lambda suite, backend: Baseline(path, suite, self._notify, backend))

    def before(self, runs: Sequence[RunResults], against_first: bool) -> list[RunResults]:
        """The baseline as a run, then the runs. Those that are held against it go by its word."""
        count = len(runs) if against_first else 1
        judged = [self._judge(run) for run in runs[:count]]
        recorded = {r.case.id: r for run in judged for r in self._expected_of(run)}
        return [RunResults(tuple(recorded.values())), *judged, *runs[count:]]

    def _judge(self, run: RunResults) -> RunResults:
        """The run as it would have ended under this baseline, and no rules."""
        ran = [result.case for result in run.results if result.status is not Status.SKIPPED]
        covered = self._covered(run)
        silent = sorted({case.category for case in ran} - covered.keys())
        gap = f"{self._path}: no baseline for {phrases.some(silent, 3)}"
        if silent and not covered:
            raise InputError(f"{gap} on {ran[0].device}")
        if silent:
            self._notify(gap)
        results = (self._judged(r) if r.case.category in covered else r for r in run.results)
        return replace(run, results=tuple(results))

    def _expected_of(self, run: RunResults) -> list[Result]:
        """What it records of the run's categories. A model without a row should pass."""
        covered = self._covered(run)
        recorded = {
            result.case.id.casefold(): self._expected(result, result.case)
            for result in run.results
            if result.case.category in covered
        }
        for like in covered.values():
            file = self._of(like.case).file_for(like.case)
            assert file
            for first, *_ in file.entries.values():
                case = replace(like.case, model=first.row.cell(file.name_column))
                if file.entries_of(case):
                    recorded.setdefault(case.id.casefold(), self._expected(like, case))
        return list(recorded.values())

    def _of(self, case: Case) -> Baseline:
        return self._baseline(case.suite, case.backend)

    def _covered(self, run: RunResults) -> dict[str, Result]:
        """A result from each category that the baseline speaks of."""
        suites = {result.case.suite for result in run.results}
        # A file that is named after one of a merged run's suites is for that suite alone.
        suites = {suite for suite in suites if is_named_for(self._path, suite)} or suites
        kinds = {r.case.category: r for r in run.results if r.case.suite in suites}
        return {name: r for name, r in kinds.items() if self._of(r.case).file_for(r.case)}

    def _status(self, case: Case) -> Status:
        file = self._of(case).file_for(case)
        column, entries = (file.status_column(case), file.entries_of(case)) if file else ("", [])
        return entries[0].statuses[column] if entries and column else Status.PASS

    def _judged(self, result: Result) -> Result:
        if result.status in (Status.PASS, Status.SKIPPED):
            return result
        recorded = self._status(result.case)
        deciding = result.attempts if result.repeated else [result.decisive]
        is_known = all(a.status in (Status.PASS, recorded) and not a.is_our_error for a in deciding)
        return replace(result, outcome=Outcome.EXPECTED_FAILURE if is_known else Outcome.FAILED)

    def _expected(self, like: Result, case: Case) -> Result:
        """With the settings of `like`, since a baseline records none."""
        status = self._status(case)
        outcome = Outcome.PASSED if status is Status.PASS else Outcome.EXPECTED_FAILURE
        attempt = Attempt(status, size=like.decisive.size, seed=like.attempts[0].seed)
        return Result(case, (attempt,), outcome, repeated=like.repeated)
