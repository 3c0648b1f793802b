"""Runs experiments one at a time within a budget, and says what each shows of the failure."""

from __future__ import annotations

import enum
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.child.subjob import run_subjob
from pytest_e2e_accuracy.isolation.client.second_tries import attempt_of
from pytest_e2e_accuracy.isolation.job import Circumstances, Ending
from pytest_e2e_accuracy.result import Attempt, Status, Verdict
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.torch_compat.lookup import MovedApiError
from pytest_e2e_accuracy.triage.experiment import Trial, run_experiment
from pytest_e2e_accuracy.triage.journal import Journal
from pytest_e2e_accuracy.triage.symptoms import failing_keys, signature
from pytest_e2e_accuracy.variants import NO_VARIANT

# Stray writes show as either, from one run to the next.
_SILENT_FAILURES = (Status.FAIL_ACCURACY, Status.CRASH)
_CHANCE_OF_A_FALSE_CURE = 0.02
_LOGGED_CHARACTERS = 3000


class OutOfTimeError(Exception):
    """The step has used up its share of the budget."""


class Effect(enum.Enum):
    FAILS = "still fails"
    CURED = "is cured"
    UNKNOWN = "cannot be judged"


@dataclass(frozen=True)
class Experiment:
    effect: Effect
    attempt: Attempt
    journal: Journal


class Lab:
    def __init__(
        self, case: Case, failure: Attempt, supervision: Supervision, budget: float, scratch: Path
    ) -> None:
        self.case = replace(case, end_to_end_only=True)
        """Experiments go by the keys, so the other checks would only cost time."""
        self.failure, self._supervision, self._scratch = failure, supervision, scratch
        self.runs_for_a_cure = 1
        self.experiment_seconds = 0.0
        """What the last experiment of the unchanged case took."""
        self.memory = [0, 0]
        """Bytes to reserve on the host and the card."""
        self._started, self._waited = time.monotonic(), 0.0
        self._deadline = budget
        self._jobs = 0
        self._verdicts: dict[Trial, Experiment] = {}

    @property
    def call(self) -> int:
        """The first call, from 1, that went wrong."""
        return min((finding.call for finding in self.failure.failures), default=1)

    def turn_to(self, variant: str, failure: Attempt) -> None:
        """Hunt the same fault in a simpler variant."""
        self.case, self.failure = replace(self.case, variant=variant), failure
        self._verdicts.clear()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started - self._waited

    @property
    def left(self) -> float:
        return self._deadline - self.elapsed

    @contextmanager
    def share(self, fraction: float) -> Iterator[None]:
        """Keep the rest of the time that is left for later steps."""
        outer, self._deadline = self._deadline, self.elapsed + fraction * self.left
        try:
            yield
        finally:
            self._deadline = outer

    def allow_for(self, failure_rate: float) -> None:
        """Ask for so many passes that luck is unlikely to explain them."""
        if failure_rate < 1:
            self.runs_for_a_cure = math.ceil(math.log(_CHANCE_OF_A_FALSE_CURE, 1 - failure_rate))
        elif self.failure.status is Status.CRASH:
            self.runs_for_a_cure = 2  # Stray writes can land on memory that nothing uses.

    def test(self, trial: Trial) -> Experiment:
        """Run a trial until it fails, or has passed often enough to be a cure."""
        if trial not in self._verdicts:
            for _ in range(self.runs_for_a_cure):
                run = self.run(trial)
                if run.effect is not Effect.CURED:
                    break
            self._verdicts[trial] = run
        return self._verdicts[trial]

    def run(self, trial: Trial) -> Experiment:
        # An experiment that is killed halfway has cost its time and shown nothing.
        if self.left < self.experiment_seconds / 2:
            raise OutOfTimeError
        folder = self.new_folder()
        arguments = {"case": self.case.to_json(), "trial": asdict(trial), "call": self.call}
        ending = self.job(run_experiment, {**arguments, "folder": str(folder)})
        attempt = attempt_of(self.case, ending, Circumstances())
        effect = Effect.UNKNOWN if ending.error else self._effect(attempt, trial)
        changes = {name: value for name, value in asdict(trial).items() if value}
        changes |= {"variant": NO_VARIANT} if trial.variant == "" else {}
        changes.pop("prelude" if trial.options else "", None)  # It says the same.
        remark = attempt.message.partition("\n")[0] or ", ".join(attempt.failing_keys[:3])
        print(f"[{self.elapsed:4.0f} s] {changes}: {effect.value} ({attempt.status}) {remark}")
        if effect is Effect.UNKNOWN:
            print((attempt.traceback or ending.output_tail)[-_LOGGED_CHARACTERS:])
        journal = Journal(folder)
        for line in journal.all("log"):
            print(f"    {line}")
        if moved := journal.last("moved"):
            raise MovedApiError(moved)
        return Experiment(effect, attempt, journal)

    def job(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Ending:
        if self.left <= 0:
            raise OutOfTimeError
        print(end="", flush=True)  # Or the forked child would print it again.
        name = f"{function.__module__}:{function.__name__}"
        ending = run_subjob(name, arguments, self._supervision, self.left)
        self._waited += ending.waiting
        if ending.timed_out:
            raise OutOfTimeError
        return ending

    def new_folder(self) -> Path:
        self._jobs += 1
        folder = self._scratch / str(self._jobs)
        folder.mkdir()
        return folder

    def _effect(self, attempt: Attempt, trial: Trial) -> Effect:
        hunted = self.failure
        if attempt.status is Status.PASS or _is_only_noisy(attempt, hunted):
            return Effect.CURED
        if attempt.status is Status.NOT_COMPILED and trial.excluded and not trial.apart:
            return Effect.CURED
        if attempt.failures and hunted.failures:
            is_alike = not failing_keys(attempt).isdisjoint(failing_keys(hunted))
            return Effect.FAILS if is_alike else Effect.UNKNOWN
        if attempt.status in _SILENT_FAILURES and hunted.status in _SILENT_FAILURES:
            return Effect.FAILS
        is_alike = signature(attempt.message) == signature(hunted.message)
        return Effect.FAILS if attempt.status is hunted.status and is_alike else Effect.UNKNOWN


def _is_only_noisy(attempt: Attempt, hunted: Attempt) -> bool:
    """Experiments go without the proof that a deep network needs to pass."""
    passed = {finding.key for finding in attempt.findings if finding.verdict is Verdict.PASS}
    is_judged = bool(hunted.failures) and passed.issuperset(hunted.failing_keys)
    return attempt.status is Status.INCONCLUSIVE and is_judged
