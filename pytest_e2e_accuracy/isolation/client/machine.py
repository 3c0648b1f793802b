"""How pytest's processes have cases checked, without importing torch."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.isolation.channel import Message
from pytest_e2e_accuracy.isolation.client import second_tries
from pytest_e2e_accuracy.isolation.client.connection import Connection, SupervisorLostError
from pytest_e2e_accuracy.isolation.client.second_tries import Retry
from pytest_e2e_accuracy.isolation.job import Circumstances, Ending, Job
from pytest_e2e_accuracy.isolation.scheduling.idle import Load
from pytest_e2e_accuracy.isolation.system import processes
from pytest_e2e_accuracy.isolation.system.limits import Limits
from pytest_e2e_accuracy.isolation.system.scratch import Scratch
from pytest_e2e_accuracy.result import Attempt, Triage

JOBS = "pytest_e2e_accuracy.isolation.child.jobs"

_PROBED_SETTINGS = (
    "builder",
    "device",
    "reference_device",
    "backend",
    "imports",
    "options",
    "attention",
    "pretrained",
    "torchbench",
)
_TIME_TO_PROBE = 180.0
_TIME_TO_TOUCH_A_CARD = 60.0
_TRIAGE_GRACE = 120.0
_MOST_LOST_SUPERVISORS = 8
_LOST = "the process that supervises the cases was killed"


@dataclass(frozen=True)
class Probe:
    device: str
    reference_device: str
    environment: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    cards: list[tuple[int, int]] = field(default_factory=list)
    """The index and bytes of each card that works."""
    is_integrated: bool = False
    """The cards' memory is the host's."""


class Machine:
    def __init__(self, connection: Connection, jobs: str) -> None:
        self.connection = connection
        self._jobs = jobs

    @classmethod
    def attach(cls, run_id: str, limits: Limits, *, owner: bool, jobs: str = JOBS) -> Machine:
        """The run ends on this machine when its owner goes or, without one, its last client."""
        return cls(Connection(Scratch.of_run(run_id), limits, owner=owner), jobs)

    def stop(self) -> None:
        """Begin to close, without waiting. An owner's cases are killed from now on."""
        self.connection.hang_up()

    def close(self) -> None:
        self.connection.close()

    def expect(self, unfinished: int) -> None:
        """Say how many cases can still run at once: the fewer of those left and the workers."""
        self.connection.tell({"unfinished": unfinished})

    def load(self) -> Load | None:
        """None if the supervisor has just died. Any thread may ask."""
        reply = self.connection.peek({"kind": "load"})
        return Load(**reply) if reply else None

    def begin_probe(self, case: Case) -> None:
        """So that torch is imported while the workers start."""
        self.connection.peek(self._probe_request(case), patience=0)

    def probe(self, case: Case) -> Probe:
        report = self._ask_until_answered(self._probe_request(case))
        if "error" in report:
            raise InputError(report["error"].strip())
        del report["doubt"]
        return Probe(**report)

    def run(
        self,
        case: Case,
        *,
        timeout: float,
        evidence: Path,
        keep_evidence: bool = False,
        fresh_cache: bool = False,
        on_output: Callable[[str], None] | None = None,
    ) -> Attempt:
        """Check a case in a process of its own, and again if its failure may not be its own."""
        options = Retry("", fresh_cache=fresh_cache)
        notes: list[str] = []
        waited = 0.0
        while True:
            probe = self.probe(case)
            with self._staging() as staging:
                job = self._job("check", case, timeout, evidence=staging, probe=probe)
                remedies = {
                    "may_park": bool(probe.cards) and not options.unparked,
                    "card_is_integrated": probe.is_integrated,
                    "sizes_too_large": options.sizes_too_large,
                }
                job = replace(job, supervision={**job.supervision, **remedies})
                ending, around = self._execute(job, probe, options, case, on_output)
                waited += ending.waiting
                attempt = second_tries.attempt_of(case, replace(ending, waiting=waited), around)
                card_was_lost = self._card_was_lost(case, attempt, around.card, notes)
                retry = second_tries.next_try(
                    options, attempt, around, ending.remedies, card_was_lost=card_was_lost
                )
                if retry is None:
                    attempt = replace(attempt, notes=(*attempt.notes, *notes))
                    wanted = keep_evidence or second_tries.has_failed(attempt)
                    return _save_evidence(attempt, staging, evidence) if wanted else attempt
            notes.append(second_tries.note_on(attempt, retry))
            options = retry

    def triage(self, case: Case, attempt: Attempt, *, budget: float, evidence: Path) -> Triage:
        probe = self.probe(case)
        try:
            evidence.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            return Triage(notes=[f"Triage has nowhere to write: {error}"])
        job = self._job("triage", case, budget + _TRIAGE_GRACE, evidence=evidence, probe=probe)
        arguments = {**job.arguments, "attempt": attempt.to_json(), "budget": budget}
        job = replace(job, arguments=arguments, log=str(evidence.absolute() / "triage-log.txt"))
        ending, _ = self._execute(job, probe, Retry("", fresh_cache=True))
        if ending.returned:
            return Triage.from_json(ending.value)
        return Triage(notes=[f"Triage stopped: {ending.cause}"], seconds=ending.seconds)

    def fault_of_the_toolchain(self, case: Case) -> str | None:
        """Why Inductor compiles nothing at all here, if so. It takes as long as a small case."""
        probe = self.probe(case)
        job = self._job("try_toolchain", case, _TIME_TO_PROBE, probe=probe)
        job = replace(job, supervision={"card": min(dict(probe.cards), default=None)})
        fault: str | None = self._ask_once(job)["value"]
        return fault

    def examine(self, case: Case) -> list[Any]:
        """The doctor's items."""
        answer = self._ask_once(self._job("examine", case, _TIME_TO_PROBE), spawn=True)
        if answer["cause"]:
            raise InputError(f"cannot use torch on this machine: {answer['cause']}")
        return list(answer["value"])

    def _ask_once(self, job: Job, spawn: bool = False) -> Message:
        return self._ask_until_answered({"kind": "ask_once", "job": vars(job), "spawn": spawn})

    def _probe_request(self, case: Case) -> Message:
        settings = Case("", "", **{name: getattr(case, name) for name in _PROBED_SETTINGS})
        job = self._job("probe", settings, _TIME_TO_PROBE)
        return {"kind": "probe", "case": settings.to_json(), "job": vars(job)}

    def _job(
        self,
        name: str,
        case: Case,
        timeout: float,
        evidence: Path | None = None,
        probe: Probe | None = None,
    ) -> Job:
        preload: list[tuple[str, list[Any]]] = [(f"{self._jobs}:preload", [case.builder])]
        if probe and case.backend == "inductor":
            preload.append((f"{self._jobs}:preload_for_inductor", [probe.device == "cpu"]))
        return Job(
            f"{self._jobs}:{name}",
            {"case": case.to_json()},
            timeout,
            log=str(evidence / "log.txt") if evidence else None,
            preload=preload,
            supervision={"evidence": str(evidence.absolute())} if evidence else {},
            cwd=os.getcwd(),
            path=processes.import_path(),
            environ=dict(os.environ),
        )

    @contextlib.contextmanager
    def _staging(self) -> Iterator[Path]:
        """Where evidence waits until it is known to be wanted."""
        folder = self.connection.folder / uuid.uuid4().hex
        with contextlib.suppress(OSError):  # Then the job cannot start either, and says why.
            folder.parent.mkdir(exist_ok=True)
            folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _execute(
        self,
        job: Job,
        probe: Probe,
        options: Retry,
        case: Case | None = None,
        on_output: Callable[[str], None] | None = None,
    ) -> tuple[Ending, Circumstances]:
        admitted = False

        def on_event(event: Message) -> None:
            nonlocal admitted
            admitted |= "admitted" in event
            if on_output and "output" in event:
                on_output(event["output"])

        request = {
            "kind": "run",
            "job": vars(job),
            "case": case and replace(case, device=probe.device).to_json(),
            "cards": probe.cards,
            "alone": options.alone,
            "fresh_cache": options.fresh_cache,
            "stream": on_output is not None,
        }
        for _ in range(_MOST_LOST_SUPERVISORS):
            try:
                reply = self.connection.ask(request, on_event)
            except SupervisorLostError:
                if admitted:
                    break
                if case:  # The new supervisor has yet to learn whether it may fork.
                    self.probe(case)
            else:
                return Ending(**reply["ending"]), Circumstances(**reply["circumstances"])
        self.connection.ensure_attached()
        return Ending(error=_LOST), Circumstances(supervisor_lost=True)

    def _card_was_lost(
        self, case: Case, attempt: Attempt, card: int | None, notes: list[str]
    ) -> bool:
        """Whether another case has found its card dead. The first to find that tells in `notes`."""
        if card is None or not second_tries.stopped_short(attempt):
            return False
        job = replace(
            self._job("touch_card", case, _TIME_TO_TOUCH_A_CARD), supervision={"card": card}
        )
        health = self._ask_until_answered({"kind": "check_card", "card": card, "job": vars(job)})
        if cause := health.get("cause"):
            notes.append(f"Card {card} no longer works, and gets no more cases: {cause}")
        return health["dead"] and not cause

    def _ask_until_answered(self, request: Message) -> Message:
        for _ in range(_MOST_LOST_SUPERVISORS):
            try:
                return self.connection.ask(request)
            except SupervisorLostError:
                continue
        raise InputError(f"{_LOST} {_MOST_LOST_SUPERVISORS} times in a row")


def _save_evidence(attempt: Attempt, staging: Path, evidence: Path) -> Attempt:
    try:
        evidence.mkdir(parents=True, exist_ok=True)
        for path in staging.glob("*"):
            shutil.move(path, evidence / path.name)
        if attempt.traceback:
            (evidence / "traceback.txt").write_text(attempt.traceback, errors="replace")
    except OSError as error:
        return replace(attempt, notes=(*attempt.notes, f"The evidence was not saved: {error}"))
    return replace(attempt, artifacts=str(evidence))
