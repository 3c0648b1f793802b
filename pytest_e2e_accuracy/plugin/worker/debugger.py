"""`--pdb`: runs a case in pytest's own process, and stops where its tensors are in scope."""

from __future__ import annotations

import importlib
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.plugin.worker.case_runner import CaseRunner, wants_debug_output
from pytest_e2e_accuracy.result import Attempt, Status
from pytest_e2e_accuracy.supervision import Supervision

_GUIDE = (
    "\n\n  In the debugger: compiled, eager and reference hold the tensors by key; "
    "module and inputs are what ran."
)


class InProcessRunner(CaseRunner):
    _inspection: Any = None

    def stop(self, failure: Exception) -> NoReturn:
        """Raise `failure` from a frame that has the tensors."""
        seen = self._inspection
        failure.args = (f"{failure}{_GUIDE}",)
        if seen.error:
            # The debugger then starts in the model's frame, with ours some way up.
            failure = failure.with_traceback(seen.error.__traceback__)
        _inspect(failure, seen.compiled, seen.eager, seen.reference, seen.module, seen.inputs)

    def _attempt(self, case: Case, evidence: Path, fresh_cache: bool) -> Attempt:
        # By name, because nothing else may bring torch into this process.
        entry = importlib.import_module("pytest_e2e_accuracy.checker.attempt")
        self._inspection = entry.Inspection()
        evidence.mkdir(parents=True, exist_ok=True)
        supervision = Supervision(evidence=evidence, card_memory=self.spec.settings.card_memory)
        start = time.monotonic()
        attempt: Attempt = entry.check_case(case, supervision, None, self._inspection)
        attempt = replace(attempt, seconds=time.monotonic() - start)
        if attempt.status in (Status.PASS, Status.SKIPPED) and not wants_debug_output():
            shutil.rmtree(evidence)
            return attempt
        return replace(attempt, artifacts=str(evidence))


def _inspect(
    failure: Exception, compiled: Any, eager: Any, reference: Any, module: Any, inputs: Any
) -> NoReturn:
    raise failure
