"""GitHub Actions annotations."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_e2e_accuracy.reports import escape, phrases
from pytest_e2e_accuracy.reports.overview import lost_sections
from pytest_e2e_accuracy.reports.text import describe
from pytest_e2e_accuracy.result import Outcome, Result, Run

# GitHub shows ten of each level for a step, and cuts a message at 4,096 characters.
_MOST_OF_A_LEVEL = 10
_MESSAGE_LENGTH = 4000


def workflow_commands(failures: Sequence[Result], runs: Sequence[Run]) -> list[str]:
    """Errors for `failures` and for what `runs` lost, and warnings for their flaky passes."""
    lost = [(s.title, "\n".join(s.lines)) for run in runs for s in lost_sections(run)]
    flaky = [result for run in runs for result in run.results if result.outcome is Outcome.FLAKY]
    return [*_commands("error", failures, lost), *_commands("warning", flaky, [])]


def _commands(level: str, results: Sequence[Result], first: list[tuple[str, str]]) -> list[str]:
    room = max(_MOST_OF_A_LEVEL - len(first), 1)
    shown = len(results) if len(results) <= room else room - 1
    notes = first + [(result.case.id, describe(result)) for result in results[:shown]]
    if rest := [result.case.id for result in results[shown:]]:
        notes.append((f"{len(rest)} more cases", "\n".join(phrases.by_category(rest))))
    return [
        escape.annotation(level, title, escape.shorten(message, _MESSAGE_LENGTH))
        for title, message in notes
    ]
