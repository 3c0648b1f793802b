"""`--e2e-resume`: takes over the results of a run that was stopped, if it was the same run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.isolation.client.second_tries import met_a_full_disk
from pytest_e2e_accuracy.plugin.controller.ledger import Ledger
from pytest_e2e_accuracy.plugin.options.run_spec import RunSpec
from pytest_e2e_accuracy.plugin.worker.fingerprints import Fingerprints
from pytest_e2e_accuracy.plugin.worker.settling import expectation_of, settle
from pytest_e2e_accuracy.reports.document import grouped
from pytest_e2e_accuracy.reports.json_file import read_run
from pytest_e2e_accuracy.reports.phrases import count, some
from pytest_e2e_accuracy.result import Result, Status

# The first two only say where files are, whose code is compared.
# The rest are in the environment, or in the attempts.
_NOT_COMPARED_AS_IS = ("source", "model_list", "device", "reference_device", "size", "seed")


def resume(path: Path, spec: RunSpec, ledger: Ledger, folder: Path) -> list[str]:
    """Put the finished cases of `path` in the ledger, and check them when the run begins.

    Those whose code has changed stay out, and the lines returned say so. pytest ran in `folder`.
    """
    earlier = read_run(path)
    finished = {
        result.case.id: result
        for result in earlier.results
        if result.status is not Status.SKIPPED and not met_a_full_disk(result.decisive)
        if not result.case.is_from_fixture
    }

    def refuse(why: str) -> InputError:
        return InputError(f"cannot resume {path}: {why}")

    if earlier.shard != spec.shard:
        raise refuse("it is another shard")
    requested = earlier.environment.get("requested", {})
    if finished and (difference := next(_differences(requested, spec.requested), None)):
        raise refuse(f"it ran with other settings: {difference}")
    for result in finished.values():
        if difference := next(_other_settings(result, spec), None):
            raise refuse(f"{result.case.id} {difference}")
    outdated = _outdated(finished, spec, Fingerprints(folder))
    kept = {case_id: result for case_id, result in finished.items() if case_id not in outdated}

    def adopt() -> None:
        probe = ledger.probe
        # The user's own labels, such as a job's number, are bound to differ.
        then = {**earlier.environment, "meta": None}
        now = {**ledger.environment(probe), "meta": None}
        if finished and (difference := next(_differences(then, now), None)):
            raise refuse(f"it is from another environment: {difference}")
        for case_id, result in kept.items():
            case = spec.cases[case_id]
            ledger.case_environments[case_id] = earlier.environment_of(case_id)
            if not expectation_of(spec, probe, case).skip:
                # Under today's rules.
                again = settle(spec, probe, case, result.attempts)
                ledger.results[case_id] = replace(again, triage=result.triage)

    ledger.results.update(kept)
    ledger.on_begin.insert(0, adopt)
    return [
        f"{count(len(ids), 'case')} must run again, as {why}: {some(ids, 2)}"
        for why, ids in grouped(outdated, outdated.__getitem__).items()
    ]


def _outdated(finished: Mapping[str, Result], spec: RunSpec, now: Fingerprints) -> dict[str, str]:
    """By id, why a result does not speak for today's code."""
    found = {}
    for case_id, result in finished.items():
        case = spec.cases[case_id]
        changed = {key for attempt in result.attempts for key in now.changed(case, attempt.code)}
        if changed:
            names = sorted(key.strip("<>") for key in changed)
            found[case_id] = f"there are changes in {some(names, 3)}"
        elif not result.decisive.code:
            found[case_id] = "the file does not tell which code ran"
    return found


def _other_settings(result: Result, spec: RunSpec) -> Iterator[str]:
    case = spec.cases.get(result.case.id)
    if case is None:
        yield "is not a case of this run"
        return
    # Not `vars`, which lacks the settings that an older file does not have.
    then = {name: v for name, v in asdict(result.case).items() if name not in _NOT_COMPARED_AS_IS}
    then["seed"] = result.attempts[0].seed
    for difference in _differences(then, {name: getattr(case, name) for name in then}):
        yield f"ran with other settings: {difference}"


def _differences(then: Mapping[str, Any], now: Mapping[str, Any], path: str = "") -> Iterator[str]:
    for key in {**then, **now}:
        old, new = then.get(key), now.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, f"{path}{key}.")
        elif old != new:
            yield f"{path}{key} was {old!r}, and is {new!r}"
