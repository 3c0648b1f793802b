"""Keeps other people's text (model names, keys, messages) as text in each format."""

from __future__ import annotations

import re
from collections.abc import Iterable

# Control codes, line separators, direction overrides, and what XML or UTF-8 cannot hold.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_TERMINAL_STYLE = re.compile(r"\x1b\[[0-9;]*m")
_WORKFLOW_COMMAND = re.compile(r"^\s*:(?=:)|##(?=\[)")
_LIST_NUMBER = re.compile(r"^[0-9]+(?=[.)](?: |$))")
_PLAIN_WORD = re.compile(r"(?!.*www\.)\(?(?:[^\W_]+(?:[-_./+=',][^\W_]+)*%?)?[).,:;]*", re.I)


def one_line(text: str) -> str:
    """`text` with line breaks and control codes spelt out, as in a Python string."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def log_line(text: str) -> str:
    """One line that GitHub Actions will not take for a workflow command."""
    return _WORKFLOW_COMMAND.sub(r"\g<0>\\", one_line(text))


def lines(text: str) -> list[str]:
    """The lines of a message or a log, without its colours."""
    plain = _TERMINAL_STYLE.sub("", text).strip("\r\n").expandtabs(4)
    return [one_line(line) for line in plain.splitlines()]


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def markdown(text: str) -> str:
    """Words that could be markup go in code spans, where GitHub links and mentions nothing."""
    words = log_line(text).split()
    text = " ".join(word if _PLAIN_WORD.fullmatch(word) else _code_span(word) for word in words)
    return _LIST_NUMBER.sub(r"\g<0>\\", text)


def code_block(commands: Iterable[str]) -> str:
    text = "\n".join(map(log_line, commands))
    fence = _fence(text) + "``"
    return f"{fence}sh\n{text}\n{fence}"


def _code_span(word: str) -> str:
    padding = " " if "`" in word else ""
    return f"{_fence(word)}{padding}{word}{padding}{_fence(word)}"


def _fence(text: str) -> str:
    return "`" * (1 + max(map(len, re.findall("`+", text)), default=0))


def spreadsheet_cell(text: str) -> str:
    """A spreadsheet takes a leading quote to mean that the cell is not a formula."""
    text = one_line(text)
    return f"'{text}" if text.lstrip(" '").startswith(("=", "+", "-", "@")) else text


def from_spreadsheet_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and spreadsheet_cell(cell[1:]) == cell else cell


def annotation(level: str, title: str, message: str) -> str:
    """A GitHub Actions workflow command."""
    title = one_line(title).replace("%", "%25").replace(":", "%3A").replace(",", "%2C")
    message = "%0A".join(line.replace("%", "%25") for line in lines(message))
    return f"::{level} title={title}::{message}"
