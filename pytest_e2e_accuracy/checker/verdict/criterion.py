"""The rule: is the compiled run further from float64 than rounding explains? Figures only."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from pytest_e2e_accuracy.checker.model.precision import FLOAT64
from pytest_e2e_accuracy.checker.verdict.measure import INFINITE, Distance
from pytest_e2e_accuracy.result import Finding, Verdict

EAGER_FACTOR = 2.5
"""First look: times eager's error, or one unit of rounding if that is more."""
SPREAD_MARGIN = 0.5
"""Second look: the largest error of runs with amplified rounding, plus this much of their range."""
PART_FACTORS = Distance(tensor=1.0, scale=1.0, row=1.4, column=1.4, element=1.4)
"""On top of eager's error: its worst part varies more from run to run than the whole does."""
CANCELLATION_FACTOR = 4.0
"""On top, for a key that is zero: what is left of a sum depends much on its order."""
LOOSE_UNITS = 8.0
"""Where eager's own error is above this, it does not widen the bound."""
COARSEST_BOUND = 0.5
"""A bound above this share of the key itself checks nothing."""
SHARED_FAULT_FACTORS = Distance(tensor=2.0, scale=4.0, row=4.0, column=4.0, element=4.0)
"""Up to this many times a poor eager's error, the compiler cannot be told from eager's kernels."""
LOST_FACTOR = 4.0
"""On top, where rounding has replaced the value. Amplified rounding then does no worse than the
real one, so the samples set no limit, least of all to a worst part."""
BOTH_NOT_FINITE = "NaN or infinity, in eager too"
SWAMPED = "rounding alone swamps it"
EAGER_AS_FAR_OFF = "eager is as far off"
_CANCELS = "cancels to zero"


@dataclass
class Evidence:
    """All the figures of one floating-point key."""

    key: str
    kind: str
    size: Distance
    """Of the reference."""
    compiled: Distance
    eager: Distance
    from_eager: Distance | None = None
    """The compiled run's distance from eager; measured for suspects."""
    samples: list[Distance] = field(default_factory=list)


@dataclass(frozen=True)
class Criterion:
    unit: float
    tolerance: float = 1.0

    def first_look(self, evidence: Evidence) -> Finding | None:
        """A pass, or None for a suspect."""
        bound = self._first_bound(evidence)
        if not _within(evidence.compiled, bound):
            return None
        note = _CANCELS if self._cancels(evidence) else ""
        return self._finding(evidence, Verdict.PASS, bound, note, second_look=False)

    def second_look(self, evidence: Evidence) -> Finding:
        """More samples can only widen the bound, so only a failure needs them all."""
        compiled, eager, loose = evidence.compiled, evidence.eager, self._is_loose(evidence)
        bound = self.rounding_bound(evidence)
        cancels = self._cancels(evidence)
        resolves = cancels or bound.tensor <= self.tolerance * COARSEST_BOUND * evidence.size.tensor

        def conclude(verdict: Verdict, note: str) -> Finding:
            return self._finding(evidence, verdict, bound, note)

        if math.isinf(compiled.tensor):
            if math.isinf(eager.tensor):
                return conclude(Verdict.UNCHECKED, BOTH_NOT_FINITE)
            return conclude(Verdict.FAIL, "NaN or infinity")
        if _within(compiled, bound):
            if not resolves:
                return conclude(Verdict.UNCHECKED, SWAMPED)
            return conclude(Verdict.PASS, _CANCELS if cancels else "within sampled rounding")
        if loose and math.isinf(eager.tensor) and not evidence.samples:
            return conclude(
                Verdict.UNCHECKED, "eager overflows, so there is nothing to hold it against"
            )
        if loose and math.isfinite(eager.tensor):
            usable = cancels or eager.tensor <= COARSEST_BOUND * evidence.size.tensor
            if resolves and usable and evidence.from_eager and _within(evidence.from_eager, bound):
                reach = Distance(*map(sum, zip(bound, eager, strict=True)))
                return self._finding(evidence, Verdict.PASS, reach, "has eager's own error")
            factors = zip(SHARED_FAULT_FACTORS, _steadied(eager), strict=True)
            shared = Distance(*(self.tolerance * factor * error for factor, error in factors))
            widest = _larger(bound, shared)
            if not (resolves or usable):
                widest = INFINITE._replace(tensor=LOST_FACTOR * widest.tensor)
            if _within(compiled, widest):
                return conclude(Verdict.UNCHECKED, EAGER_AS_FAR_OFF)
        return conclude(Verdict.FAIL, "")

    def eager_runs_differ(self, evidence: Evidence, between: Distance) -> bool:
        widest = self.tolerance * EAGER_FACTOR * LOOSE_UNITS * self.unit * evidence.size.tensor
        # Each of the two runs may be off by the bound, in opposite directions.
        allowed = max(2 * self.rounding_bound(evidence).tensor, widest)
        return math.isfinite(evidence.eager.tensor) and not between.tensor <= allowed

    def references_differ(self, evidence: Evidence, between: Distance) -> bool:
        return not between.tensor <= self.unit * max(evidence.size.tensor, evidence.eager.tensor)

    def _is_loose(self, evidence: Evidence) -> bool:
        within = evidence.eager.tensor <= LOOSE_UNITS * self.unit * evidence.size.tensor
        return not within and (math.isinf(evidence.eager.tensor) or not self._cancels(evidence))

    def _cancels(self, evidence: Evidence) -> bool:
        """Zero in exact arithmetic: the reference is no more than float64's own noise."""
        noises = (run.tensor for run in (evidence.eager, *evidence.samples))
        noise = max(filter(math.isfinite, noises), default=0.0)
        return evidence.size.tensor <= 100 * noise * FLOAT64.unit / self.unit

    def _first_bound(self, evidence: Evidence) -> Distance:
        noise = _times(self.unit, evidence.size)
        if not self._is_loose(evidence):
            eager = zip(PART_FACTORS, _steadied(evidence.eager), strict=True)
            noise = _larger(noise, Distance(*(factor * error for factor, error in eager)))
        if self._cancels(evidence):
            noise = _times(CANCELLATION_FACTOR, noise)
        return _times(self.tolerance * EAGER_FACTOR, noise)

    def rounding_bound(self, evidence: Evidence) -> Distance:
        first = self._first_bound(evidence)
        if not evidence.samples:
            return first
        columns = zip(*map(_steadied, evidence.samples), strict=True)
        sampled = Distance(*(max(c) + SPREAD_MARGIN * (max(c) - min(c)) for c in columns))
        return _larger(first, _times(self.tolerance, sampled))

    def _finding(
        self,
        evidence: Evidence,
        verdict: Verdict,
        bound: Distance,
        note: str = "",
        second_look: bool = True,
    ) -> Finding:
        # The whole tensor is the easiest to read, so another scope shows only if it alone fails.
        scope = 0
        if verdict is Verdict.FAIL and evidence.compiled.tensor <= bound.tensor:
            ratios = [
                _divide(error, limit) for error, limit in zip(evidence.compiled, bound, strict=True)
            ]
            scope = ratios.index(max(ratios))
        size = evidence.size
        if self._cancels(evidence):
            # Relative to the terms that cancel, or absolute where there are none.
            size = Distance(
                *(limit / (self.tolerance * EAGER_FACTOR * self.unit) or 1.0 for limit in bound)
            )
        return Finding(
            evidence.key,
            evidence.kind,
            verdict,
            error=_divide(evidence.compiled[scope], size[scope]),
            eager_error=_divide(evidence.eager[scope], size[scope]),
            allowed=_divide(bound[scope], size[scope]),
            resolution=None if verdict is Verdict.UNCHECKED else _divide(bound.tensor, size.tensor),
            scope=Distance._fields[scope],
            second_look=second_look,
            note=note,
        )


def _steadied(noise: Distance) -> Distance:
    """One run's error along the reference is a single number, which can be small by luck."""
    return noise._replace(scale=max(noise.scale, noise.tensor / 4))


def _within(error: Distance, bound: Distance) -> bool:
    return all(math.isfinite(e) and e <= limit for e, limit in zip(error, bound, strict=True))


def _times(factor: float, distance: Distance) -> Distance:
    return Distance(*(factor * part for part in distance))


def _larger(*distances: Distance) -> Distance:
    return Distance(*(max(parts) for parts in zip(*distances, strict=True)))


def _divide(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0
