"""From the lines of a list or CSV file to cells, as editors and spreadsheets save them."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass
from pathlib import Path

from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.textfile import split_lines

# What pasting from a web page or a word processor leaves in a line.
_PASTED = str.maketrans(
    "\u00a0\u202f\udca0\u201c\u201d\udc93\udc94\u2018\u2019\udc91\udc92",
    "   \"\"\"\"''''",
    "\ufeff\u200b",
)
# A spreadsheet's error value, such as #REF!, is a cell and must not hide the rest of its line.
_QUOTED_OR_COMMENT = re.compile(r'"[^"]*"|#[A-Z/0]+[!?]|#N/A|(?P<comment>(?<![^\s,;"])#.*)')
_QUOTED = re.compile(r'"[^"]*"')
_DELIMITER = re.compile(r"[,;|]|\t(?![\t ]*[,;|])")
_EXCEL_HINT_OR_FENCE = re.compile(r'"?sep=.?"?|```\w*', re.IGNORECASE)
_TOTAL = re.compile(r"(?:(?:grand |sub-?)?totals?|sum):?(?: [0-9].*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    line: int
    """Counted from 1."""
    cells: tuple[str, ...]
    """Without quotes and surrounding spaces. The last one is not empty."""
    delimiter: str = ","
    comment: str = ""
    """What follows the cells, from its `#`."""

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def as_columns(self) -> list[str]:
        return [column_name(cell) for cell in self.cells]

    @property
    def label(self) -> str:
        """The first cell that is not empty."""
        return next(filter(None, self.cells), "")

    @property
    def is_total(self) -> bool:
        """A spreadsheet's sum: the word, and then nothing but figures."""
        label, *rest = filter(None, self.cells)
        return bool(_TOTAL.fullmatch(label)) and all(cell[0].isdigit() for cell in rest)


def split_rows(text: str, path: Path) -> list[Row]:
    """The rows of a table, one to a line, without blank lines and `#` comments.

    Commas, semicolons, tabs or bars part the cells: in each line, whichever comes first.
    """
    lines = enumerate(split_lines(text, path), 1)
    rows = (_split_line(line, number, path) for number, line in lines)
    return [row for row in rows if row.cells and not row.cells[0].startswith("#")]


def column_name(cell: str) -> str:
    """A header cell in one spelling: `Batch Size` and `batch-size` are `batch_size`."""
    return re.sub(r"[\s-]+", "_", cell.casefold())


def _split_line(line: str, number: int, path: Path) -> Row:
    line = line.translate(_PASTED)
    comment = next((m[0] for m in _QUOTED_OR_COMMENT.finditer(line) if m["comment"]), "")
    line = line.removesuffix(comment).strip(" ")
    if not line.strip() or _EXCEL_HINT_OR_FENCE.fullmatch(line):
        return Row(number, ())
    unquoted = _QUOTED.sub("x", line)
    if '"' in unquoted:
        raise InputError(f"{path}:{number}: a quote is not closed")
    found = _DELIMITER.search(unquoted.lstrip("\t"))
    delimiter = found[0] if found else ","
    if delimiter != "\t":
        line = line.replace("\t", " ")
    raw_cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    cells = [_unquote(cell.strip()) for cell in raw_cells]
    while cells and not cells[-1]:
        cells.pop()
    return Row(number, tuple(cells), delimiter, comment)


def _unquote(cell: str) -> str:
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] == "'" else cell
