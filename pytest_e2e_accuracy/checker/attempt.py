"""The check from end to end: build, run eagerly, run compiled, judge."""

from __future__ import annotations

import copy
import importlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import psutil
import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.compile import backends
from pytest_e2e_accuracy.checker.compile.compiler import CompiledRun, Compiler
from pytest_e2e_accuracy.checker.compile.speedups import on_a_roomy_stack
from pytest_e2e_accuracy.checker.failures import failed_attempt
from pytest_e2e_accuracy.checker.hardware import allocator, devices, sizing
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.model.step import Observation, seed_everything
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.checker.model.tensors import named_tensors
from pytest_e2e_accuracy.checker.procedure import (
    NoEffectError,
    NotApplicableError,
    Procedure,
    procedure_of,
)
from pytest_e2e_accuracy.checker.randomness.torch_state import restored_generators, true_float32
from pytest_e2e_accuracy.checker.reference.runs import ReferenceRuns
from pytest_e2e_accuracy.checker.verdict.criterion import Criterion
from pytest_e2e_accuracy.checker.verdict.judge import Judgement, judge
from pytest_e2e_accuracy.result import Attempt, Status
from pytest_e2e_accuracy.suites.workload import Footprint, Inputs, Workload, as_inputs
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.torch_compat import configs
from pytest_e2e_accuracy.variants import obstacle


@dataclass
class Inspection:
    """The tensors of a failed check, by key, for a debugger."""

    compiled: dict[str, Tensor] = field(default_factory=dict)
    eager: dict[str, Tensor] = field(default_factory=dict)
    reference: dict[str, Tensor] = field(default_factory=dict)
    module: nn.Module | None = None
    inputs: Inputs = ()
    error: BaseException | None = None


def check_case(
    case: Case, supervision: Supervision, inspection: Inspection | None = None
) -> Attempt:
    return _unless_inapplicable(Check(case, supervision, inspection))


def check_module(module: nn.Module, inputs: Inputs | Tensor, case: Case) -> Attempt:
    return _unless_inapplicable(
        Check(case, Supervision(), workload=Workload(module, as_inputs(inputs)))
    )


def _unless_inapplicable(check: Check) -> Attempt:
    if reason := obstacle(check.case):
        return Attempt(Status.SKIPPED, reason, seed=check.case.seed)
    return check.attempt()


@dataclass
class Check:
    """One attempt at a case. A subclass can change how it is compiled."""

    case: Case
    supervision: Supervision
    inspection: Inspection | None = None
    workload: Workload | None = None
    """Takes the place of the suite's."""
    subject: Subject | None = field(default=None, init=False)
    procedure: Procedure = field(init=False)
    _has_footprint: bool = field(default=False, init=False)
    _phase: str = field(default="build", init=False)
    _timings: Counter[str] = field(default_factory=Counter, init=False)
    _counts: Counter[str] = field(default_factory=Counter, init=False)
    _turns: Turns = field(default_factory=Turns, init=False)

    def attempt(self) -> Attempt:
        try:
            self.procedure = procedure_of(self.case)
            with restored_generators(), self.procedure.session(self):
                subject = self._build()
                with true_float32():
                    attempt = on_a_roomy_stack(lambda: self._run(subject))
        except NotApplicableError as error:
            attempt = Attempt(Status.SKIPPED, f"{self.case.variant} does not apply: {error}")
        except Exception as error:
            if self.inspection is not None:
                self.inspection.error = error
            attempt = failed_attempt(error, self._phase)
        with suppress(RuntimeError):  # The card may be lost.
            self._turns.leave()
        return self._with_particulars(attempt)

    def compiler(self) -> Compiler:
        backend = backends.resolve_backend(self.case.backend)
        settings = backends.parse_options(self.case.options)
        return Compiler(
            backend,
            settings,
            self.supervision.evidence,
            self.procedure,
            self.supervision,
            self._turns,
        )

    def effect(self, compiled: CompiledRun) -> str:
        return self.procedure.effect(compiled)

    def rebuilt_subject(self) -> Subject:
        """For another process, once the case's size and device are settled."""
        device = torch.device(self.case.device)
        seed_everything(self.case.seed)
        return Subject.of(self._builder()[0](self.case), self.case, device, device)

    def _run(self, subject: Subject) -> Attempt:
        with self._timed("eager"):
            self._rehearse(subject)
        with self._timed("compiled"):
            with self.compiler().fresh() as compiler:
                compiled = self.procedure.run(compiler, subject)
            del compiler
            self._turns.clear()
        self._counts.update(compiled.counts)
        if self.procedure.uses_dynamo and not compiled.counts["graphs"]:
            return Attempt(Status.NOT_COMPILED, "torch.compile captured no graph", phase="compiled")
        attempt = self._with_effect(self._judge(subject, compiled), subject, compiled)
        if attempt.status is Status.PASS and (sequel := self.procedure.sequel(subject, compiled)):
            del compiled
            self.procedure, subject = sequel
            later = self._run(subject)
            return replace(later, findings=attempt.findings + later.findings)
        return attempt

    def _rehearse(self, subject: Subject) -> None:
        module, steps, notes = subject.module, list(map(copy.copy, subject.steps)), subject.notes[:]

        def rehearse() -> None:
            # A variant changes these as it goes, and a try that ran out of memory must not count.
            subject.module, subject.notes[:] = module, notes
            subject.steps = list(map(copy.copy, steps))
            self._turns.begin("eager")
            self.procedure.rehearse(subject)

        self._turns.run(rehearse)
        if self._turns.stages and not self._has_footprint:
            footprint = sizing.footprint_of(module, self.case, self._turns.peak("eager"))
            needs = sizing.estimate(self.case, footprint, subject.device, subject.reference_device)
            self._turns.needs.update(needs)

    def _judge(self, subject: Subject, compiled: CompiledRun) -> Attempt:
        with self._timed("reference"):
            reference_runs = self.procedure.reference_runs(subject, compiled)
            criterion = Criterion(subject.precision.unit, self.case.tolerance)
            judgement = judge(compiled.observations, reference_runs, criterion, self._turns)
        status, message = judgement.status()
        if self.inspection is not None and status is not Status.PASS:
            self._turns.run(
                partial(_fill, self.inspection, compiled, reference_runs, judgement, self._turns)
            )
        return Attempt(status, message, tuple(judgement.findings.values()))

    def _with_effect(self, attempt: Attempt, subject: Subject, compiled: CompiledRun) -> Attempt:
        try:
            subject.notes += filter(None, [self.effect(compiled)])
        except NoEffectError as error:
            lack = f"{self.case.variant} had no effect: {error}"
            if attempt.status is Status.PASS:
                return Attempt(Status.NOT_COMPILED, lack, attempt.findings, phase="compiled")
            subject.notes.append(f"{lack}.")  # A wrong result is the greater news.
        return attempt

    def _build(self) -> Subject:
        supervision = self.supervision
        with self._timed("build"):
            case = self.case = self.procedure.adjusted(self.case)
            backends.import_modules(case.imports)
            build, footprint = self._builder()
            self._has_footprint = footprint is not None
            device = devices.indexed(devices.resolve_device(case.device), supervision.card)
            # Until it is admitted, it must not touch the card: a context takes memory too.
            on_cpu = case.reference_device == "cpu"
            plan = self._plan(footprint, device, devices.CPU if on_cpu else device)
        supervision.enter_phase("build", plan.size)
        self._admit(plan.needs["host"], plan.needs.get("card", 0))
        with self._timed("build"):
            devices.claim_card(device, None, supervision.card_memory)
            reference = devices.resolve_reference_device(case.reference_device, device)
            if reference != device and not on_cpu:
                plan = self._plan(footprint, device, reference)
            if plan.can_shrink:
                supervision.offer("smaller")
            self.procedure.case = self.case = replace(case, device=str(device), size=plan.size)
            self._turns = Turns(
                supervision, allocator.allocator_of(device, supervision), plan.needs
            )
            subject = self.subject = self._turns.run(lambda: self._subject(build, device, plan))
        subject.notes += [plan.note] if plan.note else []
        if self.inspection is not None:
            self.inspection.module, self.inspection.inputs = subject.module, subject.steps[0].inputs
        return subject

    def _plan(
        self,
        footprint: Callable[[Case], Footprint] | None,
        device: torch.device,
        reference: torch.device,
    ) -> sizing.Sizing:
        supervision = self.supervision
        limits = Supervision(
            card_memory=supervision.card_memory
            or max(devices.card_memories(device).values(), default=0),
            host_memory=supervision.host_memory or psutil.virtual_memory().total,
            measured=supervision.measured,
            sizes_too_large=supervision.sizes_too_large,
        )
        case = replace(self.case, device=str(device))
        return sizing.size_case(case, footprint, device, reference, limits)

    def _subject(
        self, build: Callable[[Case], Workload], device: torch.device, plan: sizing.Sizing
    ) -> Subject:
        self._turns.begin("build")
        seed_everything(self.case.seed)
        workload = build(self.case)
        self.procedure.take_from(workload)
        return Subject.of(workload, self.case, device, plan.reference_device)

    def _builder(self) -> tuple[Callable[[Case], Workload], Callable[[Case], Footprint] | None]:
        if (workload := self.workload) is not None:
            return lambda case: workload, None
        builder = importlib.import_module(self.case.builder)
        if not hasattr(builder, "footprint"):
            return builder.build, None
        return builder.build, lambda case: self.procedure.footprint(builder.footprint(case))

    def _admit(self, host_bytes: int, card_bytes: int) -> None:
        cores = self.supervision.admit(host_bytes, card_bytes)
        if cores is not None:
            torch.set_num_threads(cores)
            if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
                configs.set_compile_threads(cores)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        self._phase = phase
        self.supervision.enter_phase(phase, self._size())
        start = time.perf_counter() - self._turns.waited
        try:
            yield
        finally:
            seconds = time.perf_counter() - self._turns.waited - start
            self._timings[phase] += seconds  # type: ignore[assignment]

    def _size(self) -> str:
        return "" if self.case.size == "auto" else self.case.size

    def _with_particulars(self, attempt: Attempt) -> Attempt:
        attempt = replace(
            attempt,
            seed=self.case.seed,
            size=self._size(),
            compilation=dict(self._counts),
            timings={phase: round(seconds, 3) for phase, seconds in self._timings.items()},
            peak_memory={"card": self._turns.peak()},
            stages=tuple(self._turns.stages),
        )
        if (subject := self.subject) is None:
            return attempt
        shapes = (tensor.shape for _, tensor in named_tensors(subject.steps[0].inputs))
        dropouts = {f"{rate}_dropouts": count for rate, count in subject.dropouts.items()}
        return replace(
            attempt,
            reference_device=subject.reference_device.type,
            batch_size=next((shape[0] for shape in shapes if shape), None),
            notes=tuple(subject.notes),
            compilation={**self._counts, **dropouts},
            dropout=next((r for r in ("live", "vanishing") if subject.dropouts[r]), "none"),
            attention={r: sorted(k) for r, k in subject.attention.items() if r != "rounded"},
        )


def _fill(
    inspection: Inspection,
    compiled: CompiledRun,
    reference_runs: list[ReferenceRuns],
    judgement: Judgement,
    turns: Turns,
) -> None:
    def values(observation: Observation) -> dict[str, Tensor]:
        return {key: seen.value.cpu() for key, seen in observation.items()}

    turns.begin("reference")
    worst = max(judgement.findings.values(), key=lambda finding: finding.ratio, default=None)
    runs = reference_runs[worst.call - 1 if worst else 0]
    inspection.inputs = runs.subject.steps[runs.call].inputs
    inspection.compiled = values(compiled.observations[runs.call])
    inspection.eager, inspection.reference = values(runs.eager()), values(runs.reference())
