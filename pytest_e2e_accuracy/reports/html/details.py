"""What the page shows of an open case."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.reports import phrases, places, sharpness
from pytest_e2e_accuracy.reports.html import figures
from pytest_e2e_accuracy.result import Attempt, Result, Verdict


def details(results: Sequence[Result]) -> dict[str, Any]:
    """A model's cases have much the same keys, so the names are stored once and numbered."""
    names: dict[str, int] = {}
    cases = {result.case.id: _details(result, names) for result in results}
    return {"cases": cases, "names": list(names)}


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
    remarks = [phrases.fault(case, attempt), *sharpness.of_attempt(attempt)]
    remarks += phrases.attempt_remarks(case, attempt)
    return {
        "status": attempt.status,
        "seed": str(attempt.seed),
        "verdict": phrases.verdict(attempt),
        "remarks": list(filter(None, remarks)),
        "places": list(map(places.in_full, attempt.places)),
        "facts": _facts(attempt),
        "runs": dict(zip(("judged", "yardstick"), phrases.run_names(case), strict=True)),
        "texts": phrases.quotations(attempt),
        "keys": {
            "name": [names.setdefault(finding.key, len(names)) for finding in findings],
            "kind": [finding.kind for finding in findings],
            "verdict": [finding.verdict for finding in findings],
            "rank": _ranks(attempt),
            "error": [figures.error(finding.error) for finding in findings],
            "eager": [figures.error(finding.eager_error) for finding in findings],
            "allowed": [figures.error(finding.allowed) for finding in findings],
            "resolution": [figures.error(finding.resolution) for finding in findings],
            "multiple": [figures.multiple(finding) for finding in findings],
            "remark": [phrases.key_remark(finding) for finding in findings],
        },
    }


def _ranks(attempt: Attempt) -> list[int]:
    """Each key's place, worst first. The failures keep the order that the headline uses."""
    others = [finding for finding in attempt.findings if finding.verdict is not Verdict.FAIL]
    others.sort(key=lambda finding: (finding.verdict is Verdict.PASS, -figures.severity(finding)))
    rank_of = {id(finding): rank for rank, finding in enumerate([*attempt.failures, *others])}
    return [rank_of[id(finding)] for finding in attempt.findings]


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
        "not proved": attempt.proof.gap if attempt.proof else "",
        "dropout": attempt.dropout,
        "attention": "; ".join(kernels),
        "seconds": f"{attempt.seconds:.1f}" + (f" ({timings})" if timings else ""),
        "peak memory": ", ".join(memory),
        "evidence": attempt.artifacts,
    }
    return [(name, value) for name, value in facts.items() if value]
