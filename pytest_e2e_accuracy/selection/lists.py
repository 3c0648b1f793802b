"""Model lists: a name to a line, with or without a batch size, which is not used."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from pytest_e2e_accuracy.errors import InputError, nearest
from pytest_e2e_accuracy.selection.tables.cells import is_number
from pytest_e2e_accuracy.selection.tables.rows import Row, column_name, split_rows
from pytest_e2e_accuracy.selection.tables.table import MAX_TITLE_ROWS, Notify, errors_at, left_out
from pytest_e2e_accuracy.textfile import read_text, require_text

NAME_COLUMNS = ("name", "names", "model", "models", "model_name", "model_names")

_MOST_WORDS_COMPARED = 3


class KnownNames:
    """A suite's own names, which a file may spell in another letter case."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = dict.fromkeys(names)
        self._by_folded = {name.casefold(): name for name in self.names}

    def __contains__(self, text: str) -> bool:
        return text.casefold() in self._by_folded

    def spelling(self, text: str) -> str:
        return text if text in self.names else self._by_folded.get(text.casefold(), text)


def read_list(path: Path, known: Iterable[str] = (), notify: Notify | None = None) -> list[str]:
    """The names in the file's order, each once."""
    known_names = KnownNames(known)
    rows = split_rows(read_text(path), path)
    title = _title_rows(rows, known_names)
    header: Row | None = None
    names = []
    notices = [left_out(path, row, "title") for row in title]
    for row in rows[len(title) :]:
        if _is_header(row, known_names):
            header = row
        elif row.is_total and row.label.split()[0] not in known_names:
            notices.append(left_out(path, row, "total"))
        elif name := _name_in(row, header, known_names):
            names.append(known_names.spelling(name))
        else:
            raise _malformed(path, row, known_names)
    if not names:
        raise _malformed(path, title[0], known_names) if title else InputError(f"{path}: no models")
    if notify:
        for notice in notices:
            notify(notice)
    return list(dict.fromkeys(names))


def name_column(row: Row) -> int | None:
    """Where the models' names stand, if `row` is a header."""
    cells = row.cells
    if len(cells) == 1 and column_name(cells[0]) not in NAME_COLUMNS:
        cells = tuple(cells[0].split()) if "batch" in cells[0].casefold() else ()
    columns = [column_name(cell) for cell in cells]
    return next((columns.index(name) for name in NAME_COLUMNS if name in columns), None)


def _is_header(row: Row, known: KnownNames) -> bool:
    return name_column(row) is not None and row.cells[0] not in known


def _title_rows(rows: list[Row], known: KnownNames) -> list[Row]:
    """The leading rows of prose. One with a model's name or a batch size is a mistake instead."""
    top = rows[: MAX_TITLE_ROWS + 1]
    header_line = next((row.line for row in top if _is_header(row, known)), 0)
    rows = rows[:MAX_TITLE_ROWS]
    for count, row in enumerate(rows):
        words = " ".join(row.cells).split()
        is_prose = " " in row.cells[0] or words[0].endswith(":")
        is_entry = _is_header(row, known) or row.is_total or _name_in(row, None, known)
        is_mistake = any(map(is_number, words if is_entry else row.cells)) or any(
            nearest(word, known.names, cutoff=0.85) for word in words[:_MOST_WORDS_COMPARED]
        )
        # Above a header, even a single word is a title.
        if is_mistake or (row.line >= header_line and (is_entry or not is_prose)):
            return rows[:count]
    return rows


def _name_in(row: Row, header: Row | None, known: KnownNames) -> str | None:
    """The model that the row names, or None if the row is malformed."""
    if header and 1 < len(row.cells) <= len(header.cells):
        name, rest = row.cell(name_column(header) or 0), []
        if any(cell in known for cell in row.cells if cell != name):
            return None
    else:
        # Indenting with a tab leaves an empty first cell.
        name, *rest = [cell for cell in row.cells if cell]
        if not rest and name not in known:
            name, *rest = name.split()
    if len(rest) > 1 or not all(map(is_number, rest)):
        return None
    is_name = name in known or (
        re.fullmatch(r"\S*[^\s:]", name) and "::" not in name and not is_number(name)
    )
    return name if is_name and name.isprintable() else None


def _malformed(path: Path, row: Row, known: KnownNames) -> InputError:
    with errors_at(path, row):
        text = require_text(row.delimiter.join(row.cells))
    match = nearest(" ".join(row.cells).split()[0], known.names)
    return InputError(
        f"{path}:{row.line}: expected a model's name and at most a batch size, but found {text!r}"
        + (f"; the nearest valid name is {match!r}" if match else "")
    )
