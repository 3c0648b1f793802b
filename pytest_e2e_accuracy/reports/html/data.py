"""What the page's scripts are given: an index of all the cases, and each row's details."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from pytest_e2e_accuracy.case import DTYPES, MODES, Case
from pytest_e2e_accuracy.reports import environments, phrases
from pytest_e2e_accuracy.reports.overview import overview
from pytest_e2e_accuracy.result import Attempt, Result, RunResults, Status, Verdict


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
            _place(case, number) | {"id": id_, "outcome": "lost", "status": "lost", "keys": ""}
            for id_, case in row.lost
        ]
    sections = [*overview(run)[1:], *environments.machine_sections(run)]
    return {
        "started": run.started,
        "shard": run.shard,
        "settings": phrases.settings_line(run.results),
        "dtypes": DTYPES,
        "modes": MODES,
        "cells": cells,
        "sections": [asdict(section) for section in sections],
        "machines": [list(environments.flatten(machine).items()) for machine, _ in machines],
    }


def details(results: Sequence[Result]) -> dict[str, Any]:
    """A model's cases have much the same keys, so the names are stored once and numbered."""
    names: dict[str, int] = {}
    cases = {result.case.id: _details(result, names) for result in results}
    return {"cases": cases, "names": list(names)}


def _place(case: Case, row: int) -> dict[str, Any]:
    names = ("id", "suite", "model", "dtype", "mode", "variant")
    return {"row": row} | {name: getattr(case, name) for name in names}


def _cell(result: Result, row: int) -> dict[str, Any]:
    attempt = result.decisive
    verdict = Verdict.PASS if attempt.status is Status.PASS else Verdict.FAIL
    ratios = [finding.ratio for finding in attempt.findings if finding.verdict is verdict]
    return _place(result.case, row) | {
        "outcome": result.outcome,
        "status": result.status,
        "ratio": _number(max(ratios, default=None)),
        "cause": phrases.cause(attempt),
        "keys": "\n".join(phrases.failed_attempt_keys(result)),
        "unchecked": len(attempt.unchecked_keys),
    }


def _details(result: Result, names: dict[str, int]) -> dict[str, Any]:
    return {
        "title": phrases.title(result.case),
        "settings": phrases.settings_of(result),
        "remarks": phrases.result_remarks(result),
        "reproduce": result.case.reproduce_command(),
        "triage": phrases.triage_facts(result.triage) if result.triage else [],
        "decisive": next(n for n, a in enumerate(result.attempts) if a is result.decisive),
        "attempts": [_attempt(result.case, attempt, names) for attempt in result.attempts],
    }


def _attempt(case: Case, attempt: Attempt, names: dict[str, int]) -> dict[str, Any]:
    findings = attempt.findings
    remarks = [phrases.fault(case, attempt), *phrases.attempt_remarks(case, attempt)]
    return {
        "status": attempt.status,
        "seed": str(attempt.seed),
        "verdict": phrases.verdict(attempt),
        "remarks": list(filter(None, remarks)),
        "facts": _facts(attempt),
        "runs": dict(zip(("judged", "yardstick"), phrases.run_names(case), strict=True)),
        "texts": phrases.quotations(attempt),
        "keys": {
            "name": [names.setdefault(finding.key, len(names)) for finding in findings],
            "kind": [finding.kind for finding in findings],
            "verdict": [finding.verdict for finding in findings],
            "error": [_number(finding.error) for finding in findings],
            "eager": [_number(finding.eager_error) for finding in findings],
            "allowed": [_number(finding.allowed) for finding in findings],
            "resolution": [_number(finding.resolution) for finding in findings],
            "remark": [phrases.key_remark(finding) for finding in findings],
        },
    }


def _facts(attempt: Attempt) -> list[tuple[str, str]]:
    timings = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in attempt.timings.items())
    memory = (f"{where} {size / 2**30:.2f} GiB" for where, size in attempt.peak_memory.items())
    kernels = (f"{run}: {', '.join(used)}" for run, used in attempt.attention.items() if used)
    counts = (f"{name.replace('_', ' ')} {n}" for name, n in attempt.compilation.items())
    facts = {
        "seed": str(attempt.seed),
        "batch size": str(attempt.batch_size or ""),
        "float64 on": attempt.reference_device,
        "compilation": ", ".join(counts),
        "dropout": attempt.dropout,
        "attention": "; ".join(kernels),
        "seconds": f"{attempt.seconds:.1f}" + (f" ({timings})" if timings else ""),
        "peak memory": ", ".join(memory),
        "evidence": attempt.artifacts,
    }
    return [(name, value) for name, value in facts.items() if value]


def _number(value: float | None) -> float | str | None:
    """Three digits are all that the page shows."""
    if value is None:
        return None
    return (
        float(f"{value:.2e}") if abs(value) < 1e308 else "NaN" if math.isnan(value) else "Infinity"
    )
