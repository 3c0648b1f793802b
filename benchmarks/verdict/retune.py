"""Applies today's rule to figures saved with `--raw`, to try a change without compiling again.

python -m benchmarks.verdict.retune FOLDER...
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from pathlib import Path

from benchmarks.verdict.sweep import Record, load
from pytest_e2e_accuracy.checker.model.precision import PRECISIONS
from pytest_e2e_accuracy.checker.verdict.criterion import Criterion, Evidence
from pytest_e2e_accuracy.checker.verdict.measure import Distance
from pytest_e2e_accuracy.result import Verdict

TOLERANCES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.25)


def evidence_of(figures: Record) -> Evidence:
    distances = [Distance(*figures[name]) for name in ("size", "compiled", "eager", "from_eager")]
    samples = [Distance(*sample) for sample in figures["samples"]]
    return Evidence(figures["key"], figures["kind"], *distances, samples)


def fails(record: Record, tolerance: float) -> bool:
    criterion = Criterion(PRECISIONS[record["dtype"]].unit, tolerance)
    findings = (
        criterion.first_look(e) or criterion.second_look(e) for e in map(evidence_of, record["raw"])
    )
    return any(finding.verdict is Verdict.FAIL for finding in findings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    print("Cases that fail, at tolerance", *TOLERANCES)
    for folder in parser.parse_args().folders:
        rows = defaultdict(list)
        for record in load(folder):
            if "raw" in record and record.get("family") != "precision":
                rows[record["dtype"]].append([fails(record, t) for t in TOLERANCES])
        for dtype, verdicts in rows.items():
            print(
                f"{folder.name} {dtype}, of {len(verdicts)}:",
                *map(sum, zip(*verdicts, strict=True)),
            )


if __name__ == "__main__":
    main()
