"""One baseline CSV, in either layout: a status for each dtype, or one for all of them."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pytest_e2e_accuracy.case import DTYPES, MODES
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.selection.lists import name_column
from pytest_e2e_accuracy.selection.matrix import choose, nearest
from pytest_e2e_accuracy.textfile import Row, SavedText, column_name, split_rows

ACCURACY = "accuracy"
GRAPH_BREAKS = "graph_breaks"

_STATUS_OF_WORD = {
    **{status.value: status for status in Status},
    # What was not checked then should pass now.
    "skipped": Status.PASS,
    "pass_due_to_skip": Status.PASS,
    "eager_1st_run_fail": Status.EAGER_FAIL_TO_RUN,
    "eager_2nd_run_fail": Status.EAGER_FAIL_TO_RUN,
    "eager_1st_run_OOM": Status.OOM,
    "eager_2nd_run_OOM": Status.OOM,
}
_NO_VALUE = ("", "-", "n/a", "na", "nan", "null", "none")


@dataclass(frozen=True)
class Entry:
    """What a baseline records of one model."""

    row: Row
    statuses: dict[str, Status]
    """By column: a dtype, or `accuracy`. An empty cell is a pass."""
    graph_breaks: int | None


class BaselineFile:
    def __init__(self, path: Path, saved: SavedText, notify: Callable[[str], None]) -> None:
        self.path = path
        self.saved = saved
        self.mode = _word_in_name(path, MODES)
        self.dtype = _word_in_name(path, DTYPES)
        rows = split_rows(saved.text, path)
        self.header = self._find_header(rows, notify)
        self.name_column = name_column(self.header) or 0
        self.columns = [column_name(cell) for cell in self.header.cells]
        self._check_columns(notify)
        self.entries: dict[str, list[Entry]] = {}
        """By the model's name in lower case. Repeated rows agree."""
        for row in rows:
            is_header = [column_name(cell) for cell in row.cells] == self.columns
            if row.line > self.header.line and not is_header:
                self._add(row)

    def status_column(self, dtype: str, mode: str) -> str | None:
        """The column that speaks of such cases, if one does."""
        if self.mode not in (None, mode):
            return None
        if ACCURACY in self.columns:
            return ACCURACY if self.dtype in (None, dtype) else None
        return dtype if dtype in self.columns else None

    def entries_of(self, model: str) -> list[Entry]:
        return self.entries.get(model.casefold(), [])

    def _find_header(self, rows: list[Row], notify: Callable[[str], None]) -> Row:
        for row in rows:
            words = {column_name(cell) for cell in row.cells}
            if name_column(row) is not None and len(row.cells) > 1:
                return row
            if words & _STATUS_OF_WORD.keys():
                break
            notify(f"{self.path}:{row.line}: read as a title: {row.cells[0]!r}")
        line = rows[0].line if rows else 1
        raise InputError(
            f"{self.path}:{line}: a baseline starts with the header "
            f"'name,accuracy,graph_breaks' or 'name,{','.join(DTYPES)}'"
        )

    def _check_columns(self, notify: Callable[[str], None]) -> None:
        place = f"{self.path}:{self.header.line}"
        used = [name for name in self.columns if name in (ACCURACY, GRAPH_BREAKS, *DTYPES)]
        if repeated := [name for name in used if used.count(name) > 1]:
            raise InputError(f"{place}: two columns are named {repeated[0]!r}")
        has_dtypes = any(name in DTYPES for name in used)
        if ACCURACY in used and has_dtypes:
            raise InputError(f"{place}: statuses go under 'accuracy' or under dtypes, not both")
        if ACCURACY in used:
            return
        for index, name in enumerate(self.columns):
            if not name or name in used or index == self.name_column:
                continue
            if match := nearest(name, (ACCURACY, *DTYPES), cutoff=0.7):
                raise InputError(f"{place}: unknown column {name!r}; did you mean {match!r}?")
            notify(f"{place}: the column {name!r} is not a dtype, and is not used")
        if not has_dtypes:
            raise InputError(f"{place}: no column is named 'accuracy' or after a dtype")

    def _add(self, row: Row) -> None:
        model = row.cell(self.name_column)
        try:
            entry = self._entry(row)
        except InputError as error:
            raise InputError(f"{self.path}:{row.line}: {error}") from None
        same = self.entries.setdefault(model.casefold(), [])
        if same and (same[0].statuses, same[0].graph_breaks) != (
            entry.statuses,
            entry.graph_breaks,
        ):
            raise InputError(
                f"{self.path}:{row.line}: {model} is also on line {same[0].row.line}, "
                "with other values"
            )
        same.append(entry)

    def _entry(self, row: Row) -> Entry:
        if len(row.cells) > len(self.columns):
            raise InputError(f"{len(row.cells)} cells, but the header has {len(self.columns)}")
        if not row.cell(self.name_column):
            raise InputError("the model's name is missing")
        if len(row.cells) == 1 and len(row.cells[0].split()) > 1:
            raise InputError(f"expected a name and statuses, but found {row.cells[0]!r}")
        cells = {name: row.cell(index) for index, name in enumerate(self.columns)}
        statuses = {name: _status(cells[name]) for name in (ACCURACY, *DTYPES) if name in cells}
        return Entry(row, statuses, _count(cells.get(GRAPH_BREAKS, "")))


def _word_in_name(path: Path, words: tuple[str, ...]) -> str | None:
    """The last of `words` in the file's name: a suite's name, which comes first, may hold one."""
    found = re.findall(rf"(?<![a-z])(?:{'|'.join(words)})(?![a-z])", path.stem.casefold())
    return found[-1] if found else None


def _status(cell: str) -> Status:
    if cell.casefold() in _NO_VALUE:
        return Status.PASS
    return _STATUS_OF_WORD[choose("status", cell, _STATUS_OF_WORD)]


def _count(cell: str) -> int | None:
    if cell.casefold() in _NO_VALUE:
        return None
    # pandas writes 4.0 in a column that has gaps.
    if match := re.fullmatch(r"([0-9]{1,9})([.,]0{1,2})?", cell):
        return int(match[1])
    raise InputError(f"graph_breaks must be a whole number, not {cell!r}")
