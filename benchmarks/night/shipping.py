"""Writes the peaks and durations that a first night starts from."""

from __future__ import annotations

import csv
from collections.abc import Sequence

from benchmarks.night.recording import MIB, Recorded
from pytest_e2e_accuracy.checker.hardware.turns import OFF_CARD
from pytest_e2e_accuracy.isolation.scheduling.peaks import CASE_COLUMNS, SHIPPED_PEAKS, least_card
from pytest_e2e_accuracy.result import PROOF_STAGES, Attempt, Outcome, Result, Status
from pytest_e2e_accuracy.selection.durations import write_durations
from pytest_e2e_accuracy.shipped import SHIPPED

_STAGES = (
    "build",
    "eager",
    "compiled",
    "replay",
    *PROOF_STAGES,
    "reference",
    "comparison",
    "second_look",
)


def write_peaks(records: Sequence[Recorded]) -> None:
    with SHIPPED_PEAKS.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow([*CASE_COLUMNS, "host", "card", *_STAGES])
        rows.writerows(sorted(_row(record) for record in records if not record.is_scaled))


def write_times(records: Sequence[Recorded]) -> None:
    """Of each case at the largest size that ran."""
    largest = {r.case.id: r for r in sorted(records, key=lambda r: r.footprint.parameters)}
    results = (
        Result(record.case, (Attempt(Status.PASS, seconds=record.seconds),), Outcome.PASSED)
        for record in largest.values()
    )
    write_durations(SHIPPED / "durations.csv", results)


def _row(record: Recorded) -> list[object]:
    case, turns = record.case, [stage for stage in record.stages if stage.name != OFF_CARD]
    card = least_card(turns)
    peaks = (max((s.peak // MIB for s in turns if s.name == n), default="") for n in _STAGES)
    named = [case.builder.rpartition(".")[2], case.model, case.dtype, case.mode, case.size]
    return [*named, record.host_bytes // MIB, card // MIB, *peaks]
