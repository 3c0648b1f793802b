"""A report as sections of plain data, laid out for a terminal or as Markdown."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pytest_e2e_accuracy.reports import escape

# GitHub takes 65,536 characters in an issue or comment, and 1 MiB in a step summary.
MARKDOWN_BYTES = 60_000
_MARKDOWN_CELL = 600
_WIDEST_PADDING = 80

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True)
class Section:
    title: str
    lines: Sequence[str] = ()
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    commands: Sequence[str] = ()


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[Section]:
    """A section for the rows, or none if there are none."""
    return [Section(title, header=header, rows=rows)] if rows else []


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """In the order of first appearance. A key that no item has gives an empty list."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[escape.one_line(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_PADDING) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def as_text(sections: Sequence[Section]) -> list[str]:
    lines = []
    for section in sections:
        body = [*section.lines, *section.commands]
        if section.rows:
            body += columns([section.header, *section.rows])
        lines += ["", section.title, *(f"  {line}" for line in body)]
    return [escape.log_line(line) for line in lines[1:]]


def as_markdown(sections: Sequence[Section]) -> str:
    """Too long a report loses the ends of its longest sections, then its last sections."""
    most_rows, shown = 1000, len(sections)
    while True:
        parts = [
            _markdown(s, most_rows, "###" if n else "##") for n, s in enumerate(sections[:shown])
        ]
        if shown < len(sections):
            parts.append(f"Left out for length: {len(sections) - shown} more sections.")
        text = "\n\n".join(parts) + "\n"
        if len(text.encode()) <= MARKDOWN_BYTES:
            return text
        if most_rows > 1:
            most_rows = most_rows * 2 // 3
        else:
            shown = shown * 2 // 3


def _markdown(section: Section, most_rows: int, heading: str) -> str:
    parts = [f"{heading} {_inline(section.title)}"]
    if section.lines:
        parts.append("\n".join(f"- {_inline(line)}" for line in section.lines[:most_rows]))
    if section.rows:
        header, *rows = (
            [_inline(cell).replace("|", r"\|") for cell in row]
            for row in (section.header, *section.rows[:most_rows])
        )
        rule = ["---"] * len(header)
        parts.append("\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)))
    if section.commands:
        parts.append(escape.code_block(section.commands[:most_rows]))
    bodies = (section.lines, section.rows, section.commands)
    if left_out := sum(len(body[most_rows:]) for body in bodies):
        parts.append(f"Left out for length: {left_out} more.")
    return "\n\n".join(parts)


def _inline(text: str) -> str:
    return escape.markdown(escape.shorten(text, _MARKDOWN_CELL))
