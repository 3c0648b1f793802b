"""Judges the results of one call of a kernel, against its piece of the graph in float64."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx

from pytest_e2e_accuracy.checker.model.precision import unit_of
from pytest_e2e_accuracy.checker.model.quantised import is_float8
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.proof.cancellation import cleared_by_their_terms
from pytest_e2e_accuracy.checker.proof.draws import Draws
from pytest_e2e_accuracy.checker.proof.evaluation import (
    AsWritten,
    WithNoise,
    WithRoundedConstants,
    WithSomeRounding,
)
from pytest_e2e_accuracy.checker.proof.final_graph import HALVES, dtype_of, name_of
from pytest_e2e_accuracy.checker.proof.kernel_plan import Task
from pytest_e2e_accuracy.checker.proof.reading_back import ReadingBack
from pytest_e2e_accuracy.checker.proof.small_terms import (
    NotingTerms,
    Term,
    TermCheck,
    Values,
    WithLargerTerm,
)
from pytest_e2e_accuracy.checker.proof.wide import Wide
from pytest_e2e_accuracy.checker.verdict.comparison import Suspect, compare
from pytest_e2e_accuracy.checker.verdict.criterion import Criterion
from pytest_e2e_accuracy.checker.verdict.judge import SAMPLES
from pytest_e2e_accuracy.result import Finding, Verdict

_PRODUCTS = re.compile(r"mm$|convolution|attention|linear")
Outcomes = dict[fx.Node, Finding | Suspect]


@dataclass(frozen=True)
class KernelCall:
    task: Task
    given: dict[fx.Node, Any]
    real: Mapping[fx.Node, Tensor]
    draws: Draws
    plan: Plan

    def findings(self) -> dict[fx.Node, Finding]:
        piece, noting = self.task.piece, NotingTerms(self.draws, self._wide)
        exact = noting.run(piece, self.given)
        exact = {node: value for node, value in exact.items() if value is not None}
        if not self._has_generated_code:
            return self._second_look(self._first_look(exact))
        terms = TermCheck(self.real, exact, self.plan.tolerance)
        findings = self._second_look(self._first_look(exact))
        if not self._has_library and all(f.verdict is Verdict.UNCHECKED for f in findings.values()):
            return findings | cleared_by_their_terms(
                findings, piece, self.given, self.draws, self._wide
            )
        small = noting.small_terms(piece)
        return findings | terms.failures(findings, small, self._with_larger, self._roundings())

    @property
    def _wide(self) -> Wide:
        return Wide(self.plan.reference_device)

    @property
    def _multiplies(self) -> bool:
        return any(_PRODUCTS.search(name_of(node)) for node in self.task.piece.computed)

    @property
    def _has_generated_code(self) -> bool:
        return any(step.source for step in self.task.steps)

    @property
    def _has_library(self) -> bool:
        return self._multiplies or not all(step.source for step in self.task.steps)

    def _first_look(self, exact: dict[fx.Node, Tensor]) -> Outcomes:
        """Empties `exact`, so that only the suspects keep their memory."""
        # A library rounds inside as it does for eager. A generated kernel rounds what it stores.
        piece = self.task.piece
        eager = AsWritten(self.draws).run(piece, self.given) if self._has_library else exact
        outcomes, tf32 = {}, self.plan.precision.tf32 and self._multiplies
        for node in list(exact):
            dtype = self.real[node].dtype
            value, theirs = _comparable(self.real[node]), _comparable(eager[node].to(dtype))
            unit = _unit(piece.rounded_to(node), tf32)
            criterion = Criterion(unit, self.plan.tolerance)
            reference = _comparable(_with_overflowed_masks(exact.pop(node), dtype))
            outcomes[node] = compare(node.name, "", value, theirs, reference, criterion)
        return outcomes

    def _second_look(self, outcomes: Outcomes) -> dict[fx.Node, Finding]:
        suspects = {node: o for node, o in outcomes.items() if not isinstance(o, Finding)}
        samples = chain(self._samples(WithNoise), self._read_back())
        while suspects and (sample := next(samples, None)):
            for node, suspect in suspects.items():
                suspect.add_sample(_comparable(sample.pop(node)))
            suspects = {n: s for n, s in suspects.items() if s.finding().verdict is Verdict.FAIL}
        return {n: o if isinstance(o, Finding) else o.finding() for n, o in outcomes.items()}

    def _with_larger(self, term: Term) -> Values:
        return WithLargerTerm(self.draws, self._wide, term).run(self.task.piece, self.given)

    def _roundings(self) -> Iterator[Values]:
        yield WithRoundedConstants(self.draws, self._wide).run(self.task.piece, self.given)
        yield AsWritten(self.draws).run(self.task.piece, self.given)
        yield from self._samples(WithSomeRounding)
        yield from self._read_back()

    def _samples(self, kind: type[WithNoise]) -> Iterator[dict[fx.Node, Any]]:
        for seed in range(SAMPLES):
            noisy = kind(self.draws, self._wide, seed)
            unrounded = {n: noisy.before_rounding(self.given[n]) for n in self.task.unrounded}
            yield noisy.run(self.task.piece, self.given | unrounded)

    def _read_back(self) -> Iterator[dict[fx.Node, Any]]:
        piece = self.task.recomputing
        if self._has_generated_code and any(dtype_of(n) in HALVES for n in piece.computed):
            for seed in range(SAMPLES):
                yield ReadingBack(self.draws, self._wide, seed).run(piece, self.given)


def _unit(dtype: torch.dtype, tf32: bool) -> float:
    """A half result is rounded once, which a model's unit allows for twice over."""
    return unit_of(dtype, tf32) / (2 if dtype.itemsize == 2 else 1)


def _with_overflowed_masks(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """Autocast rounds a mask of float32's lowest value to minus infinity, and rightly so."""
    if dtype in HALVES and (lost := exact.to(dtype).isneginf()).any():
        return exact.masked_fill(lost, -math.inf)
    return exact


def _comparable(value: Tensor) -> Tensor:
    """A float8 value is in the right bucket or not, as a whole number is."""
    return value.view(torch.uint8) if is_float8(value) else value
