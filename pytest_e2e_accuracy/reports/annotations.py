"""GitHub Actions annotations."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_e2e_accuracy.reports import escape, phrases
from pytest_e2e_accuracy.reports.overview import lost_sections
from pytest_e2e_accuracy.reports.text import describe
from pytest_e2e_accuracy.result import Outcome, Result, RunResults

# GitHub's runner keeps ten of each level for a step, and 4,096 UTF-16 units of a message.
_MOST_OF_A_LEVEL = 10
_MESSAGE_UNITS = 4096
_TITLE_LENGTH = 255


def workflow_commands(failures: Sequence[Result], runs: Sequence[RunResults]) -> list[str]:
    """Errors for `failures` and for what `runs` lost, and warnings for their flaky passes."""
    lost = [(s.title, "\n".join(s.lines)) for run in runs for s in lost_sections(run)]
    flaky = [result for run in runs for result in run.results if result.outcome is Outcome.FLAKY]
    if len(lost) > 1:
        lost = [(lost[0][0], "\n".join(dict.fromkeys(text for _, text in lost)))]
    return [*_commands("error", failures, lost), *_commands("warning", flaky, [])]


def _commands(level: str, results: Sequence[Result], first: list[tuple[str, str]]) -> list[str]:
    results = list({result.case.id: result for result in results}.values())
    room = _MOST_OF_A_LEVEL - len(first)
    shown = len(results) if len(results) <= room else room - 1
    notes = first + [(result.case.id, describe(result)) for result in results[:shown]]
    if rest := [result.case.id for result in results[shown:]]:
        notes.append((f"{len(rest)} more cases", "\n".join(phrases.by_category(rest))))
    return [
        escape.annotation(level, escape.shorten(escape.one_line(title), _TITLE_LENGTH), _fit(text))
        for title, text in notes
    ]


def _fit(message: str) -> str:
    """Too long a message loses its middle: the end has the command that reproduces the case."""
    units = "\n".join(escape.lines(message)).encode("utf-16-le")
    if len(units) > 2 * _MESSAGE_UNITS:
        gap = "\n[...]\n".encode("utf-16-le")
        half = _MESSAGE_UNITS - len(gap)  # In bytes, two to a unit.
        units = units[:half] + gap + units[-half:]
    return units.decode("utf-16-le", "ignore")
