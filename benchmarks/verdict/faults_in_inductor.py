"""Plants small faults in real Inductor's graphs and lowerings, and counts those that are caught.

python -m benchmarks.verdict.faults_in_inductor FOLDER
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cache, partial
from unittest import mock

from benchmarks.verdict import sweep
from benchmarks.verdict.inductor_faults import GAINS, Planter
from benchmarks.verdict.sweep import Record
from pytest_e2e_accuracy.case import DTYPES, Case
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.proof.prover import Prover
from pytest_e2e_accuracy.result import Place, Proof, Status

MODELS = ("BertForMaskedLM", "DistillGPT2", "T5Small", "Qwen/Qwen3-0.6B")


def measure(case: Case, sites: int) -> Iterator[Record]:
    """The first record is of the run with every fault switched off."""
    counts = {"precision": (sites + 1) // 2, "graph": sites, "kernel": sites}
    planter = Planter(case.device, counts, case.seed)
    with planter.planting(), sweep.one_compilation(case) as compiler:
        plan = sweep.plan_of(case)
        run_once = cache(compiler.run_and_prove)
        sound = sweep.judged(plan, run_once)
        yield {"kind": "none", "status": sound.status, "attempt": sound.to_json()}
        if sound.status is not Status.PASS:
            return  # Every fault would seem to be caught.
        sound_run = run_once(plan)
        # In any order, so that a case that is stopped still gives a fair sample.
        for site in random.Random(case.seed).sample(planter.sites, len(planter.sites)):
            with planter.switched_on(site):
                # A place alone fails the case, so the slower checks run only without one.
                places = _of_the_likeliest_check(compiler, sound_run, site.kind)
                if not (is_caught := bool(places)):
                    attempt = sweep.judged(plan, compiler.run_and_prove)
                    places, is_caught = attempt.places, attempt.status is Status.FAIL_ACCURACY
            first = asdict(places[0]) if places else None
            yield {**asdict(site), "caught": is_caught, "place": first}


def _of_the_likeliest_check(compiler: Compiler, sound: CompiledRun, kind: str) -> Sequence[Place]:
    """It takes only the plan and the random numbers from `sound`, which no fault changes."""
    other = "_of_kernels" if kind == "graph" else "_of_graphs"
    with (
        mock.patch.object(compiler, "_run_replayable", return_value=sound),
        mock.patch.object(Prover, other, return_value=Proof()),
    ):
        return compiler.run_and_prove(sound.plan).proof.places


def report(records: Sequence[Record]) -> Iterator[str]:
    yield "| dtype | " + " | ".join(GAINS) + " |"
    yield "|---" * (1 + len(GAINS)) + "|"
    for dtype in DTYPES:
        kinds = [[r for r in records if (r["dtype"], r["kind"]) == (dtype, k)] for k in GAINS]
        if any(kinds):
            cells = (f"{sum(r['caught'] for r in each)} of {len(each)}" for each in kinds)
            yield f"| {dtype} | {' | '.join(cells)} |"
    placed = [record for record in records if record.get("place")]
    named = sum(r["operator"] in r["place"]["operators"] for r in placed)
    yield f"\n{len(placed)} had a place, and {named} of those named the operator.\n"
    for record in records:
        name = f"{record['model']} {record['dtype']} {record['mode']}"
        if record["kind"] == "none" and record["status"] != "pass":
            yield f"{name} with no fault: {record['status']}"
        elif record["kind"] != "none" and not record["caught"]:
            yield f"{name}: missed {record['kind']} {record['direction']} {record['operator']}"


def main() -> None:
    parser = sweep.parser(__doc__, MODELS)
    parser.add_argument("--sites", type=int, default=8, help="of each kind, in each graph")
    options = parser.parse_args()
    sweep.run(options, partial(measure, sites=options.sites))
    print("\n".join(report(list(sweep.load(options.folder)))))


if __name__ == "__main__":
    main()
