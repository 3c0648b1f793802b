"""One baseline CSV, in either layout: a status for each dtype, or one for all of them."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_e2e_accuracy.case import DTYPES, MODES, Case
from pytest_e2e_accuracy.errors import InputError, did_you_mean
from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.selection.lists import name_column
from pytest_e2e_accuracy.selection.matrix import parse_variant
from pytest_e2e_accuracy.selection.tables import cells
from pytest_e2e_accuracy.selection.tables.rows import Row
from pytest_e2e_accuracy.selection.tables.table import Layout, Notify, Record, errors_at, read_table
from pytest_e2e_accuracy.textfile import SavedText, require_text

ACCURACY = "accuracy"
GRAPH_BREAKS = "graph_breaks"
VARIANT = "variant"

_LAYOUT = Layout(
    is_header=lambda row: name_column(row) is not None and len(row.cells) > 1,
    data_words=cells.STATUS_WORDS,
    expected="a baseline starts with the header "
    f"'name,accuracy,graph_breaks' or 'name,{','.join(DTYPES)}'",
)
_NO_VALUE = ("", "-", "n/a", "na", "nan", "null", "none")


@dataclass(frozen=True)
class Entry:
    """What a baseline records of one model."""

    row: Row
    statuses: dict[str, Status]
    """By column: a dtype, or `accuracy`. An empty cell is a pass."""
    graph_breaks: int | None


class BaselineFile:
    def __init__(self, path: Path, saved: SavedText, notify: Notify) -> None:
        self.path = path
        self.saved = saved
        self.mode = _word_in_name(path, MODES)
        self.dtype = _word_in_name(path, DTYPES)
        self.header, records = read_table(saved.text, path, _LAYOUT, notify)
        self.name_column = name_column(self.header) or 0
        self.columns = self.header.as_columns
        self._check_columns(notify)
        self.entries: dict[tuple[str, str], list[Entry]] = {}
        """By the model's name in lower case and the `variant` cell. Repeated rows agree."""
        for record in records:
            with errors_at(path, record.row):
                self._add(record)

    def status_column(self, case: Case) -> str | None:
        """The column that speaks of the case's dtype and mode, if one does."""
        if self.mode not in (None, case.mode):
            return None
        if ACCURACY in self.columns:
            return ACCURACY if self.dtype in (None, case.dtype) else None
        return case.dtype if case.dtype in self.columns else None

    def key_of(self, case: Case) -> tuple[str, str]:
        return case.model.casefold(), case.variant if VARIANT in self.columns else ""

    def entries_of(self, case: Case) -> list[Entry]:
        return self.entries.get(self.key_of(case), [])

    def _check_columns(self, notify: Notify) -> None:
        place = f"{self.path}:{self.header.line}"
        used = [name for name in self.columns if name in (ACCURACY, GRAPH_BREAKS, VARIANT, *DTYPES)]
        has_dtypes = any(name in DTYPES for name in used)
        if ACCURACY in used and has_dtypes:
            raise InputError(f"{place}: statuses go under 'accuracy' or under dtypes, not both")
        for index, name in enumerate(self.columns):
            if not name or name in used or index == self.name_column:
                continue
            # Beside `accuracy` stand many counts of no use here, so only a near miss is refused.
            meant = (GRAPH_BREAKS, VARIANT) if ACCURACY in used else (ACCURACY, VARIANT, *DTYPES)
            if hint := did_you_mean(name, meant, 0.85 if ACCURACY in used else 0.7):
                raise InputError(f"{place}: unknown column {name!r}{hint}")
            if ACCURACY not in used:
                notify(f"{place}: the column {name!r} is not a dtype, and is not used")
        if ACCURACY not in used and not has_dtypes:
            raise InputError(f"{place}: no column is named 'accuracy' or after a dtype")

    def _add(self, record: Record) -> None:
        model, entry = record.row.cell(self.name_column), self._entry(record)
        variant = parse_variant(record.cells.get(VARIANT, ""))
        same = self.entries.setdefault((model.casefold(), variant), [])
        if same and replace(same[0], row=entry.row) != entry:
            raise InputError(f"{model} is also on line {same[0].row.line}, with other values")
        same.append(entry)

    def _entry(self, record: Record) -> Entry:
        row, values = record.row, record.cells
        if record.header.as_columns != self.columns:
            raise InputError(f"the header on line {record.header.line} differs from the first")
        record.check_width()
        if not require_text(row.cell(self.name_column)):
            raise InputError("the model's name is missing")
        if len(row.cells) == 1 and len(row.cells[0].split()) > 1:
            raise InputError(f"expected a name and statuses, but found {row.cells[0]!r}")
        statuses = {name: _status(values[name]) for name in (ACCURACY, *DTYPES) if name in values}
        return Entry(row, statuses, _count(values.get(GRAPH_BREAKS, "")))


def _word_in_name(path: Path, words: tuple[str, ...]) -> str | None:
    """The last of `words` in the file's name: a suite's name, which comes first, may hold one."""
    found = re.findall(rf"(?<![a-z])(?:{'|'.join(words)})(?![a-z])", path.stem.casefold())
    return found[-1] if found else None


def _status(cell: str) -> Status:
    """What was not checked then should pass now."""
    status = Status.SKIPPED if cell.casefold() in _NO_VALUE else cells.status(cell)
    return Status.PASS if status is Status.SKIPPED else status


def _count(cell: str) -> int | None:
    return None if cell.casefold() in _NO_VALUE else cells.whole_number(GRAPH_BREAKS, cell)
