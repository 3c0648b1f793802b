"""One baseline CSV, in either layout: a status for each dtype, or one for all of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pytest_e2e_accuracy.case import DTYPES, KNOWN_DTYPES, Case
from pytest_e2e_accuracy.errors import InputError, did_you_mean
from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.selection.baselines.scope import (
    AXES_IN_NAMES,
    AXIS_OF_COLUMN,
    Scope,
    axis_told_by,
    scope_of_cells,
    scope_of_name,
)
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
    scope: Scope

    def contradicts(self, other: Entry) -> bool:
        differs = (self.statuses, self.graph_breaks) != (other.statuses, other.graph_breaks)
        return differs and not self.scope.clash(other.scope)


class BaselineFile:
    def __init__(
        self, path: Path, saved: SavedText, notify: Notify, other_names: Iterable[str] | None
    ) -> None:
        """`other_names` are the suites and backends that the file may be named after.

        None is for a file in a folder, whose name has already led to it.
        """
        self.path = path
        self.saved = saved
        self.header, records = read_table(saved.text, path, _LAYOUT, notify)
        self.name_column = name_column(self.header) or 0
        self.columns = self.header.as_columns
        self.column_of_axis: dict[str, str] = {}
        self._check_axes(records)
        self._check_columns(notify)
        self._scope = (
            Scope() if other_names is None else scope_of_name(path, other_names, self.columns)
        )
        self.entries: dict[tuple[str, str], list[Entry]] = {}
        """By the model's name in lower case and the `variant` cell. Rows for one case agree."""
        for record in records:
            with errors_at(path, record.row):
                self._add(record)

    def status_column(self, case: Case) -> str | None:
        """The column for the case's status, if the file is one that can hold it."""
        if not self._scope.holds(case):
            return None
        return next((name for name in (ACCURACY, case.dtype) if name in self.columns), None)

    def speaks_of(self, case: Case) -> bool:
        """Whether it has a word on the case, if only that a model without a row should pass."""
        scopes = (entry.scope for same in self.entries.values() for entry in same)
        has_its_kind = not self.entries or any(scope.holds(case) for scope in scopes)
        return has_its_kind and bool(self.status_column(case))

    def key_of(self, case: Case) -> tuple[str, str]:
        return case.model.casefold(), case.variant if VARIANT in self.columns else ""

    def entries_of(self, case: Case) -> list[Entry]:
        return [e for e in self.entries.get(self.key_of(case), []) if e.scope.holds(case)]

    def _check_axes(self, records: list[Record]) -> None:
        place = f"{self.path}:{self.header.line}"
        for name in self.columns:
            if not (axis := AXIS_OF_COLUMN.get(name)):
                continue
            if (other := self.column_of_axis.setdefault(axis, name)) != name:
                raise InputError(f"{place}: both {other!r} and {name!r} tell the {axis}: keep one")
            if axis == "dtype" and {*self.columns} & {*KNOWN_DTYPES}:
                raise InputError(f"{place}: dtypes go under {name!r} or head columns, not both")
        for index, name in enumerate(self.columns):
            axis = axis_told_by([record.row.cell(index) for record in records])
            if axis and axis not in self.column_of_axis and index != self.name_column:
                raise InputError(
                    f"{place}: the column {name!r} seems to tell the {axis}: "
                    f"name it {axis!r}, or take it out"
                )

    def _check_columns(self, notify: Notify) -> None:
        place = f"{self.path}:{self.header.line}"
        used = [
            name
            for name in self.columns
            if name in (ACCURACY, GRAPH_BREAKS, VARIANT, *KNOWN_DTYPES)
        ]
        has_dtypes = any(name in KNOWN_DTYPES for name in used)
        if ACCURACY in used and has_dtypes:
            raise InputError(f"{place}: statuses go under 'accuracy' or under dtypes, not both")
        for index, name in enumerate(self.columns):
            if not name or name in (*used, *AXIS_OF_COLUMN) or index == self.name_column:
                continue
            # Beside `accuracy` stand many counts of no use here, so only a near miss is refused.
            meant = (
                (GRAPH_BREAKS, VARIANT) if ACCURACY in used else (ACCURACY, VARIANT, *KNOWN_DTYPES)
            )
            if hint := did_you_mean(name, meant, 0.85 if ACCURACY in used else 0.7):
                raise InputError(f"{place}: unknown column {name!r}{hint}")
            if ACCURACY not in used:
                notify(f"{place}: the column {name!r} is not a dtype, and is not used")
        if ACCURACY not in used and not has_dtypes:
            raise InputError(f"{place}: no column is named 'accuracy' or after a dtype")

    def _add(self, record: Record) -> None:
        model, entry = record.row.cell(self.name_column), self._entry(record)
        variant = parse_variant(record.cells.get(VARIANT, ""))
        if not self._is_placed(record, entry):
            return
        same = self.entries.setdefault((model.casefold(), variant), [])
        if other := next(filter(entry.contradicts, same), None):
            raise InputError(f"{model} is also on line {other.row.line}, with other values")
        same.append(entry)

    def _is_placed(self, record: Record, entry: Entry) -> bool:
        """Whether it is clear which cases the row is about. For a failure, it must be."""
        if axis := entry.scope.clash(self._scope):
            cell = record.cells[self.column_of_axis[axis]]
            raise InputError(f"the {axis} is {cell!r}, but the file's name tells another")
        failing = {name for name, status in entry.statuses.items() if status is not Status.PASS}
        if stray := failing - {ACCURACY, *self._scope.limits.get("dtype", KNOWN_DTYPES)}:
            raise InputError(
                f"a failure under {min(stray)}, but the file's name tells another dtype"
            )
        blank = [
            column
            for axis, column in self.column_of_axis.items()
            if axis in AXES_IN_NAMES and not record.cells[column]
            if len(self._scope.limits.get(axis, ())) != 1
        ]
        if blank and failing:
            raise InputError(f"the {blank[0]!r} cell is empty: fill it in, or write 'all'")
        return not blank

    def _entry(self, record: Record) -> Entry:
        row, values = record.row, record.cells
        if record.header.as_columns != self.columns:
            raise InputError(f"the header on line {record.header.line} differs from the first")
        record.check_width()
        if not require_text(row.cell(self.name_column)):
            raise InputError("the model's name is missing")
        if len(row.cells) == 1 and len(row.cells[0].split()) > 1:
            raise InputError(f"expected a name and statuses, but found {row.cells[0]!r}")
        statuses = {
            name: _status(values[name]) for name in (ACCURACY, *KNOWN_DTYPES) if name in values
        }
        scope = scope_of_cells({axis: values[name] for axis, name in self.column_of_axis.items()})
        return Entry(row, statuses, _count(values.get(GRAPH_BREAKS, "")), scope)


def _status(cell: str) -> Status:
    """What was not checked then should pass now."""
    status = Status.SKIPPED if cell.casefold() in _NO_VALUE else cells.status(cell)
    return Status.PASS if status is Status.SKIPPED else status


def _count(cell: str) -> int | None:
    return None if cell.casefold() in _NO_VALUE else cells.whole_number(GRAPH_BREAKS, cell)
