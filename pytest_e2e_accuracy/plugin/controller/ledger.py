"""The controller's record of the run: what was selected, and exactly one result for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

import pytest

from pytest_e2e_accuracy.isolation.client.machine import Probe
from pytest_e2e_accuracy.plugin.options.run_spec import RunSpec
from pytest_e2e_accuracy.plugin.worker.settling import settle
from pytest_e2e_accuracy.plugin.xdist import transport
from pytest_e2e_accuracy.result import Attempt, Outcome, Result, RunResults, Status


class Ledger:
    def __init__(self, spec: RunSpec) -> None:
        self._spec = spec
        self._started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._all_shards: tuple[str, ...] = ()
        self._to_be_rerun: dict[str, Result] = {}
        self.probes: dict[str, Probe] = {}
        """By worker. The first stands for the run."""
        self.case_environments: dict[str, dict[str, Any]] = {}
        """Of the cases that ran on another machine, or before the run was resumed."""
        self.begun = False
        self.selected: tuple[str, ...] = ()
        self.results: dict[str, Result] = {}
        self.on_begin: list[Callable[[], None]] = []
        self.on_result: list[Callable[[Result], None]] = []

    @property
    def probe(self) -> Probe:
        return next(iter(self.probes.values()))

    @property
    def unfinished(self) -> list[str]:
        return [case_id for case_id in self.selected if case_id not in self.results]

    def begin(self, node_ids: Sequence[str], all_shards: Sequence[str]) -> None:
        """Call this once the selection is known, before any case runs."""
        chosen = {*node_ids, *self.results}
        self.selected = tuple(case_id for case_id in self._spec.cases if case_id in chosen)
        self._all_shards = tuple(all_shards)
        for listener in self.on_begin:
            listener()
        self.begun = True

    def run(self) -> RunResults:
        return RunResults(
            results=tuple(self.results[id_] for id_ in self.selected if id_ in self.results),
            environment=self.environment(self.probe) if self.probes else {},
            selected=self.selected,
            shard=self._spec.shard,
            started=self._started,
            all_shards=self._all_shards,
            case_environments=dict(self.case_environments),
        )

    def environment(self, probe: Probe) -> dict[str, Any]:
        labels = self._spec.settings.labels
        return {**probe.environment, "requested": self._spec.requested, "meta": labels}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        case_id = report.nodeid
        result = transport.take_result(report)
        if case_id not in self._spec.cases or case_id in self.results:
            return
        if str(report.outcome) == "rerun":
            if result:
                self._to_be_rerun[case_id] = result
            return
        node = getattr(report, "node", None)
        probe = self.probes.get(node.gateway.id, self.probe) if node else self.probe
        if result is None:
            if report.passed:
                return
            result = self._without_a_verdict(report, probe)
        self._to_be_rerun.pop(case_id, None)
        self.results[case_id] = result
        if probe.environment != self.probe.environment:
            self.case_environments[case_id] = self.environment(probe)
        for listener in self.on_result:
            listener(result)

    def _without_a_verdict(self, report: pytest.TestReport, probe: Probe) -> Result:
        """For a case that another plugin skipped, or whose worker died. No rule excuses that."""
        case = self._spec.cases[report.nodeid]
        text = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(report.longrepr)
        status = Status.SKIPPED if report.skipped else Status.CRASH
        earlier = self._to_be_rerun.get(case.id)
        attempts = [*(earlier.attempts if earlier else ()), Attempt(status, text, seed=case.seed)]
        result = settle(self._spec, probe, case, attempts)
        return result if report.skipped else replace(result, outcome=Outcome.FAILED, reason="")
