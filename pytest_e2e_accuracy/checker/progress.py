"""How far a check has got, and what it has learnt on the way. It outlasts an exception."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from torch import Tensor, nn

from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.hardware.devices import CPU
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.model.instance import Observation
from pytest_e2e_accuracy.checker.model.tensors import named_tensors
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.reference.runs import ReferenceRuns, Remarks
from pytest_e2e_accuracy.checker.verdict.judge import Judgement
from pytest_e2e_accuracy.result import Attempt, Status
from pytest_e2e_accuracy.suites.workload import Inputs
from pytest_e2e_accuracy.supervision import Supervision

T = TypeVar("T")
_KEPT_CASTS = "The float64 run kept the model's own casts to narrower types: it fails without."


@dataclass
class Inspection:
    """The tensors of a failed check, by key, for a debugger."""

    compiled: dict[str, Tensor] = field(default_factory=dict)
    eager: dict[str, Tensor] = field(default_factory=dict)
    reference: dict[str, Tensor] = field(default_factory=dict)
    module: nn.Module | None = None
    inputs: Inputs = ()
    error: BaseException | None = None


class Progress:
    def __init__(self, supervision: Supervision, inspection: Inspection | None) -> None:
        self.supervision = supervision
        self.turns = Turns()
        self.current_phase = "build"
        self.size = ""
        self.notes: list[str] = []
        self.remarks = Remarks(CPU)
        self._inspection = inspection
        self._particulars: dict[str, object] = {}
        self._timings: dict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.current_phase = name
        self.supervision.enter_phase(name, self.size)
        start = time.perf_counter() - self.turns.waited
        try:
            yield
        finally:
            self._timings[name] += time.perf_counter() - self.turns.waited - start

    def in_turn(self, stage: str, work: Callable[[], T]) -> T:
        def begun() -> T:
            self.turns.begin(stage)
            return work()

        return self.turns.run(begun)

    def start(self, plan: Plan) -> None:
        shapes = (tensor.shape for _, tensor in named_tensors(plan.calls[0].inputs))
        self._particulars["batch_size"] = next((shape[0] for shape in shapes if shape), None)
        self.remarks.reference_device = plan.reference_device
        self.notes += [note for note in plan.notes if note not in self.notes]
        if self._inspection:
            self._inspection.module, self._inspection.inputs = plan.module, plan.calls[0].inputs

    def note(self, compiled: CompiledRun) -> CompiledRun:
        self.turns.clear()
        self._counts.update(compiled.counts)
        self.remarks.attention["compiled"] |= compiled.attention
        self.notes += [note for note in compiled.plan.notes if note not in self.notes]
        return compiled

    def keep_for_inspection(
        self, compiled: CompiledRun, runs: Sequence[ReferenceRuns], judgement: Judgement
    ) -> None:
        def values(stage: str, run: Callable[[], Observation]) -> dict[str, Tensor]:
            stage = stage if stage in self.turns.needs else "eager"
            return self.in_turn(stage, lambda: {k: seen.value.cpu() for k, seen in run().items()})

        if (inspection := self._inspection) and judgement.status()[0] is not Status.PASS:
            worst = max(judgement.findings.values(), key=lambda f: f.ratio, default=None)
            call = worst.call - 1 if worst else 0
            inspection.inputs = compiled.plan.calls[call].inputs
            inspection.compiled = {k: seen.value for k, seen in compiled.observations[call].items()}
            inspection.eager = values("eager", runs[call].eager)
            inspection.reference = values("reference", runs[call].float64)

    def completed(self, attempt: Attempt, seed: int) -> Attempt:
        with suppress(RuntimeError):  # The card may be lost.
            self.turns.leave()
        remarks, is_built = self.remarks, bool(self._particulars)
        dropouts = {f"{rate}_dropouts": count for rate, count in remarks.dropouts.items()}
        rate = next((rate for rate in ("live", "vanishing") if remarks.dropouts[rate]), "none")
        return replace(
            attempt,
            seed=seed,
            size=self.size,
            compilation={**self._counts, **dropouts},
            timings={phase: round(seconds, 3) for phase, seconds in self._timings.items()},
            peak_memory={"card": self.turns.peak()},
            stages=tuple(self.turns.stages),
            notes=(*dict.fromkeys(self.notes), *_about_the_reference(remarks)),
            reference_device=remarks.reference_device.type if is_built else "",
            dropout=rate if is_built else "",
            attention={run: sorted(kernels) for run, kernels in remarks.attention.items()},
            **self._particulars,  # type: ignore[arg-type]
        )


def _about_the_reference(remarks: Remarks) -> Iterator[str]:
    if remarks.kept_casts:
        yield _KEPT_CASTS
    for operator, dtype in remarks.narrowed.items():
        name = str(dtype).removeprefix("torch.")
        yield f"{operator} has no float64, so the reference ran it alone in {name}."
