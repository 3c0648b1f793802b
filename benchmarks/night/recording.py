"""What each case of a night did: its stages, with their times and peaks."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.hardware.estimates import estimate
from pytest_e2e_accuracy.isolation.scheduling.peaks import need_of
from pytest_e2e_accuracy.reports.json_file import read_run
from pytest_e2e_accuracy.result import Stage
from pytest_e2e_accuracy.suites import huggingface
from pytest_e2e_accuracy.suites.workload import Footprint

RECORDING = Path(__file__).with_name("recording.jsonl")
BUILDER = huggingface.__name__
MIB = 2**20
_MAY_NEED_TINY = 5 * 10**8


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


def of_results(files: Iterable[Path], earlier: Night) -> list[Recorded]:
    """The latest run at each size wins. Each case also gets smaller records, for small cards."""
    found = {(record.case.id, record.case.size): record for record in measured(earlier)}
    for result in (result for file in files for result in read_run(file).results):
        attempt, case = result.decisive, replace(result.case, suite="huggingface")
        if attempt.findings and attempt.reference_device != "cpu":
            stages = _without_repeats(attempt.stages)
            seconds = attempt.seconds - sum(s.seconds for s in attempt.stages if s.ran_out)
            host, footprint = attempt.peak_memory["host"], huggingface.footprint(case)
            found[case.id, case.size] = Recorded(case, seconds, host, stages, footprint)
    for record in list(found.values()):
        shallow = found.setdefault((record.case.id, "shallow"), _smaller(record, "shallow"))
        if shallow.footprint.parameters > _MAY_NEED_TINY:
            found.setdefault((record.case.id, "tiny"), _smaller(record, "tiny"))
    return list(found.values())


def _without_repeats(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    """What a stage that ran out had needed goes to the largest of its name."""
    kept = [stage for stage in stages if stage.seconds > 0.02 and not stage.ran_out]
    for failed in (stage for stage in stages if stage.ran_out):
        alike = (n for n, stage in enumerate(kept) if stage.name == failed.name)
        if (largest := max(alike, key=lambda n: kept[n].peak, default=None)) is not None:
            kept[largest] = replace(kept[largest], peak=max(kept[largest].peak, need_of(failed)))
    return tuple(kept)


def _smaller(record: Recorded, size: str) -> Recorded:
    """Memory shrinks as its estimate does, and time less than the weights do."""
    case, card = replace(record.case, size=size), torch.device("cuda")
    footprint = huggingface.footprint(case)
    was, now = (estimate(case, each, card, card) for each in (record.footprint, footprint))
    time = 0.3 + 0.3 * footprint.parameters / record.footprint.parameters

    def scaled(stage: Stage) -> Stage:
        name = stage.name if stage.name in now else "compiled"
        peak, kept = stage.peak * now[name] // was[name], stage.kept * now["card"] // was["card"]
        return Stage(stage.name, stage.seconds * time, kept=kept, peak=peak)

    stages = tuple(map(scaled, record.stages))
    return Recorded(case, record.seconds * time, record.host_bytes, stages, footprint, True)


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


def measured(night: Night) -> list[Recorded]:
    return [record for records in night.values() for record in records if not record.is_scaled]


def in_dtype(night: Night, dtype: str = "bfloat16") -> Night:
    return {id_: records for id_, records in night.items() if records[0].case.dtype == dtype}


def unsized(records: list[Recorded]) -> Case:
    return replace(records[0].case, size="auto")
