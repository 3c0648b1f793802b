"""Registers the features that this process needs, around pytest's main function."""

from __future__ import annotations

import sys
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.plugin.controller import exit_code
from pytest_e2e_accuracy.plugin.controller.old_reports import OldReports
from pytest_e2e_accuracy.plugin.controller.report_files import try_files
from pytest_e2e_accuracy.plugin.options import table
from pytest_e2e_accuracy.plugin.options.arguments import UNJUDGED
from pytest_e2e_accuracy.plugin.options.early import DRY_RUNS
from pytest_e2e_accuracy.plugin.options.run_spec import RunSpec, make_spec
from pytest_e2e_accuracy.plugin.options.usage import usage_errors
from pytest_e2e_accuracy.plugin.worker.collection import Collection
from pytest_e2e_accuracy.reports.escape import one_line

if TYPE_CHECKING:
    from pytest_e2e_accuracy.plugin.controller.ledger import Ledger

# All but the first are for the fixture.
_OF_USE_WITHOUT_A_SUITE = (
    "suite",
    "dtypes",
    "modes",
    "variants",
    "ranks",
    "device",
    "reference_device",
    "backend",
    "imports",
    "options",
    "seed",
    "tolerance",
    "min_compiled",
    "end_to_end_only",
    "json",
    "html",
    "meta",
)


def run_session(config: pytest.Config) -> Generator[None, int, int]:
    """The body of a `pytest_cmdline_main` wrapper."""
    if hasattr(config, "workerinput"):
        from pytest_e2e_accuracy.plugin.xdist.node import Worker

        config.pluginmanager.register(Worker(config))
        return (yield)
    old_reports = OldReports.of(config)
    old_reports.clear(config.option, config.invocation_params.args)
    ledger = None
    bisecting = config.option.e2e_bisect or config.getini("e2e_bisect")
    try:
        with usage_errors():
            ledger = _activate(config)
        code = yield
    except pytest.UsageError as error:
        if not (ledger and ledger.begun):
            old_reports.clear_junit()
        if not bisecting:
            raise
        print("This commit cannot be judged:", *error.args, file=sys.stderr)
        raise SystemExit(UNJUDGED) from error  # A wrapper may not return before it has yielded.
    if code == pytest.ExitCode.OK and ledger and not ledger.begun:
        # A conftest has called `pytest.exit(returncode=0)` before the session began.
        print("No case of the suite was run.", file=sys.stderr)
        code = pytest.ExitCode.NO_TESTS_COLLECTED
    return exit_code.safe_for_git(code) if bisecting else code


def _activate(config: pytest.Config) -> Ledger | None:
    """None if no case is meant to run."""
    settings = table.read_settings(config)
    if not settings.suite:
        typed = table.typed_flags(config)
        if idle := [flag for name, flag in typed.items() if name not in _OF_USE_WITHOUT_A_SUITE]:
            raise InputError(f"{idle[0]} does nothing without --e2e-suite")
        is_dry = any(config.getoption(name, False) for name in DRY_RUNS)
        if (settings.json or settings.html) and not is_dry:
            _write_files_of_the_fixture(config, settings)
        return None

    spec = make_spec(config, settings)
    collection = Collection(spec)
    config.pluginmanager.register(collection)
    if any(config.getoption(name, False) for name in DRY_RUNS):
        if hasattr(config.option, "numprocesses"):
            config.option.numprocesses = 0
        config.pluginmanager.register(_DryRunNotices(spec))
        return None

    # Imported late, to keep --collect-only quick.
    from pytest_e2e_accuracy.plugin.controller.session import Controller
    from pytest_e2e_accuracy.plugin.worker.single_process import SingleProcess
    from pytest_e2e_accuracy.plugin.xdist.distribution import Distribution
    from pytest_e2e_accuracy.plugin.xdist.worker_options import choose_workers

    controller = Controller(config, spec, collection)
    processes = Distribution if choose_workers(config, spec) else SingleProcess
    for plugin in (controller, controller.ledger, controller.fixture, processes(controller)):
        config.pluginmanager.register(plugin)
    return controller.ledger


def _write_files_of_the_fixture(config: pytest.Config, settings: table.Settings) -> None:
    from pytest_e2e_accuracy.plugin.fixture.results import FilesWithoutSuite, FixtureResults

    typed = [flag for name, flag in table.typed_flags(config).items() if name in ("json", "html")]
    if typed:
        try_files(settings.json, settings.html)
    config.pluginmanager.register(results := FixtureResults())
    config.pluginmanager.register(FilesWithoutSuite(settings, results, typed))


class _DryRunNotices:
    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec

    # After the list of cases, which scripts read up to its first empty line.
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for notice in self._spec.notices:
            terminalreporter.line(one_line(f"note: {notice}"), yellow=True)
