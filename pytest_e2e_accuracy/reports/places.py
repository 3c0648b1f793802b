"""Where a graph or a kernel is wrong, in the words that every format shares."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pytest_e2e_accuracy.reports.wording import count, figure, multiple, some
from pytest_e2e_accuracy.result import Place

_OPERATORS_IN_BRIEF = 3
_OPERATORS_IN_FULL = 12
_MOST_LINES = 10


def region(place: Place) -> str:
    """What stays the same from run to run, as a generated kernel's name does not."""
    return f"{place.direction} {place.part}{_within(place)}"


def in_brief(places: Sequence[Place]) -> str:
    """The first, since it may be the cause of the rest. Empty if there is none."""
    if not places:
        return ""
    first, *rest = places
    how_bad = multiple(first.ratio) if _is_finite(first) else "NaN or infinity"
    details = "; ".join(filter(None, (some(first.operators, _OPERATORS_IN_BRIEF), how_bad)))
    more = f" and {count(len(rest), 'more place')}" if rest else ""
    return _name(first) + (f" ({details})" if details else "") + more


def in_full(place: Place) -> str:
    operators = f" ({some(place.operators, _OPERATORS_IN_FULL)})" if place.operators else ""
    errors = ["NaN or infinity"]
    if _is_finite(place):
        errors = [f"error {figure(place.error)}", f"allowed {figure(place.allowed)}"]
        errors += filter(None, [multiple(place.ratio)])
    return f"{_name(place)}{operators}: {', '.join(errors)}"


def lines(places: Sequence[Place]) -> list[str]:
    """One faulty kernel can be wrong in each of a hundred layers."""
    rest = len(places) - _MOST_LINES
    return [*map(in_full, places[:_MOST_LINES]), *[f"and {rest} more"] * (rest > 0)]


def _name(place: Place) -> str:
    return " ".join(filter(None, (place.direction, place.part, place.kernel))) + _within(place)


def _within(place: Place) -> str:
    return f" in {place.module}" if place.module else ""


def _is_finite(place: Place) -> bool:
    return place.error is not None and math.isfinite(place.error)
