"""Plants small faults in real Inductor's graphs and lowerings, and counts those that are caught.

python -m benchmarks.verdict.faults_in_inductor FOLDER
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cache, partial

from benchmarks.verdict import sweep
from benchmarks.verdict.inductor_faults import GAINS, Planter, Site
from benchmarks.verdict.own_check import OwnCheck
from benchmarks.verdict.sweep import Record
from pytest_e2e_accuracy.case import DTYPES, Case
from pytest_e2e_accuracy.result import Place, Status

MODELS = ("BertForMaskedLM", "DistillGPT2", "T5Small", "Qwen/Qwen3-0.6B")


def measure(case: Case, sites: int, searches_graphs: bool = False) -> Iterator[Record]:
    """The first record is of the run with every fault switched off.

    A fault that its own check misses gets a second record at the end, of the whole verdict. So
    a case that is stopped early counts it as a miss.
    """
    counts = {"precision": (sites + 1) // 2, "graph": sites, "kernel": sites}
    planter = Planter(case.device, counts, case.seed)
    with planter.planting(), sweep.one_compilation(case) as compiler:
        plan = sweep.plan_of(case)
        run_once = cache(compiler.run_and_prove)
        sound = sweep.judged(plan, run_once)
        yield {"kind": "none", "status": sound.status, "attempt": sound.to_json()}
        if sound.status is not Status.PASS:
            return  # Every fault would seem to be caught.
        own_check = OwnCheck(compiler, run_once(plan), searches_graphs=searches_graphs)
        missed = []
        # In any order, so that a case that is stopped still gives a fair sample.
        for site in random.Random(case.seed).sample(planter.sites, len(planter.sites)):
            with planter.switched_on(site):
                places = own_check.places(site)
            is_harmless = not places and own_check.changed_nothing
            missed += [] if places or is_harmless else [site]
            record = _record(site, places, is_caught=bool(places), is_final=site not in missed)
            yield record | {"harmless": is_harmless}
        for site in missed:
            with planter.switched_on(site):
                attempt = sweep.judged(plan, compiler.run_and_prove)
            is_caught = attempt.status is Status.FAIL_ACCURACY
            yield _record(site, attempt.places, is_caught=is_caught, is_final=True)


def _record(site: Site, places: Sequence[Place], *, is_caught: bool, is_final: bool) -> Record:
    first = asdict(places[0]) if places else None
    return {**asdict(site), "caught": is_caught, "final": is_final, "place": first}


def report(records: Sequence[Record]) -> Iterator[str]:
    latest = {(r["model"], r["dtype"], r["mode"], r.get("number")): r for r in records}
    records = [record for record in latest.values() if not record.get("harmless")]
    yield "| dtype | " + " | ".join(GAINS) + " |"
    yield "|---" * (1 + len(GAINS)) + "|"
    for dtype in DTYPES:
        kinds = [[r for r in records if (r["dtype"], r["kind"]) == (dtype, k)] for k in GAINS]
        if any(kinds):
            cells = (f"{sum(r['caught'] for r in each)} of {len(each)}" for each in kinds)
            yield f"| {dtype} | {' | '.join(cells)} |"
    placed = [record for record in records if (record.get("place") or {}).get("operators")]
    named = sum(r["operator"] in r["place"]["operators"] for r in placed)
    yield f"\n{len(placed)} had a place, and {named} of those named the operator.\n"
    for record in latest.values():
        name = f"{record['model']} {record['dtype']} {record['mode']}"
        if record["kind"] == "none" and record["status"] != "pass":
            yield f"{name} with no fault: {record['status']}"
        elif record["kind"] != "none" and not record["caught"]:
            fault = " ".join(record[part] for part in ("kind", "direction", "operator", "node"))
            if record.get("harmless"):
                yield f"{name}: {fault} changes no result, and is not counted"
            else:
                yield f"{name}: missed {fault}{'' if record['final'] else ', by its own check'}"


def main() -> None:
    parser = sweep.parser(__doc__, MODELS)
    parser.add_argument("--sites", type=int, default=8, help="of each kind, in each graph")
    parser.add_argument("--search-graphs", action="store_true", help="for each fault's place; slow")
    options = parser.parse_args()
    sweep.run(options, partial(measure, sites=options.sites, searches_graphs=options.search_graphs))
    print("\n".join(report(list(sweep.load(options.folder)))))


if __name__ == "__main__":
    main()
