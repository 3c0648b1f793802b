"""The run's overview, taken apart by case, so that the page can sum up any selection of cases."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from pytest_e2e_accuracy.reports import environments, phrases
from pytest_e2e_accuracy.reports.document import Section
from pytest_e2e_accuracy.reports.overview import overview
from pytest_e2e_accuracy.result import Attempt, Outcome, Result, RunResults


@dataclass(frozen=True)
class Entry:
    """What a topic says of one case."""

    id: str
    texts: Sequence[str] = ()
    group: str = ""
    """Entries of one group share a row."""


@dataclass(frozen=True)
class Topic:
    title: Sequence[str]
    """The count of cases goes between two parts."""
    layout: str
    """A name in `LAYOUTS` of summary.js."""
    entries: Sequence[Entry] = ()
    header: Sequence[str] = ()
    lines: Sequence[str] = ()
    """Of the run, and so true of any selection."""
    rows: Sequence[Sequence[str]] = ()
    """The same for all the entries."""


def topics(run: RunResults) -> list[Topic]:
    results = {r.case.id: r for r in sorted(run.results, key=lambda result: result.case.id)}
    found = [_topic(section, run, results) for section in overview(run)[1:]]
    others = zip(environments.machine_sections(run), environments.machines(run)[1:], strict=True)
    for section, (_, ids) in others:
        entries = [Entry(id_, [row[-1] for row in section.rows]) for id_ in sorted(ids)]
        title = _around_count(section.title, len(ids))
        found.append(Topic(title, "categories", entries, section.header, rows=section.rows))
    return found


def _topic(section: Section, run: RunResults, results: dict[str, Result]) -> Topic:
    title = section.title
    topic = Topic([title], "whole", header=section.header)
    if title in _GROUPED:
        layout, entries_of = _GROUPED[title]
        entries = [entry for result in results.values() for entry in entries_of(result)]
        return replace(topic, layout=layout, entries=entries)
    if title == "Variants":
        return replace(topic, layout="variants")
    if title.startswith("Lost:"):
        of_cases = phrases.by_category(run.lost)
        lines = [line for line in section.lines if line not in of_cases]
        return Topic([title], "categories", [Entry(id_) for id_ in sorted(run.lost)], lines=lines)
    if title.startswith("Triage:"):
        ids = [line.removeprefix("case: ") for line in section.lines]
        entries = [Entry(id_, _triage_lines(results[id_])) for id_ in ids if id_ in results]
        return Topic(_around_count(title, len(entries)), "cause", entries)
    prefix = f"{title.removeprefix('Failed in ')}::" if title.startswith("Failed in ") else ""
    entries = [Entry(prefix + row[0], row) for row in section.rows]
    if entries and all(entry.id in results for entry in entries):
        return replace(topic, layout="cases", entries=entries)
    return replace(topic, lines=section.lines, rows=section.rows)


def _around_count(title: str, cases: int) -> list[str]:
    return title.rsplit(phrases.count(cases, "case"), 1)


def _triage_lines(result: Result) -> list[str]:
    facts = phrases.triage_facts(result.triage) if result.triage else []
    return [f"{label}: {value}" for label, value in facts if label != "cause"]


_EntriesOf = Callable[[Result], Iterable[Entry]]


def _keys(keys_of: Callable[[Attempt], list[str]]) -> _EntriesOf:
    def entries(result: Result) -> list[Entry]:
        keys = keys_of(result.decisive)
        return [Entry(result.case.id, keys, result.case.model)] if keys else []

    return entries


def _reason(outcome: Outcome, say: Callable[[Result], str]) -> _EntriesOf:
    def entries(result: Result) -> list[Entry]:
        text = say(result) if result.outcome is outcome else ""
        return [Entry(result.case.id, [text], text)] if text else []

    return entries


def _notes(result: Result) -> list[Entry]:
    """Notes that differ only in their figures share a row."""
    notes = result.decisive.notes
    return [Entry(result.case.id, [note], re.sub(r"[0-9.,\s]+", "", note)) for note in notes]


# The sections whose rows each stand for several cases.
_GROUPED: dict[str, tuple[str, _EntriesOf]] = {
    "Unchecked keys": ("keys", _keys(lambda attempt: attempt.unchecked_keys)),
    "Keys cleared on a second look": ("keys", _keys(phrases.second_look_keys)),
    "Notes": ("shared", _notes),
    "Expected failures": (
        "shared",
        _reason(Outcome.EXPECTED_FAILURE, lambda r: f"{r.status}: {r.reason}"),
    ),
    "Skipped": (
        "shared",
        _reason(Outcome.SKIPPED, lambda r: r.reason or phrases.cause(r.decisive)),
    ),
}
