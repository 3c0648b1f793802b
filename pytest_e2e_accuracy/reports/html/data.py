"""What the page knows of every case before one is opened: enough to map, search and sum up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from pytest_e2e_accuracy.case import KNOWN_DTYPES, MODES, Case
from pytest_e2e_accuracy.reports import environments, phrases, places, sharpness
from pytest_e2e_accuracy.reports.html import figures
from pytest_e2e_accuracy.reports.html.summary import topics
from pytest_e2e_accuracy.result import Finding, Result, RunResults, Status, Verdict


@dataclass
class Row:
    """One model of one suite, in one variant."""

    results: list[Result] = field(default_factory=list)
    lost: list[tuple[str, Case]] = field(default_factory=list)
    """With the id that was selected."""


def heat_map_rows(run: RunResults) -> list[Row]:
    rows: dict[tuple[str, str, str], Row] = defaultdict(Row)
    for result in run.results:
        rows[result.case.suite, result.case.model, result.case.variant].results.append(result)
    for case_id in run.lost:
        case = phrases.case_of(case_id)
        rows[case.suite, case.model, case.variant].lost.append((case_id, case))
    return [rows[key] for key in sorted(rows, key=lambda key: [part.casefold() for part in key])]


def index(run: RunResults, rows: Sequence[Row]) -> dict[str, Any]:
    machines = environments.machines(run)
    machine_of = {id_: number for number, (_, ids) in enumerate(machines) for id_ in ids}
    cells = []
    for number, row in enumerate(rows):
        cells += [_cell(r, number) | {"machine": machine_of[r.case.id]} for r in row.results]
        cells += [
            _place(case, number) | {"id": id_, "outcome": "lost", "status": "lost"}
            for id_, case in row.lost
        ]
    return {
        "started": run.started,
        "shard": run.shard,
        "settings": phrases.settings_line(run.results),
        "dtypes": KNOWN_DTYPES,
        "modes": MODES,
        "cells": cells,
        "topics": [asdict(topic) for topic in topics(run)],
        "machines": [list(environments.flatten(machine).items()) for machine, _ in machines],
    }


def _place(case: Case, row: int) -> dict[str, Any]:
    names = ("id", "suite", "model", "dtype", "mode", "variant")
    return {"row": row} | {name: getattr(case, name) for name in names}


def _cell(result: Result, row: int) -> dict[str, Any]:
    attempt = result.decisive
    worst = _measure(result)
    return _place(result.case, row) | {
        "outcome": result.outcome,
        "status": result.status,
        "severity": figures.severity(worst) if worst else 0,
        "multiple": figures.multiple(worst) if worst else "",
        "cause": phrases.cause(attempt),
        "sharpness": figures.sharpness_of(attempt),
        "explanation": sharpness.of_attempt(attempt),
        "unchecked": len(attempt.unchecked_keys),
        "words": "\n".join(dict.fromkeys(filter(None, _words(result)))),
    }


def _measure(result: Result) -> Finding | None:
    """The key, or else the place, whose figure stands for the case, if one explains the status."""
    attempt = result.decisive
    if attempt.status is Status.PASS:
        passing = (finding for finding in attempt.findings if finding.verdict is Verdict.PASS)
        return max(passing, key=figures.severity, default=None)
    if attempt.status is Status.FAIL_ACCURACY and (failures := attempt.failures):
        return failures[0] if figures.severity(failures[0]) > 1 else None
    if attempt.places and (first := attempt.places[0]).ratio > 1:
        return Finding("", first.part, Verdict.FAIL, first.error, allowed=first.allowed)
    return None


def _words(result: Result) -> Iterator[str]:
    """What a search finds it by. Keys that simply passed would match all of a model's cases."""
    case = result.case
    yield from map(" ".join, phrases.settings_of(result).items())
    yield from phrases.result_remarks(result)
    yield from map(" ".join, phrases.triage_facts(result.triage) if result.triage else ())
    for attempt in result.attempts:
        yield from (phrases.verdict(attempt), phrases.fault(case, attempt))
        yield from phrases.attempt_remarks(case, attempt)
        yield attempt.proof.gap if attempt.proof else ""
        yield from map(places.in_full, attempt.places)
        yield from (text for _, text in phrases.quotations(attempt))
        yield from (kernel for used in attempt.attention.values() for kernel in used)
        for finding in attempt.findings:
            if finding.verdict is not Verdict.PASS or finding.second_look or finding.note:
                yield from (finding.key, phrases.key_remark(finding))
