"""Judges real Inductor on several seeds a compilation: first attempts, with no rules.

python -m benchmarks.verdict.false_alarms FOLDER
"""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from benchmarks.verdict import sweep
from benchmarks.verdict.sweep import KeptRuns, Record
from pytest_e2e_accuracy.case import DTYPES, Case
from pytest_e2e_accuracy.checker.compile.backends import resolve_backend
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.failures import failed_attempt
from pytest_e2e_accuracy.checker.randomness.torch_state import true_float32
from pytest_e2e_accuracy.checker.reference.runs import ReferenceRuns
from pytest_e2e_accuracy.checker.verdict.criterion import Criterion
from pytest_e2e_accuracy.checker.verdict.judge import judge
from pytest_e2e_accuracy.result import Attempt, Status
from pytest_e2e_accuracy.selection.suites import model_names, resolve_suite


def measure(case: Case, seeds: int, raw: bool = False) -> list[Record]:
    with true_float32(), Compiler(resolve_backend(case.backend)).fresh() as compiler:
        return [_judge(replace(case, seed=case.seed + n), compiler, raw) for n in range(seeds)]


def _judge(case: Case, compiler: Compiler, raw: bool) -> Record:
    phase, figures = "eager", {}
    try:
        subject = sweep.rehearsed_subject(case)
        phase = "compiled"
        compiled = compiler.run(subject)
        assert compiled.counts["graphs"]
        phase = "reference"
        runs = [(KeptRuns if raw else ReferenceRuns)(subject, compiled.tapes, n) for n in (0, 1)]
        judgement = judge(compiled.observations, runs, Criterion(subject.precision.unit))
        counts = compiled.counts | {f"{rate}_dropouts": n for rate, n in subject.dropouts.items()}
        findings = tuple(judgement.findings.values())
        attempt = Attempt(*judgement.status(), findings, seed=case.seed, compilation=counts)
        if raw:
            figures = {"raw": sweep.raw_figures(compiled.observations, runs)}
    except Exception as error:
        attempt = replace(failed_attempt(error, phase), seed=case.seed)
    return attempt.to_json() | figures


def report(records: Sequence[Record]) -> Iterator[str]:
    attempts = [(record, Attempt.from_json(record)) for record in records]
    judged = [(record, attempt) for record, attempt in attempts if attempt.findings]
    compilations = {(r["model"], r["dtype"], r["mode"]) for r, _ in judged}
    statuses = Counter(attempt.status.value for _, attempt in attempts)
    yield f"{len(judged)} cases judged, from {len(compilations)} compilations: {dict(statuses)}\n"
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
    for record, attempt in attempts:
        if attempt.status not in (Status.PASS, Status.SKIPPED):
            worst = [f"{f.key} ({f.scope}, {f.ratio:.2g}x) {f.note}" for f in attempt.failures[:3]]
            cause = ", ".join(worst) or attempt.message.partition("\n")[0]
            name = f"{record['model']} {record['dtype']} {record['mode']} seed {attempt.seed}"
            yield f"{name}: {attempt.status}: {cause}"


def main() -> None:
    parser = sweep.parser(__doc__, model_names(resolve_suite("huggingface")))
    parser.add_argument("--seeds", type=int, default=3, help="for each compilation")
    options = parser.parse_args()
    sweep.run(options, partial(measure, seeds=options.seeds, raw=options.raw))
    print("\n".join(report(list(sweep.load(options.folder)))))


if __name__ == "__main__":
    main()
