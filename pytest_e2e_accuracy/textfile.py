"""Reading text and tables as editors, shells and spreadsheets save them."""

from __future__ import annotations

import codecs
import csv
import re
from dataclasses import dataclass
from pathlib import Path

from pytest_e2e_accuracy.errors import InputError

MAX_BYTES = 16 * 2**20
MAX_LINE_LENGTH = 10_000

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_ENCODING_OF_MARK = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_LINE_END = re.compile(r"\r*\n|\r")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
# What pasting from a web page or a word processor leaves in a line.
_PASTED = str.maketrans("\u00a0\u202f\u201c\u201d\u2018\u2019", "  \"\"''", "\ufeff\u200b")
# A spreadsheet's error value, such as #REF!, is a cell and must not hide the rest of its line.
_QUOTED_OR_COMMENT = re.compile(r'"[^"]*"|#[A-Z/0]+[!?]|#N/A|(?P<comment>(?<![^\s,;"])#.*)')
_QUOTED = re.compile(r'"[^"]*"')
_DELIMITER = re.compile(r"[,;|]|\t(?![\t ]*[,;|])")
_EXCEL_HINT_OR_FENCE = re.compile(r'"?sep=.?"?|```\w*', re.IGNORECASE)


@dataclass(frozen=True)
class SavedText:
    """A file's text, with what it takes to save it again in the same form."""

    text: str
    """Its lines end in a line feed, whatever the file has."""
    encoding: str = "utf-8"
    mark: bytes = b""
    line_end: str = "\n"

    def encode(self) -> bytes:
        return self.mark + self.text.replace("\n", self.line_end).encode(self.encoding)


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


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """The file's text, with no byte order mark and with line feeds for line ends."""
    return read_saved(path, max_bytes).text


def read_saved(path: Path, max_bytes: int = MAX_BYTES) -> SavedText:
    data = _read_bytes(path, max_bytes)
    mark = next((mark for mark in _ENCODING_OF_MARK if data.startswith(mark)), b"")
    data = data.removeprefix(mark)
    encoding = _ENCODING_OF_MARK[mark] if mark else _guess_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding).count("\n") + 1
        raise InputError(f"{path}:{line}: not text in {encoding}; save it as UTF-8") from None
    first_end = _LINE_END.search(text)
    # Old Windows tools end a file with Ctrl-Z.
    text = (_LINE_END.sub("\n", text) if "\r" in text else text).removesuffix("\x1a")
    if control := _CONTROL_CHARACTER.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise InputError(f"{path}:{line}: not a text file (it holds {control[0]!r})")
    return SavedText(text, encoding, mark, first_end[0][-2:] if first_end else "\n")


def read_lines(path: Path, max_bytes: int = MAX_BYTES) -> list[str]:
    """The lines of a file in some language, such as TOML, for that language's own parser."""
    lines = read_text(path, max_bytes).replace("\u00a0", " ").split("\n")
    for number, line in enumerate(lines, 1):
        _check_length(line, number, path)
    return lines


def read_rows(path: Path) -> list[Row]:
    """The rows of a table, one to a line, without blank lines and `#` comments.

    Commas, semicolons, tabs or bars part the cells: in each line, whichever comes first.
    Title and header rows are for the caller to recognise, with `column_name`.
    """
    return split_rows(read_text(path), path)


def split_rows(text: str, path: Path) -> list[Row]:
    rows = (_split_line(line, number, path) for number, line in enumerate(text.split("\n"), 1))
    return [row for row in rows if row.cells and not row.cells[0].startswith("#")]


def column_name(cell: str) -> str:
    """A header cell in one spelling: `Batch Size` and `batch-size` are `batch_size`."""
    return re.sub(r"[\s-]+", "_", cell.casefold())


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        with open(path, "rb") as file:
            data = bytearray()
            while len(data) <= max_bytes and (chunk := file.read(2**20)):
                data += chunk
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes / 2**20:g} MiB")
    return bytes(data)


def _guess_encoding(data: bytes) -> str:
    start = data[:200]
    if start[1::2].count(0) > len(start) / 4:
        return "utf-16-le"
    if start[0::2].count(0) > len(start) / 4:
        return "utf-16-be"
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def _check_length(line: str, number: int, path: Path) -> None:
    if len(line) > MAX_LINE_LENGTH:
        raise InputError(f"{path}:{number}: longer than the limit of {MAX_LINE_LENGTH} characters")


def _split_line(line: str, number: int, path: Path) -> Row:
    _check_length(line, number, path)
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
