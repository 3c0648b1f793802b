"""The values in a table's cells: statuses, and numbers as spreadsheets write them."""

from __future__ import annotations

import re
from decimal import Decimal

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.selection.matrix import choose

# Ours, then the other words of PyTorch's benchmark scripts.
_STATUS_OF_WORD = {
    **{status.value: status for status in Status},
    **{f"eager_{run}_run_fail": Status.EAGER_FAIL_TO_RUN for run in ("1st", "2nd")},
    **{f"eager_{run}_run_OOM": Status.OOM for run in ("1st", "2nd")},
    "pass_due_to_skip": Status.SKIPPED,
    "infra_error": Status.CRASH,
}
STATUS_WORDS = frozenset(word.casefold() for word in _STATUS_OF_WORD)

_PLAIN = re.compile(r"[0-9]{1,30}(?:[.,][0-9]{1,30})?(?:e[-+]?[0-9]{1,2})?", re.IGNORECASE)
_GROUPED = re.compile(
    r"(?P<whole>[1-9][0-9]{0,2}(?P<mark>[., '])[0-9]{3}(?:(?P=mark)[0-9]{3}){0,8})"
    r"(?:(?!(?P=mark))[.,](?P<fraction>[0-9]{1,30}))?"
)


def status(cell: str) -> Status:
    return _STATUS_OF_WORD[choose("status", cell, _STATUS_OF_WORD)]


def is_number(cell: str) -> bool:
    return bool(_readings(cell))


def whole_number(column: str, cell: str) -> int:
    """pandas writes 4 as 4.0 in a column that has gaps, and a spreadsheet may write 4E+00."""
    readings = [value for value in _readings(cell) if value == value.to_integral_value()]
    return int(_only(readings, column, cell, "a whole number"))


def real_number(column: str, cell: str) -> float:
    # A lone point is what we write ourselves, so 1.250 is never 1250.
    readings = _readings(cell)[:1] if "." in cell else _readings(cell)
    return float(_only(readings, column, cell, "a number, 0 or more"))


def _readings(cell: str) -> list[Decimal]:
    """With its mark as the decimal one, then as that of the thousands, where either can be."""
    readings = [Decimal(cell.replace(",", "."))] if _PLAIN.fullmatch(cell) else []
    if grouped := _GROUPED.fullmatch(cell):
        digits = grouped["whole"].replace(grouped["mark"], "")
        readings.append(Decimal(f"{digits}.{grouped['fraction'] or 0}"))
    return readings


def _only(readings: list[Decimal], column: str, cell: str, expected: str) -> Decimal:
    if not readings:
        raise InputError(f"{column} must be {expected}, not {cell!r}")
    if len(readings) > 1:
        meanings = " or ".join(f"{value.normalize():f}" for value in readings)
        raise InputError(f"{column} {cell!r} may mean {meanings}: write one of those")
    return readings[0]
