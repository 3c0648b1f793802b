"""Compares the three values of one key, and holds what a second look at it needs."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from pytest_e2e_accuracy.checker.verdict.criterion import COARSEST_BOUND, Criterion, Evidence
from pytest_e2e_accuracy.checker.verdict.measure import Target
from pytest_e2e_accuracy.result import Finding, Verdict

REFERENCE_NOT_FINITE = "the float64 reference is not finite"
# A few samples miss some of the near-ties, in proportion to those that they find.
UNSEEN_TIES = 0.25


class Suspect(Protocol):
    """A key that the first look could not clear."""

    def add_sample(self, value: Tensor | None) -> None: ...

    def finding(self) -> Finding:
        """The verdict on the samples so far."""

    def eager_differs(self, again: Tensor | None) -> bool:
        """By more than the samples so far explain."""

    def reference_differs(self, again: Tensor | None) -> bool: ...


def compare(
    key: str,
    kind: str,
    compiled: Tensor | None,
    eager: Tensor | None,
    reference: Tensor | None,
    criterion: Criterion,
) -> Finding | Suspect:
    """None stands for a value that the run did not produce."""

    def wrong(note: str) -> Finding:
        return Finding(key, kind, Verdict.FAIL, error=math.inf, note=note)

    if compiled is None or (eager is None and reference is None):
        if compiled is not None:
            return wrong("unexpected: eager has none" + ("" if compiled.any() else "; all zero"))
        if eager is not None and reference is not None:
            return wrong("missing")
    if compiled is None or eager is None or reference is None:
        return Finding(key, kind, Verdict.UNCHECKED, note="only one of eager and float64 has it")
    if compiled.shape not in (eager.shape, reference.shape):
        return wrong(f"shape {tuple(compiled.shape)}, where eager has {tuple(eager.shape)}")
    if compiled.dtype != eager.dtype:
        return wrong(f"dtype {compiled.dtype}, where eager has {eager.dtype}")
    if eager.shape != reference.shape:
        return Finding(key, kind, Verdict.UNCHECKED, note="its shape depends on rounding")
    if not (eager.is_floating_point() or eager.is_complex()):
        discrete = _DiscreteSuspect(key, kind, compiled, eager, reference)
        return discrete.finding() if discrete.is_exact else discrete
    target = Target(reference)
    size, error, eager_error = target.distances([None, compiled, eager])
    if math.isinf(size.tensor):
        return Finding(key, kind, Verdict.UNCHECKED, note=REFERENCE_NOT_FINITE)
    if not target.same_fill(compiled, eager):
        return wrong("differs where eager is infinite or masked")
    evidence = Evidence(key, kind, size, error, eager_error)
    if (
        math.isinf(evidence.compiled.tensor)
        and (eager.isfinite().cpu() > compiled.isfinite().cpu()).any()
    ):
        relative = eager_error.tensor / size.tensor if size.tensor else None
        return replace(wrong("NaN or infinity"), eager_error=relative)
    return criterion.first_look(evidence) or _FloatSuspect(
        evidence, target, compiled, eager, criterion
    )


class _FloatSuspect:
    def __init__(
        self,
        evidence: Evidence,
        target: Target,
        compiled: Tensor,
        eager: Tensor,
        criterion: Criterion,
    ) -> None:
        evidence.from_eager = target.distance(compiled, eager)
        self._evidence, self._target, self._eager, self._criterion = (
            evidence,
            target,
            eager.cpu(),
            criterion,
        )

    def add_sample(self, value: Tensor | None) -> None:
        if value is not None and value.shape == self._eager.shape:
            distance = self._target.distance(value)
            if math.isfinite(distance.tensor):
                self._evidence.samples.append(distance)

    def finding(self) -> Finding:
        return self._criterion.second_look(self._evidence)

    def eager_differs(self, again: Tensor | None) -> bool:
        if again is None or again.shape != self._eager.shape:
            return True
        between = self._target.distance(again, self._eager)
        return self._criterion.eager_runs_differ(self._evidence, between)

    def reference_differs(self, again: Tensor | None) -> bool:
        if again is None or again.shape != self._eager.shape:
            return True
        return self._criterion.references_differ(self._evidence, self._target.distance(again))


class _DiscreteSuspect:
    """Integers and booleans must be equal, except where rounding is seen to tip a near-tie."""

    def __init__(
        self, key: str, kind: str, compiled: Tensor, eager: Tensor, reference: Tensor
    ) -> None:
        self._key, self._kind = key, kind
        self._eager, self._reference = eager.cpu(), reference.cpu()
        self._wrong = compiled.cpu() != self._reference
        self._tipped = torch.zeros_like(self._wrong)
        self._as_eager = compiled.cpu() == self._eager
        self.is_exact = not self._wrong.any()

    def add_sample(self, value: Tensor | None) -> None:
        if value is not None and value.shape == self._reference.shape:
            self._tipped |= value.cpu() != self._reference

    def finding(self) -> Finding:
        count = max(self._reference.numel(), 1)
        ties = int(self._tipped.sum())
        unexplained = int((self._wrong & ~self._tipped & ~self._as_eager).sum())
        eager_error = int((self._eager != self._reference).sum()) / count
        allowed = int(UNSEEN_TIES * ties)
        if unexplained > allowed:
            verdict, note = Verdict.FAIL, f"{int(self._wrong.sum())} of {count} values differ"
        elif self.is_exact:
            verdict, note = Verdict.PASS, ""
        elif max(ties / count, eager_error) > COARSEST_BOUND:
            verdict, note = Verdict.UNCHECKED, "rounding alone changes most of it"
        else:
            verdict, note = Verdict.PASS, "differs only at near-ties"
        return Finding(
            self._key,
            self._kind,
            verdict,
            error=unexplained / count,
            eager_error=eager_error,
            allowed=allowed / count,
            resolution=None if verdict is Verdict.UNCHECKED else (allowed + 1) / count,
            second_look=not self.is_exact,
            note=note,
        )

    def eager_differs(self, again: Tensor | None) -> bool:
        if again is None or again.shape != self._eager.shape:
            return True
        changed = (again.cpu() != self._eager) & ~self._tipped
        return int(changed.sum()) > UNSEEN_TIES * int(self._tipped.sum())

    def reference_differs(self, again: Tensor | None) -> bool:
        return again is None or not torch.equal(again.cpu(), self._reference)
