"""The life of a run in pytest's own process: from the probe to the summary and the exit code."""

from __future__ import annotations

import time
import uuid
from collections.abc import Generator
from contextlib import ExitStack, suppress

import pytest

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.isolation.client.machine import Machine, Probe
from pytest_e2e_accuracy.isolation.scheduling.idle import Load
from pytest_e2e_accuracy.isolation.system.limits import Limits
from pytest_e2e_accuracy.plugin.controller import exit_code, signals
from pytest_e2e_accuracy.plugin.controller.ledger import Ledger
from pytest_e2e_accuracy.plugin.controller.old_reports import OldReports
from pytest_e2e_accuracy.plugin.controller.outputs import Outputs
from pytest_e2e_accuracy.plugin.controller.past_runs import History
from pytest_e2e_accuracy.plugin.controller.progress import Progress, say
from pytest_e2e_accuracy.plugin.controller.resume import resume
from pytest_e2e_accuracy.plugin.options.run_spec import RunSpec
from pytest_e2e_accuracy.plugin.options.usage import usage_errors
from pytest_e2e_accuracy.plugin.worker import artifacts
from pytest_e2e_accuracy.plugin.worker.case_runner import attach, wants_debug_output
from pytest_e2e_accuracy.plugin.worker.collection import Collection
from pytest_e2e_accuracy.reports.escape import one_line
from pytest_e2e_accuracy.reports.phrases import END_TO_END_ONLY
from pytest_e2e_accuracy.reports.speed import core_use
from pytest_e2e_accuracy.reports.text import summary
from pytest_e2e_accuracy.result import Result


class Controller:
    def __init__(self, config: pytest.Config, spec: RunSpec, collection: Collection) -> None:
        self.config = config
        self.spec = spec
        self.collection = collection
        self.run_id = uuid.uuid4().hex[:12]
        self.ledger = Ledger(spec)
        self._outputs = Outputs(config, spec, self.ledger)
        self.fixture = self._outputs.fixture
        self._resources = ExitStack()
        """Given back before the reports are written."""
        self._machine: Machine | None = None
        self._began = time.monotonic()
        self._core_use = ""
        self._on_resuming: list[str] = []
        self._said: set[str] = set()
        self._closing_lines: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    @usage_errors()
    def pytest_sessionstart(self) -> None:
        config, spec, settings = self.config, self.spec, self.spec.settings
        to_the_end = ExitStack()
        config.add_cleanup(to_the_end.close)
        to_the_end.enter_context(signals.as_interrupts())
        to_the_end.enter_context(self._outputs.claim())
        to_the_end.push(self._resources)
        if settings.resume and settings.json and settings.json.exists():
            self._on_resuming = resume(
                settings.json, spec, self.ledger, config.invocation_params.dir
            )
            self.collection.finished = frozenset(self.ledger.results)
        self.history = History(config, spec)
        self.limits = Limits(
            cases_per_card=settings.cases_per_card,
            card_memory=settings.card_memory,
            cache_dir=settings.cache_dir,
            recorded_peaks=self.history.peaks,
        )
        claim = artifacts.claim(settings.artifacts.absolute(), self.run_id, spec.cases.values())
        self.root = self._resources.enter_context(claim)
        self.progress = Progress(config, self.ledger, self.history.estimate)
        config.pluginmanager.register(self.progress)

    @usage_errors()
    def start_machine(self, workers: int) -> Machine:
        """For the cases that run on this machine. `await_probe` must follow."""
        machine = self._machine = attach(self.config, self.run_id, self.limits, owner=True)
        self._resources.callback(machine.close)
        machine.begin_probe(self.spec.template)

        def expect(*_: object) -> None:
            with suppress(InputError):  # No supervisor starts: each case will say so itself.
                machine.expect(min(workers, len(self.ledger.unfinished)))

        def load_now() -> Load | None:
            return (load := machine.load()) and self.progress.held_back.added_to(load)

        def note_core_use(_: Result) -> None:
            if not self.ledger.unfinished and (load := load_now()) and load.busy:
                results = self.ledger.results.items()
                times = [(id_, sum(a.seconds for a in each.attempts)) for id_, each in results]
                self._core_use = core_use(
                    cores=load.cores,
                    workers=workers,
                    start_up=time.monotonic() - self._began - load.seconds,
                    seconds=load.seconds,
                    busy=load.busy,
                    idle=load.idle,
                    unasked=load.unasked,
                    has_card=bool(self.ledger.probe.cards),
                    card_is_capped=bool(self.limits.card_memory),
                    longest=max(times, key=lambda pair: pair[1]),
                )

        self.progress.waits = lambda: load.waiting if (load := load_now()) else {}
        self.ledger.on_begin.append(expect)
        self.ledger.on_result += [expect, note_core_use]
        return machine

    @usage_errors()
    def await_probe(self) -> None:
        """Bad devices and backends are found here."""
        if not self._machine:
            return
        try:
            probe = self._machine.probe(self.spec.template)
        except InputError:
            OldReports.of(self.config).doubt_the_machine()
            raise
        self.meet("controller", probe)

    def meet(self, name: str, probe: Probe) -> None:
        is_new = probe not in self.ledger.probes.values()
        self.ledger.probes[name] = probe
        if not is_new:
            return
        if self.config.get_verbosity() >= 0:
            torch = f"torch {probe.versions.get('torch', '?')}"
            settings = f"backend {self.spec.template.backend}, {torch}"
            if self.spec.template.end_to_end_only:
                settings += f", {END_TO_END_ONLY}"
            self._say_once(
                f"e2e-accuracy: {self.spec.template.suite} on {probe.device}, {settings}"
            )
        for warning in probe.warnings:
            self._say_once(f"warning: {warning}", yellow=True)
        cases = self.spec.cases.values()
        on_rules = self.spec.expectations.notices_for(cases, probe.device, probe.versions)
        for notice in (*self.spec.notices, *on_rules):
            self._say_once(f"note: {notice}", yellow=True)
        if self.spec.settings.resume:
            count = len(self.collection.finished)
            self._say_once(f"resuming: {self.spec.settings.json} has results for {count} cases")
        for line in self._on_resuming:
            self._say_once(f"resuming: {line}", yellow=True)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        try:
            # Inside this: xdist stops its workers, and pytest writes its junit file and cache.
            yield
        except OSError as error:  # On a full disk the summary may be all that is left.
            self._outputs.errors.append(f"pytest could not finish: {error}")
        finally:
            with signals.ignored():
                self._resources.close()
                if self.ledger.begun or session.exitstatus != pytest.ExitCode.USAGE_ERROR:
                    self._outputs.finish()
        self.history.save(self.ledger.results.values())
        flaky = self.config.getoption("fail_on_flaky", False)
        code, why = exit_code.decide(session.exitstatus, self.ledger.run(), self.spec, flaky)
        if self._outputs.errors and not self.spec.settings.bisect:
            code = code or pytest.ExitCode.TESTS_FAILED
        session.exitstatus = code
        self._closing_lines = [*self._outputs.errors, *filter(None, [why])]

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if self._machine:  # At once, so that the cases leave the cores to those who are stopping.
            self._machine.stop()
        signals.drop_outer_frames(self.config, excinfo)
        # During the probe, and while workers start, pytest skips `pytest_sessionfinish`.
        if not self.ledger.begun:
            with signals.ignored():
                self._outputs.finish()

    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter, exitstatus: int
    ) -> None:
        refused = exitstatus == pytest.ExitCode.USAGE_ERROR and not self.ledger.results
        if refused or not self.ledger.begun:
            return
        terminalreporter.section("e2e-accuracy")
        for line in summary(self.ledger.run()):
            terminalreporter.line(line)
        if self._core_use:
            terminalreporter.line(one_line(self._core_use))
        if wants_debug_output():
            say(self.config, f"Each case's whole log is under {self.root}")
        for line in self._closing_lines:
            say(self.config, line, bold=True)

    def _say_once(self, line: str, **markup: bool) -> None:
        if line not in self._said:
            self._said.add(line)
            say(self.config, line, **markup)
