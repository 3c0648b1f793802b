"""Runs the model on the device, and judges each operator on the inputs that it really got."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.case import TF32, Case
from pytest_e2e_accuracy.checker.attempt import Given, check_case
from pytest_e2e_accuracy.checker.hardware import devices, environment
from pytest_e2e_accuracy.checker.hardware.troubles import is_out_of_memory
from pytest_e2e_accuracy.checker.model.precision import PRECISIONS, unit_of
from pytest_e2e_accuracy.checker.model.tensors import unchanged
from pytest_e2e_accuracy.checker.plan import NotApplicableError, Plan
from pytest_e2e_accuracy.checker.randomness.torch_state import float32_products
from pytest_e2e_accuracy.checker.reference.rounding import random_rounding
from pytest_e2e_accuracy.checker.verdict import limits
from pytest_e2e_accuracy.checker.verdict.criterion import Criterion
from pytest_e2e_accuracy.result import Verdict
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.torch_compat import operators
from pytest_e2e_accuracy.triage.journal import Journal
from pytest_e2e_accuracy.triage.model_map import ModelMap
from pytest_e2e_accuracy.triage.operators.places import Places
from pytest_e2e_accuracy.triage.portable import call_saved, saved_tensor
from pytest_e2e_accuracy.triage.repro import script, trying
from pytest_e2e_accuracy.variants import combined, parts

BLATANT = 2.0
"""Times its bound. A sound kernel that only sums in another order can come near 1."""
_SAMPLES = 8
_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_WITHOUT_VALUES = ("empty", "resize", "set_", "_local_scalar_dense", "record_stream")


@dataclass
class Suspect:
    operator: str
    module: str
    direction: str
    script: str
    excess: float = float("inf")


def audit_operators(
    supervision: Supervision,
    case: dict[str, Any],
    memory: list[int],
    folder: str,
    may_die: bool,
) -> dict[str, Any]:
    """With `may_die`, each operator's repro is written before it runs."""
    the_case, journal = trying.move_in(supervision, case, memory), Journal(Path(folder))
    device = devices.indexed(devices.resolve_device(the_case.device), supervision.card)
    journal.add("environment", environment.describe(device, devices.card_memories(device)))

    @runs_their_code
    def run(plan: Plan) -> Plan:
        journal.add("modules", ModelMap.describe(plan.module))
        instance = plan.instance(device=device)
        audit = _Audit(the_case, Places(instance.module), journal, may_die)
        try:
            with float32_products(the_case.dtype == TF32), audit:
                for call in plan.calls:
                    instance.run(call)
        finally:
            journal.add("unjudged", sorted(audit.unjudged))
        raise NotApplicableError("the audit is over")

    # The plan is made on the CPU, since the device may not get through a first run.
    variant = combined(set(parts(the_case.variant)) - {"eager_device"})
    on_host = replace(the_case, device="cpu", reference_device="cpu", variant=variant)
    on_host = replace(on_host, dtype="float32") if the_case.dtype == TF32 else on_host
    return check_case(on_host, Supervision(), Given(transform=run)).to_json()


class _Audit(operators.OperatorMode):
    def __init__(self, case: Case, places: Places, journal: Journal, may_die: bool) -> None:
        super().__init__()
        self.unjudged: set[str] = set()
        self._case, self._places, self._journal, self._may_die = case, places, journal, may_die
        self._device, self._tf32 = torch.device(case.device).type, case.dtype == TF32
        self._excesses: dict[str, float] = {}
        self._scripts = 0

    @runs_their_code
    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves = operators.leaves((args, kwargs))
        is_there = (getattr(leaf, "device", leaf) for leaf in leaves)
        if not any(getattr(each, "type", None) == self._device for each in is_there):
            return operator(*args, **kwargs)
        saved = operators.map_leaves(saved_tensor, (args, kwargs))
        if self._may_die:
            self._journal.add("running", asdict(self._suspect(operator, saved, {}, "running")))
        try:
            result = operator(*args, **kwargs)
            seen = [t.cpu() for t in operators.leaves((result, args, kwargs)) if _is_tensor(t)]
        except Exception as error:
            if not is_out_of_memory(error):
                self._journal.add("raised", asdict(self._suspect(operator, saved, {})))
            raise
        if self._may_die:
            self._journal.add("running", None)
        if self._excesses.get(str(operator), 0) < BLATANT and self._has_values(operator):
            outputs = sum(map(_is_tensor, operators.leaves(result)))
            self._judge(operator, saved, seen, outputs)
        return result

    def _has_values(self, operator: Any) -> bool:
        if torch.Tag.nondeterministic_seeded in operator.tags:
            self.unjudged.add(str(operator))
            return False
        return not any(part in operators.operator_name(operator) for part in _WITHOUT_VALUES)

    def _judge(self, operator: Any, saved: Any, seen: Sequence[Tensor], outputs: int) -> None:
        """`seen` has the outputs, and then the arguments as the operator left them."""
        eager = _on_the_cpu(operator, saved)
        if len(eager) == len(seen) and all(map(unchanged, seen, eager)):
            return
        exact = _on_the_cpu(operator, saved, widens=True) or eager
        if len(exact) != len(seen):
            self.unjudged.add(str(operator))
            return
        eager = eager or [wide.to(value.dtype) for wide, value in zip(exact, seen, strict=True)]
        for number, value in enumerate(seen):
            # A further output may be a workspace, or an index that a tie decides.
            is_alike = (value.shape, value.dtype) == (eager[number].shape, eager[number].dtype)
            if 0 < number < outputs and not (is_alike and value.is_floating_point()):
                continue
            criterion = Criterion(unit_of(value.dtype, self._tf32), self._case.tolerance)
            reference, samples = exact[number], [eager[number]]
            if limits.finding_of(value, reference, samples, criterion).verdict is not Verdict.FAIL:
                continue
            samples += [run[number] for run in _rounded(operator, saved, value, self._tf32) if run]
            finding = limits.finding_of(value, reference, samples, criterion)
            expected = limits.limits_of(reference, samples, criterion)
            is_worse = finding.ratio > self._excesses.get(str(operator), 0)
            if finding.verdict is Verdict.FAIL and expected and is_worse:
                self._excesses[str(operator)] = finding.ratio
                kept = {number: limits.with_margin(expected, finding.ratio)}
                suspect = replace(self._suspect(operator, saved, kept), excess=finding.ratio)
                self._journal.add("wrong", asdict(suspect))

    def _suspect(
        self, operator: Any, saved: Any, expected: dict[int, limits.Limits], folder: str = ""
    ) -> Suspect:
        self._scripts += 1
        path = self._journal.folder / (folder or str(self._scripts)) / script.NAME
        script.write_for_operator(path, str(operator), self._device, self._tf32, saved, expected)
        return Suspect(str(operator), *self._places.now(), str(path))


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _on_the_cpu(operator: Any, saved: Any, widens: bool = False) -> list[Tensor]:
    """Empty where the CPU lacks the operator, or lacks it in these dtypes."""

    def widen(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.double() if value.dtype in _NARROW else value
        return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value

    if widens and operator is torch.ops.aten.view.dtype:
        return []
    try:
        return call_saved(operator, operators.map_leaves(widen, saved) if widens else saved, "cpu")
    except (RuntimeError, TypeError, IndexError, ValueError):
        return []


def _rounded(operator: Any, saved: Any, result: Tensor, tf32: bool) -> list[list[Tensor]]:
    name = str(result.dtype).removeprefix("torch.")
    precision, runs = PRECISIONS.get(TF32 if tf32 and name == "float32" else name), []
    for seed in range(_SAMPLES) if precision else ():
        assert precision
        with random_rounding(precision, seed):
            runs.append(_on_the_cpu(operator, saved))
    return runs
