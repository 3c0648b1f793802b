"""Runs the audit of operators, and picks the guilty one from its journal."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_e2e_accuracy.reports.phrases import some
from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.triage.journal import Journal
from pytest_e2e_accuracy.triage.lab import Lab
from pytest_e2e_accuracy.triage.operators.audit import BLATANT, Suspect, audit_operators


@dataclass
class OperatorFindings:
    guilty: Suspect | None
    notes: list[str]
    journal: Journal


def find_operator(lab: Lab) -> OperatorFindings:
    journal, status = Journal(lab.new_folder()), lab.failure.status
    arguments = {"case": lab.case.to_json(), "memory": lab.memory, "folder": str(journal.folder)}
    ending = lab.job(audit_operators, {**arguments, "may_die": status is Status.CRASH})
    wrong = [Suspect(**entry) for entry in journal.all("wrong")]
    if status is Status.FAIL_ACCURACY:
        worst = max(wrong, key=lambda suspect: suspect.excess, default=None)
        guilty = next((suspect for suspect in wrong if suspect.excess >= BLATANT), worst)
    else:
        stopped = journal.last("running" if status is Status.CRASH else "raised")
        guilty = stopped and Suspect(**stopped)
    notes = list(_notes(guilty, wrong, journal))
    if guilty is None and (not ending.returned or ending.value["status"] != Status.SKIPPED):
        cause = ending.value["message"] if ending.returned else ending.cause
        notes.append(f"The audit of operators stopped: {cause}")
    return OperatorFindings(guilty, notes, journal)


def _notes(guilty: Suspect | None, wrong: list[Suspect], journal: Journal) -> Iterator[str]:
    if guilty is None:
        yield "Operator not found: each one that could be judged was right by itself."
        if unjudged := journal.last("unjudged"):
            yield f"Not judged, as they draw or the CPU lacks them: {', '.join(unjudged)}."
    elif others := sorted({each.operator for each in wrong} - {guilty.operator}):
        yield f"Also wrong on their own inputs: {some(others, 5)}."
