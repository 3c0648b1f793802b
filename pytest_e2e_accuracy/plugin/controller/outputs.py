"""The result files: tried before the run, kept readable during it, and completed after it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import pytest

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.plugin.controller.ledger import Ledger
from pytest_e2e_accuracy.plugin.controller.old_reports import OldReports
from pytest_e2e_accuracy.plugin.controller.report_files import (
    is_ordinary,
    junit_path,
    locked,
    try_files,
    try_folder,
)
from pytest_e2e_accuracy.plugin.fixture.results import FixtureResults
from pytest_e2e_accuracy.plugin.options.run_spec import RunSpec
from pytest_e2e_accuracy.reports.csv_folder import write_csvs
from pytest_e2e_accuracy.reports.html import write_html
from pytest_e2e_accuracy.reports.json_file import RunWriter, write_run
from pytest_e2e_accuracy.reports.junit import write_junit
from pytest_e2e_accuracy.result import Outcome, Result
from pytest_e2e_accuracy.textfile import cannot_write


class Outputs:
    def __init__(self, config: pytest.Config, spec: RunSpec, ledger: Ledger) -> None:
        self._spec = spec
        self._ledger = ledger
        self._fail_on_flaky = config.getoption("fail_on_flaky", False)
        self._junit = junit_path(config.option)
        self._old = OldReports.of(config)
        self._writer: RunWriter | None = None
        self.errors: list[str] = []
        self.fixture = FixtureResults()
        ledger.on_begin.append(self._open)
        ledger.on_result.append(self._add)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Make sure that everything can be written, and that no other run writes our files."""
        settings = self._spec.settings
        files = try_files(settings.json, settings.html, self._junit)
        for folder in filter(None, (settings.csv, settings.artifacts, settings.cache_dir)):
            try_folder(folder.resolve(), folder)
        with ExitStack() as locks:
            for path in filter(is_ordinary, files):
                locks.enter_context(locked(path))
            yield

    def finish(self) -> None:
        """Call this after pytest has written its own junit file."""
        settings, run = self._spec.settings, self._ledger.run()
        if not self._ledger.begun:
            if settings.resume:
                return
            # Stopped early. What an earlier run wrote must not pass for this run's results.
            run = replace(run, selected=tuple(self._spec.cases))
        if settings.json:
            with self._noting_errors():
                write_run(settings.json, self.fixture.added_to(run))
        if self._junit:
            with self._noting_errors():
                write_junit(
                    self._junit, run, red=self._is_red, merge_into_existing=self._ledger.begun
                )
        if settings.csv and run.results:  # The old rows of lost cases are gone already.
            with self._noting_errors():
                write_csvs(settings.csv, replace(run, selected=()), self._old.selection)
        if settings.html:
            with self._noting_errors():
                write_html(settings.html, self.fixture.added_to(run))

    def _open(self) -> None:
        # If this run is killed, the last one's green reports must not be left in their place.
        for report in (self._junit, self._spec.settings.html):
            if report and report.is_file():
                try:
                    report.resolve().unlink(missing_ok=True)
                except OSError as error:
                    raise cannot_write(report, error) from error
        cases = (self._spec.cases[case_id] for case_id in self._ledger.selected)
        device = self._ledger.probe.device
        self._old.begin(self._spec.settings.csv, [replace(case, device=device) for case in cases])
        path = self._spec.settings.json
        if path and is_ordinary(path):
            self._writer = RunWriter(path, self._ledger.run())

    def _add(self, result: Result) -> None:
        # A full disk must not end the night: `finish` writes everything again, and tells.
        if self._writer:
            with suppress(InputError):
                self._writer.add(result)

    def _is_red(self, result: Result) -> bool:
        flaky = result.outcome is Outcome.FLAKY
        return self._spec.is_red(result) or (flaky and self._fail_on_flaky)

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.errors.append(str(error))
