"""What changed, case by case, between two runs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from pytest_e2e_accuracy.reports import places
from pytest_e2e_accuracy.result import Finding, Outcome, Result, RunResults, Status, Verdict

SHARP_GROWTH = 5.0
# Far below the bound, an error is rounding, which can move by any factor from run to run.
_NOTABLE_RATIO = 0.1
_NOT_FAILURES = (Status.PASS, Status.SKIPPED)


@dataclass(frozen=True)
class Growth:
    case_id: str
    old: Finding
    new: Finding
    factor: float


@dataclass
class Changes:
    regressions: list[Result] = field(default_factory=list)
    """Red now, where the case passed, was skipped or did not run."""
    fixes: list[tuple[Result, Result]] = field(default_factory=list)
    others: list[tuple[Result, Result]] = field(default_factory=list)
    """Any other new status, and failures that have other symptoms now."""
    growth: list[list[Growth]] = field(default_factory=list)
    """For each case, its passing keys whose error grew sharply, the sharpest first."""
    dropped: list[str] = field(default_factory=list)
    """The ids that the new run did not select."""


def changes(old_run: RunResults, new_run: RunResults) -> Changes:
    found = Changes()
    old_results = {result.case.id: result for result in old_run.results}
    for new in sorted(new_run.results, key=lambda result: result.case.id):
        old = old_results.pop(new.case.id, None)
        if new.outcome is Outcome.FAILED and (old is None or _was_green(old, new)):
            found.regressions.append(new)
        elif old and old.status not in _NOT_FAILURES and new.status is Status.PASS:
            found.fixes.append((old, new))
        elif old and _fails_otherwise(old, new):
            found.others.append((old, new))
        if old and (growth := _growth(old, new)):
            found.growth.append(growth)
    found.growth.sort(key=lambda growth: -growth[0].factor)
    found.dropped = sorted(old_results.keys() - set(new_run.selected))
    return found


def _was_green(old: Result, new: Result) -> bool:
    was_expected = old.outcome is Outcome.EXPECTED_FAILURE
    others = {attempt.status for attempt in new.attempts} - {Status.PASS, old.status}
    is_another = (
        _fails_otherwise(old, new) or new.decisive.is_our_error or bool(new.repeated and others)
    )
    return old.status in _NOT_FAILURES or (was_expected and is_another)


def symptoms(result: Result) -> list[str]:
    """The failing keys, or else the places. As for a rule, places add nothing to known keys."""
    regions = dict.fromkeys(f"no key: {places.region(place)}" for place in result.places)
    return result.failing_keys or list(regions)


def _fails_otherwise(old: Result, new: Result) -> bool:
    before, now = set(symptoms(old)), set(symptoms(new))
    return old.status is not new.status or bool(before and now and before != now)


def _growth(old: Result, new: Result) -> list[Growth]:
    before = {f.key: f for f in old.decisive.findings if f.verdict is Verdict.PASS}
    found = []
    for finding in new.decisive.findings:
        earlier = before.get(finding.key)
        if earlier and finding.verdict is Verdict.PASS and finding.ratio >= _NOTABLE_RATIO:
            factor = _factor(earlier, finding)
            if factor >= SHARP_GROWTH:
                found.append(Growth(new.case.id, earlier, finding, factor))
    return sorted(found, key=lambda growth: -growth.factor)


def _factor(old: Finding, new: Finding) -> float:
    if old.error is None or new.error is None:
        return 1.0
    # The error of a worst row and that of a whole tensor compare only through their bounds.
    before, after = (old.error, new.error) if old.scope == new.scope else (old.ratio, new.ratio)
    return after / before if before else math.inf
