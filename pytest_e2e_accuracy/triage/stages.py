"""The first two questions: does the failure repeat, and in which stage does it begin?"""

from __future__ import annotations

from dataclasses import dataclass, replace

from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.triage.experiment import Trial
from pytest_e2e_accuracy.triage.journal import Journal
from pytest_e2e_accuracy.triage.lab import Effect, Experiment, Lab, OutOfTimeError
from pytest_e2e_accuracy.triage.symptoms import stopped_rank
from pytest_e2e_accuracy.variants import obstacle, rows

_RUNS_FOR_ALWAYS = 3
_MOST_RUNS = 10
_SHARE_FOR_ALWAYS = 0.1
_SHARE_FOR_SOMETIMES = 0.35
_STAGE_OF_BACKEND = {"eager": "dynamo", "aot_eager": "aot_autograd"}


@dataclass(frozen=True)
class Stage:
    name: str | None
    backend: str
    """The simplest one that shows the failure."""


def repeat(lab: Lab) -> list[Experiment]:
    """Runs of the unchanged case: few while all fail, and more once one has not."""
    budget, runs = lab.left, list[Experiment]()
    while len(runs) < _MOST_RUNS:
        failures = sum(run.effect is Effect.FAILS for run in runs)
        if failures == len(runs):
            dear = len(runs) > 1 and lab.elapsed > _SHARE_FOR_ALWAYS * budget
            if dear or len(runs) == _RUNS_FOR_ALWAYS:
                break
        if runs and lab.elapsed > _SHARE_FOR_SOMETIMES * budget:
            break
        started = lab.elapsed
        try:
            runs.append(lab.run(Trial(watch="" if failures else "survey")))
        except OutOfTimeError:
            if not runs:
                raise
            break
        lab.experiment_seconds = lab.elapsed - started
    return runs


def find_stage(lab: Lab, survey: Experiment) -> Stage:
    """Each backend adds one stage to the last."""
    own = lab.case.backend
    ladder = ["eager"]
    wrong = {backend for row in rows(lab.case.variant) for backend in row.wrong_backends}
    if _used_aot_autograd(survey.journal):
        ladder.append("aot_eager")
    if may_have_used_inductor(survey.journal):
        ladder.append("inductor")
    for backend in (backend for backend in ladder if backend not in wrong):
        if backend == own:
            break
        if obstacle(replace(lab.case, backend=backend)):  # As for a mode of Inductor.
            continue
        effect = lab.test(Trial(backend=backend)).effect
        if effect is Effect.UNKNOWN:
            return Stage(None, own)
        if effect is Effect.FAILS:
            return Stage(_STAGE_OF_BACKEND.get(backend, backend), backend)
    return Stage(_STAGE_OF_BACKEND.get(own, own), own)


def may_have_used_inductor(survey: Journal) -> bool:
    is_unknown = "lowering" in dict(survey.all("unwatched")) and _used_aot_autograd(survey)
    return is_unknown or bool(survey.all("lowering"))


def _used_aot_autograd(survey: Journal) -> bool:
    """A run that died in its first compilation has not said."""
    return any(survey.all("aot_autograd") or [True])


def find_direction(survey: Experiment) -> str | None:
    attempt = survey.attempt
    if attempt.status is Status.FAIL_ACCURACY:
        kinds = {finding.kind for finding in attempt.failures}
        if kinds <= {"update", "optimizer_state"}:
            return None
        return "backward" if kinds == {"gradient"} else "forward"
    direction: str | None = survey.journal.last(
        f"direction of rank {stopped_rank(attempt.message)}"
    )
    return direction
