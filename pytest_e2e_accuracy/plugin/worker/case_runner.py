"""Runs the attempts of a case on this machine."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.client.machine import Machine, Probe
from pytest_e2e_accuracy.isolation.system.limits import Limits
from pytest_e2e_accuracy.plugin.options.run_spec import RunSpec
from pytest_e2e_accuracy.plugin.worker import artifacts
from pytest_e2e_accuracy.plugin.worker.fingerprints import Fingerprints
from pytest_e2e_accuracy.plugin.worker.settling import expectation_of, settle
from pytest_e2e_accuracy.result import Attempt, Result, Status
from pytest_e2e_accuracy.variants import backend_of

_WORTH_TRIAGE = (Status.FAIL_ACCURACY, Status.FAIL_TO_RUN, Status.EAGER_FAIL_TO_RUN, Status.CRASH)


def wants_debug_output() -> bool:
    return any(
        os.environ.get(name, "") not in ("", "0") for name in ("TORCH_LOGS", "TORCH_COMPILE_DEBUG")
    )


def attach(config: pytest.Config, run_id: str, limits: Limits, *, owner: bool) -> Machine:
    # Children get this process's path. `--e2e-backend=mine:compile` should find ./mine.py.
    if (folder := str(config.invocation_params.dir)) not in sys.path:
        sys.path.append(folder)
    return Machine.attach(run_id, limits, owner=owner)


@dataclass
class CaseRunner:
    spec: RunSpec
    machine: Machine
    probe: Probe
    root: Path
    """Where evidence goes on this machine."""
    source: str
    """Where the suite's files are on this machine."""
    on_output: Callable[[str], None] | None = None
    fingerprints: Fingerprints = field(default_factory=lambda: Fingerprints(Path.cwd()))

    def run(self, case: Case, earlier: Sequence[Attempt]) -> Result:
        """One more attempt after the `earlier` ones, or all of the repeats."""
        settings = self.spec.settings
        attempts = list(earlier)
        if not attempts:
            artifacts.clear(self.root, case)
        expectation = expectation_of(self.spec, self.probe, case)
        if expectation.skip:
            attempts.append(Attempt(Status.SKIPPED, expectation.reason, seed=case.seed))
        else:
            for index in range(settings.repeat or 1):
                # In pairs, to tell what differs from run to run from what depends on the seed.
                seed = case.seed if settings.bisect else case.seed + index // 2
                folder = artifacts.case_folder(self.root, case) / f"attempt-{len(attempts) + 1}"
                fresh = bool(attempts or settings.repeat)
                attempt = self._attempt(self._here(replace(case, seed=seed)), folder, fresh)
                code = self.fingerprints.of(self._here(case), attempt) if settings.json else {}
                attempts.append(replace(attempt, seed=seed, code=code))
                if attempt.status in (Status.SKIPPED, settings.bisect):
                    break
        return settle(self.spec, self.probe, case, attempts)

    def triage(self, result: Result) -> Result:
        if result.status not in _WORTH_TRIAGE or result.decisive.is_our_error:
            return result
        found = self.machine.triage(
            self._here(result.case),
            result.decisive,
            budget=self.spec.settings.triage_budget,
            evidence=artifacts.case_folder(self.root, result.case) / "triage",
        )
        return replace(result, triage=found)

    def reason_to_stop(self, result: Result) -> str:
        """A toolchain that the probe took for whole would fail every other case too."""
        case = self._here(result.case)
        if result.status is not Status.FAIL_TO_RUN or backend_of(case) != "inductor":
            return ""
        fault = not self.spec.settings.bisect and self.machine.fault_of_the_toolchain(case)
        return f"Inductor cannot compile even one line here: {fault}" if fault else ""

    def _attempt(self, case: Case, evidence: Path, fresh_cache: bool) -> Attempt:
        return self.machine.run(
            case,
            timeout=self.spec.settings.timeout,
            evidence=evidence,
            keep_evidence=wants_debug_output(),
            fresh_cache=fresh_cache,
            on_output=self.on_output,
        )

    def _here(self, case: Case) -> Case:
        return replace(case, device=self.probe.device, source=self.source)
