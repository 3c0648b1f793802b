"""Counts, lists and figures as words."""

from __future__ import annotations

import math
from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def some(names: Sequence[str], limit: int = 5) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def figure(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}"


def multiple(ratio: float) -> str:
    """An error as a multiple of another; empty where that is not a number."""
    if not math.isfinite(ratio):
        return ""
    if 1 < ratio < 1.05:  # Or a failure would read as 1.0x.
        return f"{max(ratio, 1.01):.2f}x"
    return f"{ratio:.1f}x" if ratio < 10 else f"{ratio:.0f}x" if ratio < 1e7 else f"{ratio:.0e}x"
