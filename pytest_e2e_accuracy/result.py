"""What came of a case."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from pytest_e2e_accuracy.attribution import OUR_ERROR
from pytest_e2e_accuracy.backports import Self, StrEnum
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.record import Record


class Status(StrEnum):
    PASS = "pass"
    FAIL_ACCURACY = "fail_accuracy"
    FAIL_TO_RUN = "fail_to_run"
    EAGER_FAIL_TO_RUN = "eager_fail_to_run"
    EAGER_TWO_RUNS_DIFFER = "eager_two_runs_differ"
    MODEL_FAIL_TO_LOAD = "model_fail_to_load"
    NOT_COMPILED = "not_compiled"
    INCONCLUSIVE = "inconclusive"
    OOM = "OOM"
    TIMEOUT = "timeout"
    CRASH = "crash"
    SKIPPED = "skipped"


class Outcome(StrEnum):
    """A status as the run counts it, once reruns and expectations are taken into account."""

    PASSED = "passed"
    FLAKY = "flaky"
    FAILED = "failed"
    EXPECTED_FAILURE = "expected_failure"
    NEWLY_PASSING = "newly_passing"
    SKIPPED = "skipped"


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    UNCHECKED = "unchecked"


@dataclass(frozen=True)
class Finding:
    """The verdict on one key. Errors are relative to float64, and None where none applies."""

    key: str
    kind: str
    """`output`, `gradient`, `buffer`, `parameter`, `input`, `state`, `draw`, `refusal`, `update`
    or `optimizer_state`."""
    verdict: Verdict
    error: float | None = None
    """The compiled run's error: infinite where it has a NaN, or the wrong shape."""
    eager_error: float | None = None
    allowed: float | None = None
    resolution: float | None = None
    """The smallest relative error of the whole tensor that would have failed."""
    scope: str = "tensor"
    """What the three errors measure: the `tensor`, or its worst `row`, `column` or `element`."""
    call: int = 1
    """The call that the figures come from. For a failure, the first that went wrong."""
    second_look: bool = False
    note: str = ""

    @property
    def ratio(self) -> float:
        """The error as a multiple of what is allowed."""
        if self.error is None or not self.allowed:
            return math.inf if self.verdict is Verdict.FAIL else 0.0
        return math.inf if math.isnan(ratio := self.error / self.allowed) else ratio


@dataclass(frozen=True)
class Place:
    """Where the check of the graphs, or that of the kernels, found a fault."""

    part: str
    """`graph` or `kernel`."""
    direction: str
    """`forward` or `backward`."""
    module: str = ""
    """The submodule's dotted path. Empty for the model itself, and where it is not known."""
    operators: tuple[str, ...] = ()
    kernel: str = ""
    """A generated kernel's name, or a library's function."""
    error: float | None = None
    """Relative to float64. None for a NaN or an infinity."""
    allowed: float | None = None

    @property
    def ratio(self) -> float:
        """The error as a multiple of what is allowed."""
        if self.error is None or not self.allowed:
            return math.inf
        return math.inf if math.isnan(ratio := self.error / self.allowed) else ratio


@dataclass(frozen=True)
class Proof:
    """How far the checks of the graphs and of the kernels got, and how sharp they were."""

    graph_resolution: float | None = None
    """The smallest relative error that would have failed the median key. None if not judged."""
    kernel_resolution: float | None = None
    """The same, for the median result of a kernel."""
    kernel_calls: int = 0
    """Of generated kernels and of libraries, in one call of the model."""
    kernels_judged: int = 0
    """Those of the calls whose kernel was judged, there or in a call just like it."""
    places: tuple[Place, ...] = ()
    """The faults, in the order in which they ran."""
    gap: str = ""
    """Why graphs and kernels are not both proved, if no fault is the reason."""

    @property
    def is_whole(self) -> bool:
        return not (self.gap or self.places)


NO_PROOF = Proof(gap="only the end-to-end check was asked for")


PROOF_STAGES = ("kernels", "graphs")


@dataclass(frozen=True)
class Stage:
    """A turn on the card, or the time between two. Sizes are in bytes."""

    name: str
    """`off_card`, or in this order `build`, `eager`, `compiled`, `replay`, `kernels`, `graphs`,
    `reference`, `comparison` and `second_look`."""
    seconds: float = 0.0
    waiting: float = 0.0
    kept: int = 0
    """What the case already held when the stage began."""
    peak: int = 0
    """What it needed on top of that."""
    granted: int = 0
    ran_out: bool = False
    """The grant was too small, and the work was repeated."""


def _spelt_out(fields: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no number for an infinity or a NaN."""
    return {
        name: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields.items()
    }


@dataclass(frozen=True)
class Attempt(Record):
    """One run of a case, in one child process."""

    status: Status
    message: str = ""
    """The cause of any status but `pass` and `fail_accuracy`. Its first line stands alone."""
    findings: tuple[Finding, ...] = ()
    """Every key, in model order."""
    traceback: str = ""
    """The model's or the compiler's frames, without ours."""
    phase: str = ""
    """Where a failed attempt stopped: `build`, `eager`, `compiled` or `reference`."""
    seed: int = 0
    size: str = ""
    """The size that ran, never `auto`."""
    reference_device: str = ""
    batch_size: int | None = None
    notes: tuple[str, ...] = ()
    """What the user should know of how it ran, such as a size reduced to fit."""
    compilation: dict[str, int] = field(default_factory=dict)
    """`graphs`, `graph_breaks`, `fallbacks_to_eager`, `compiled_percent` and other counts."""
    dropout: str = ""
    """`live`, `vanishing` or `none`."""
    attention: dict[str, list[str]] = field(default_factory=dict)
    """The attention kernels of the `eager`, `compiled` and `reference` runs."""
    seconds: float = 0.0
    """The child's lifetime, less the time that it waited for memory."""
    timings: dict[str, float] = field(default_factory=dict)
    """Seconds in each phase, and `waiting`."""
    peak_memory: dict[str, int] = field(default_factory=dict)
    """Bytes on the `host` and on the `card`."""
    stages: tuple[Stage, ...] = ()
    """Empty on a CPU."""
    output_tail: str = ""
    artifacts: str = ""
    """The folder with this attempt's evidence."""
    code: dict[str, str] = field(default_factory=dict)
    """By module, a digest of the code that ran. The case's process sends each one's file."""
    proof: Proof | None = None
    """None where no comparison was made, and in results from before there were such checks."""

    @property
    def is_our_error(self) -> bool:
        """No rule excuses it, and triage has nothing to look for."""
        return self.message.startswith(OUR_ERROR)

    @property
    def failures(self) -> list[Finding]:
        """The failing keys' findings, worst first."""
        failing = (finding for finding in self.findings if finding.verdict is Verdict.FAIL)
        return sorted(failing, key=lambda finding: -finding.ratio)

    @property
    def failing_keys(self) -> list[str]:
        return [finding.key for finding in self.failures]

    @property
    def places(self) -> tuple[Place, ...]:
        """With one of these, `fail_accuracy` needs no failing key."""
        return self.proof.places if self.proof else ()

    @property
    def unchecked_keys(self) -> list[str]:
        return [f.key for f in self.findings if f.verdict is Verdict.UNCHECKED]

    def to_json(self) -> dict[str, Any]:
        data = super().to_json()
        keys = [_spelt_out(finding) for finding in data.pop("findings")]
        if proof := data.get("proof"):
            data["proof"] = {**_spelt_out(proof), "places": self.places_as_json()}
        return {**data, "failing_keys": self.failing_keys, "keys": keys}

    def places_as_json(self) -> list[dict[str, Any]]:
        return [_spelt_out(asdict(place)) for place in self.places]

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return super().from_json({**data, "findings": data.get("keys", ())})


@dataclass(frozen=True)
class Triage(Record):
    """What the hunt established. None means not found, and `notes` says why."""

    repeats: str | None = None
    """`always`, `sometimes` or `not again`."""
    failed_runs: int = 0
    runs: int = 0
    stage: str | None = None
    """`eager`, `dynamo`, `aot_autograd`, `inductor`, or the name of a backend or a variant."""
    direction: str | None = None
    """`forward` or `backward`."""
    setting: str | None = None
    """The pass, pattern, decomposition, lowering or option that makes the difference."""
    workaround: str | None = None
    """Python to paste, which was seen to cure the case."""
    module: str | None = None
    """The submodule's dotted path; empty for the model itself."""
    module_class: str | None = None
    module_source: str | None = None
    """`file:line`."""
    kernel: str | None = None
    kernel_operators: list[str] = field(default_factory=list)
    kernel_source: str | None = None
    """A path, as are the fields down to `bug_report`."""
    graph: str | None = None
    """The smallest failing graph, where it was wrong before code generation."""
    repro: str | None = None
    kernel_repro: str | None = None
    bug_report: str | None = None
    cause: str | None = None
    """A short label, equal for cases that fail for one cause."""
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0


@dataclass(frozen=True)
class Result(Record):
    case: Case
    """With the device, and the size, that really ran."""
    attempts: tuple[Attempt, ...]
    """At least one: the first run, then its reruns or repeats."""
    outcome: Outcome
    reason: str = ""
    """Why a rule or baseline skips the case, expects it to fail or calls it flaky."""
    marked_flaky: bool = False
    repeated: bool = False
    """The attempts are independent repeats, not reruns: one failure fails the case."""
    expected_graph_breaks: int | None = None
    triage: Triage | None = None

    @property
    def decisive(self) -> Attempt:
        """The attempt that gives the case its status."""
        if self.repeated:
            return next((a for a in self.attempts if a.status is not Status.PASS), self.attempts[0])
        return self.attempts[-1]

    @property
    def status(self) -> Status:
        return self.decisive.status

    @property
    def failing_keys(self) -> list[str]:
        return self.decisive.failing_keys

    @property
    def places(self) -> tuple[Place, ...]:
        return self.decisive.places

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.case.id,
            **self.case.to_json(),
            "status": self.status.value,
            "outcome": self.outcome.value,
            "flaky": self.outcome is Outcome.FLAKY,
            "failing_keys": self.failing_keys,
            "places": self.decisive.places_as_json(),
            "message": self.decisive.message,
            "reason": self.reason,
            "marked_flaky": self.marked_flaky,
            "repeated": self.repeated,
            "expected_graph_breaks": self.expected_graph_breaks,
            "reproduce": self.case.reproduce_command(),
            "triage": self.triage.to_json() if self.triage else None,
            "attempts": [attempt.to_json() for attempt in self.attempts],
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        attempts = [Attempt.from_json(attempt) for attempt in data["attempts"]]
        return super().from_json({**data, "case": Case.from_json(data), "attempts": attempts})


@dataclass(frozen=True)
class RunResults(Record):
    """A whole run, as one results file holds it."""

    results: tuple[Result, ...]
    environment: dict[str, Any] = field(default_factory=dict)
    selected: tuple[str, ...] = ()
    """The ids of the cases that were to run. One without a result is lost."""
    shard: tuple[int, int] | None = None
    """This shard's number, from 1, and the number of shards."""
    started: str = ""
    """ISO 8601, in UTC."""
    all_shards: tuple[str, ...] = ()
    """In a shard: the ids that all the shards together were to run."""
    lost_shards: tuple[str, ...] = ()
    """After a merge: the shards that it was not given."""
    case_environments: dict[str, dict[str, Any]] = field(default_factory=dict)
    """After a merge: by id, the environment of each case that did not run in `environment`."""

    def environment_of(self, case_id: str) -> dict[str, Any]:
        return self.case_environments.get(case_id, self.environment)

    @property
    def lost(self) -> list[str]:
        finished = {result.case.id for result in self.results}
        return [case_id for case_id in self.selected if case_id not in finished]
