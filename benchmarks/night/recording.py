"""What each case of a night did: its stages, with their times and peaks."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.result import Stage
from pytest_e2e_accuracy.suites.workload import Footprint

RECORDING = Path(__file__).with_name("recording.jsonl")
BUILDER = "pytest_e2e_accuracy.suites.huggingface"
MIB = 2**20


@dataclass(frozen=True)
class Recorded:
    case: Case
    """With the size that ran."""
    seconds: float
    """All of its life but the waiting."""
    host_bytes: int
    stages: tuple[Stage, ...]
    footprint: Footprint
    is_scaled: bool = False
    """It did not run at this size: the figures are derived from another."""


Night = dict[str, list[Recorded]]
"""By id, the case at each size at which it was recorded."""


def write(records: Iterable[Recorded], path: Path = RECORDING) -> None:
    def row(record: Recorded) -> dict[str, object]:
        case, stages = record.case, record.stages
        return {
            "case": [case.model, case.dtype, case.mode, case.size],
            "scaled": record.is_scaled,
            "seconds": round(record.seconds, 1),
            "host": record.host_bytes // MIB,
            "footprint": list(vars(record.footprint).values()),
            "stages": [[s.name, round(s.seconds, 2), s.kept // MIB, s.peak // MIB] for s in stages],
        }

    lines = sorted(json.dumps(row(record), separators=(",", ":")) for record in records)
    path.write_text("".join(f"{line}\n" for line in lines))


def read(path: Path = RECORDING) -> Night:
    night: Night = {}
    for row in map(json.loads, path.read_text().splitlines()):
        model, dtype, mode, size = row["case"]
        case = Case("huggingface", model, dtype, mode, builder=BUILDER, device="cuda", size=size)
        stages = tuple(
            Stage(name, seconds, kept=kept * MIB, peak=peak * MIB)
            for name, seconds, kept, peak in row["stages"]
        )
        footprint = Footprint(*row["footprint"])
        record = Recorded(case, row["seconds"], row["host"] * MIB, stages, footprint, row["scaled"])
        night.setdefault(case.id, []).append(record)
    return night


def unsized(records: list[Recorded]) -> Case:
    return replace(records[0].case, size="auto")
