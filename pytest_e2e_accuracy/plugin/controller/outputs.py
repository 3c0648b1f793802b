"""The result files: tried before the run, kept readable during it, and completed after it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.isolation.system.locks import try_lock
from pytest_e2e_accuracy.plugin.controller.ledger import Ledger
from pytest_e2e_accuracy.plugin.fixture.results import FixtureResults
from pytest_e2e_accuracy.plugin.options.run_spec import RunSpec
from pytest_e2e_accuracy.reports.html import write_html
from pytest_e2e_accuracy.reports.incumbent_csv import csv_path, write_csvs
from pytest_e2e_accuracy.reports.json_file import RunWriter, write_run
from pytest_e2e_accuracy.reports.junit import write_junit
from pytest_e2e_accuracy.result import Outcome, Result
from pytest_e2e_accuracy.textfile import cannot_write


class Outputs:
    def __init__(self, config: pytest.Config, spec: RunSpec, ledger: Ledger) -> None:
        self._spec = spec
        self._ledger = ledger
        self._fail_on_flaky = config.getoption("fail_on_flaky", False)
        junit = config.getoption("xmlpath", None)
        self._junit = Path(os.path.expandvars(junit)).expanduser().absolute() if junit else None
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
            _try_folder(folder.resolve(), folder)
        with ExitStack() as locks:
            for path in filter(_is_ordinary, files):
                locks.enter_context(_locked(path))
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
        if settings.csv:
            with self._noting_errors():
                write_csvs(settings.csv, run)
        if settings.html:
            with self._noting_errors():
                write_html(settings.html, self.fixture.added_to(run))

    def _open(self) -> None:
        # If this run is killed, the last one's green reports must not be left in their place.
        for report in (self._junit, self._spec.settings.html, *self._csv_files()):
            if report and report.is_file():
                try:
                    report.resolve().unlink(missing_ok=True)
                except OSError as error:
                    raise cannot_write(report, error) from error
        path = self._spec.settings.json
        if path and _is_ordinary(path):
            self._writer = RunWriter(path, self._ledger.run())

    def _csv_files(self) -> set[Path]:
        if not (folder := self._spec.settings.csv):
            return set()
        cases = (self._spec.cases[case_id] for case_id in self._ledger.selected)
        return {folder / csv_path(replace(c, device=self._ledger.probe.device)) for c in cases}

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


def try_files(*paths: Path | None) -> list[Path]:
    files = [path for path in paths if path]
    if len({path.resolve() for path in files}) < len(files):
        raise InputError("--e2e-json, --e2e-html and --junitxml each need a file of their own")
    for path in files:
        _try_file(path)
    return files


def _is_ordinary(path: Path) -> bool:
    """As opposed to a pipe or a device, such as /dev/stdout."""
    return path.is_file() or not path.exists()


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    # Not the file itself, which is replaced when it is written.
    target = path.resolve()
    marker = target.with_name(f".{target.name}.lock")
    with ExitStack() as held:
        with suppress(OSError):  # A file system without locks is no reason to refuse a run.
            marker.parent.mkdir(parents=True, exist_ok=True)
            if (lock := try_lock(marker, create=True)) is None:
                raise InputError(f"cannot write {path}: another run is writing it")
            held.callback(os.close, lock)
            held.callback(marker.unlink, missing_ok=True)
        yield


def _try_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if _is_ordinary(path):
        _try_folder(path.resolve().parent, path)
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"cannot write {path}: it is read-only")


def _try_folder(folder: Path, shown: Path) -> None:
    """Write a byte where `folder` is or would be made, and leave nothing behind."""
    try:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\n")
    except OSError as error:
        raise cannot_write(shown, error) from error
