"""Clears an earlier run's reports at once, so that no usage error or kill leaves them standing."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.plugin.controller.report_files import junit_path, locked
from pytest_e2e_accuracy.plugin.options import table
from pytest_e2e_accuracy.plugin.options.early import DRY_RUNS
from pytest_e2e_accuracy.plugin.options.intent import Intent
from pytest_e2e_accuracy.reports import csv_folder
from pytest_e2e_accuracy.reports.escape import one_line


class OldReports:
    """It raises no error until the run begins: the run's own checks tell what is wrong."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._intent: Intent | None = None
        self._inputs: list[Path] = []
        self._junit: Path | None = None
        self._set_aside: Path | None = None
        self._rows: list[csv_folder.Line] = []
        config.add_cleanup(self._close)

    @classmethod
    def of(cls, config: pytest.Config) -> OldReports:
        if _KEY not in config.stash:
            config.stash[_KEY] = cls(config)
        return config.stash[_KEY]

    @property
    def selection(self) -> str:
        return self._intent.selection if self._intent else ""

    def clear(self, options: Namespace, args: Sequence[str]) -> None:
        """Call it again once conftests have had their say: one may name the suite."""
        is_dry = any(getattr(options, name, False) for name in (*DRY_RUNS, "help", "version"))
        if is_dry or self._intent:
            return
        settings = table.read_leniently(self._config, options)
        paths = (settings.expected, settings.durations, settings.json if settings.resume else None)
        self._inputs = [_real(path) for path in paths if path]
        typed = {str(arg).partition("=")[0] for arg in self._config.invocation_params.args}
        # Without a suite, a report in the ini file may be for other tests than these.
        if settings.suite or "--e2e-json" in typed:
            with self._old(settings.json, b"{") as path:
                if path:
                    path.replace(_stale(path))
                    self._set_aside = path
        if settings.suite or "--e2e-html" in typed:
            self._remove(settings.html)
        if settings.suite or any(flag.startswith("--e2e-") for flag in typed):
            self._junit = junit_path(options)
            self._remove(self._junit)
        if settings.suite or "--e2e-csv" in typed:
            self._intent = Intent(settings, options, args)
            self._take_rows(self._intent.may_have_written)

    def clear_junit(self) -> None:
        """pytest writes one even if no test ran, and with no failure in it."""
        self._remove(self._junit)

    def doubt_the_machine(self) -> None:
        """The probe has failed, so the device or the backend may be a slip for the usual one."""
        if self._intent and not self._rows:
            self._take_rows(self._intent.may_have_selected)

    def begin(self, folder: Path | None, cases: Iterable[Case]) -> None:
        """Now that the run's cases are known, the rows of all others go back."""
        self._discard_stale()
        if folder:
            with csv_folder.opened(folder) as files:
                files.put_back(self._rows)
                files.remove(cases)

    def _take_rows(self, is_wanted: Callable[[csv_folder.Line], bool]) -> None:
        folder = self._intent and self._intent.settings.csv
        if folder and os.path.isdir(folder):
            with suppress(InputError), csv_folder.opened(folder) as files:
                self._rows += files.take(is_wanted, spared=self._inputs)

    def _remove(self, report: Path | None) -> None:
        with self._old(report, b"<") as path:
            if path:
                path.unlink()

    @contextmanager
    def _old(self, report: Path | None, opening: bytes) -> Iterator[Path | None]:
        """None for what must stay: an input, another run's report, or a file that is no report."""
        with suppress(OSError), ExitStack() as stack:
            old = None
            with suppress(InputError, OSError):
                if report and _is_report(path := _real(report), opening):
                    stack.enter_context(locked(path))
                    old = None if path in self._inputs else path
            yield old

    def _discard_stale(self) -> None:
        if self._set_aside:
            with suppress(OSError):
                _stale(self._set_aside).unlink()
        self._set_aside = None

    def _close(self) -> None:
        if self._set_aside and not self._set_aside.exists():
            note = f"note: the earlier results are now in {_stale(self._set_aside)}"
            print(one_line(note), file=sys.stderr)
        else:
            self._discard_stale()


_KEY = pytest.StashKey[OldReports]()


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _stale(results: Path) -> Path:
    """The other reports can be made again from this one."""
    return results.with_name(f"{results.name}.stale")


def _is_report(path: Path, opening: bytes) -> bool:
    """An option that lacks its value takes the next word, which may be the user's test file."""
    if not (path.is_file() and os.access(path, os.W_OK)):
        return False
    with path.open("rb") as file:
        return file.read(100).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(opening)
