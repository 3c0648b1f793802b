"""Judges real Inductor: first attempts, with no rules.

python -m benchmarks.verdict.false_alarms FOLDER
"""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from benchmarks.verdict import sweep
from benchmarks.verdict.as_on_a_card import lowering_as_on_a_card
from benchmarks.verdict.sweep import Record
from pytest_e2e_accuracy.case import DTYPES, Case
from pytest_e2e_accuracy.checker.failures import failed_attempt
from pytest_e2e_accuracy.result import Attempt, Status
from pytest_e2e_accuracy.selection.suites import model_names, resolve_suite


def measure(case: Case, seeds: int) -> list[Record]:
    records = []
    with sweep.one_compilation(case) as compiler:
        for each in (replace(case, seed=case.seed + n) for n in range(seeds)):
            try:
                plan = sweep.plan_of(each)
            except Exception as error:
                return [*records, failed_attempt(error, "eager").to_json()]
            records.append(sweep.judged(plan, compiler.run_and_prove).to_json())
    return records


def report(records: Sequence[Record]) -> Iterator[str]:
    attempts = [(record, Attempt.from_json(record)) for record in records]
    judged = [(record, attempt) for record, attempt in attempts if attempt.findings]
    statuses = Counter(attempt.status.value for _, attempt in attempts)
    yield f"{len(judged)} cases judged: {dict(statuses)}\n"
    yield "| dtype | cases | alarms | keys | second look | unchecked | median resolution |"
    yield "|---|---|---|---|---|---|---|"
    for dtype in DTYPES:
        cases = [attempt for record, attempt in judged if record["dtype"] == dtype]
        if keys := [finding for attempt in cases for finding in attempt.findings]:
            alarms = sum(attempt.status is Status.FAIL_ACCURACY for attempt in cases)
            second = sum(finding.second_look for finding in keys) / len(keys)
            unchecked = sum(len(attempt.unchecked_keys) for attempt in cases) / len(keys)
            resolution = statistics.median(f.resolution for f in keys if f.resolution)
            cells = f"{len(keys)} | {second:.1%} | {unchecked:.1%} | {resolution:.1e}"
            yield f"| {dtype} | {len(cases)} | {alarms} | {cells} |"
    yield ""
    proofs = [attempt.proof for _, attempt in judged if attempt.proof]
    calls, seen = (sum(getattr(p, n) for p in proofs) for n in ("kernel_calls", "kernels_judged"))
    yield f"{sum(p.is_whole for p in proofs)} proved; {seen} of {calls} kernel calls judged"
    gaps = Counter((r["model"], a.proof.gap) for r, a in judged if a.proof and a.proof.gap)
    yield from (f"{count} of {model}: {gap}" for (model, gap), count in gaps.items())
    for record, attempt in attempts:
        if attempt.status not in (Status.PASS, Status.SKIPPED):
            worst = [f"{f.key} ({f.scope}, {f.ratio:.2g}x) {f.note}" for f in attempt.failures[:3]]
            cause = (
                ", ".join([*worst, *map(str, attempt.places[:3])])
                or attempt.message.partition("\n")[0]
            )
            name = f"{record['model']} {record['dtype']} {record['mode']} seed {attempt.seed}"
            yield f"{name}: {attempt.status}: {cause}"


def main() -> None:
    parser = sweep.parser(__doc__, model_names(resolve_suite("huggingface")))
    parser.add_argument("--seeds", type=int, default=1, help="for each case")
    parser.add_argument("--as-on-a-card", action="store_true", help="cut C++ kernels as Triton's")
    options = parser.parse_args()
    with lowering_as_on_a_card() if options.as_on_a_card else nullcontext():
        sweep.run(options, partial(measure, seeds=options.seeds))
    print("\n".join(report(list(sweep.load(options.folder)))))


if __name__ == "__main__":
    main()
