"""From a case's attempts to its result, under the run's rules and on the probed device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.client.machine import Probe
from pytest_e2e_accuracy.isolation.client.second_tries import met_a_full_disk
from pytest_e2e_accuracy.plugin.options.run_spec import RunSpec
from pytest_e2e_accuracy.result import Attempt, Outcome, Result
from pytest_e2e_accuracy.selection.expectations import Expectation


def expectation_of(spec: RunSpec, probe: Probe, case: Case) -> Expectation:
    expectation = spec.expectations.for_case(replace(case, device=probe.device), probe.versions)
    return Expectation() if spec.settings.bisect and not expectation.skip else expectation


def settle(spec: RunSpec, probe: Probe, case: Case, attempts: Sequence[Attempt]) -> Result:
    """The result, with a case that runs again just as its decisive attempt did."""
    repeated = spec.settings.repeat is not None
    result = expectation_of(spec, probe, case).settle(case, attempts, repeated=repeated)
    attempt = result.decisive
    if met_a_full_disk(attempt):  # No rule excuses that.
        result = replace(result, outcome=Outcome.FAILED, reason="")
    ran = replace(case, device=probe.device, seed=attempt.seed, size=attempt.size or case.size)
    if ran.size == "auto":  # Nothing was built.
        ran = replace(ran, size="tiny" if probe.device == "cpu" and not case.source else "full")
    if attempt.reference_device == "cpu" != probe.reference_device:
        ran = replace(ran, reference_device="cpu")
    return replace(result, case=ran)
