"""A table with named columns: its header, and the rows under it that hold data."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.selection.tables.rows import Row, split_rows

MAX_TITLE_ROWS = 5

Notify = Callable[[str], None]
"""Hears what the user should know of how a file was read, such as each row that was left out."""


@dataclass(frozen=True)
class Layout:
    is_header: Callable[[Row], bool]
    data_words: Collection[str]
    """In lower case. A row above the header with one of these is data, and not a title."""
    expected: str
    """What to say of a file that has no header."""


@dataclass(frozen=True)
class Record:
    row: Row
    header: Row
    """The nearest one above: files that were joined have several."""

    @property
    def cells(self) -> dict[str, str]:
        return {name: self.row.cell(n) for n, name in enumerate(self.header.as_columns)}

    def check_width(self) -> None:
        if (width := len(self.row.cells)) > len(self.header.cells):
            raise InputError(f"{width} cells, but the header has {len(self.header.cells)}")


def read_table(text: str, path: Path, layout: Layout, notify: Notify) -> tuple[Row, list[Record]]:
    """The first header, and the records."""
    rows = split_rows(text, path)
    start = _header_index(rows, path, layout)
    for row in rows[:start]:
        notify(left_out(path, row, "title"))
    header, records = rows[start], []
    for row in rows[start:]:
        if layout.is_header(row):
            header = row
            named = [name for name in row.as_columns if name]
            if repeated := [name for n, name in enumerate(named) if name in named[:n]]:
                raise InputError(f"{path}:{row.line}: two columns are named {repeated[0]!r}")
        elif row.is_total:
            notify(left_out(path, row, "total"))
        else:
            records.append(Record(row, header))
    if not records:
        notify(f"{path}: no rows under the header")
    return rows[start], records


def left_out(path: Path, row: Row, kind: str) -> str:
    return f"{path}:{row.line}: read as a {kind}, and left out: {row.label!r}"


@contextmanager
def errors_at(path: Path, row: Row) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}:{row.line}: {error}") from None


def _header_index(rows: list[Row], path: Path, layout: Layout) -> int:
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        if layout.is_header(row):
            return index
        if any(word in layout.data_words for word in row.as_columns):
            break
    raise InputError(f"{path}:{rows[0].line if rows else 1}: {layout.expected}")
