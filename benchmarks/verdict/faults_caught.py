"""Plants miscompilations, one node at a time, and counts those that the verdict catches.

python -m benchmarks.verdict.faults_caught FOLDER
"""

from __future__ import annotations

import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from torch._dynamo.utils import same

from benchmarks.verdict import sweep
from benchmarks.verdict.fault_kinds import KINDS, Kind
from benchmarks.verdict.planting import Fault, Planter, changes
from benchmarks.verdict.sweep import Record
from pytest_e2e_accuracy import Workload
from pytest_e2e_accuracy.case import DTYPES, Case
from pytest_e2e_accuracy.checker.compile.compilation import Compilation
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.model.call import Call
from pytest_e2e_accuracy.checker.model.first_run import fitted_to_eager
from pytest_e2e_accuracy.checker.model.instance import Observation
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.randomness.torch_state import float32_products
from pytest_e2e_accuracy.checker.reference.runs import ReferenceRuns, Remarks
from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.torch_compat import dynamo

MODELS = (
    "BertForMaskedLM",
    "DistillGPT2",
    "T5Small",
    "Qwen/Qwen3-0.6B",
    "XLNetLMHeadModel",
    "YituTechConvBert",
)


def measure(case: Case, kinds: Sequence[Kind] = KINDS, inductor_sample: int = 0) -> list[Record]:
    workload, planter = sweep.workload_of(case), Planter()
    with dynamo.fresh_compiler(), float32_products(tf32=False):
        records = dict(_what_faults_do(case, workload, planter, kinds, inductor_sample))
    planter.fault = None
    status = sweep.checked(case, workload, planter.as_compiled).status
    assert status is Status.PASS, f"{case.id} is {status} without a fault"
    for planter.fault, record in records.items():
        if record["change"]:
            attempt = sweep.checked(case, workload, planter.as_compiled)
            record["caught"] = attempt.status is Status.FAIL_ACCURACY
    return list(records.values())


def _what_faults_do(
    case: Case, workload: Workload, planter: Planter, kinds: Sequence[Kind], inductor_sample: int
) -> Iterator[tuple[Fault, Record]]:
    """How far each moves the float64 results, and whether the incumbent's rule sees it."""
    device = torch.device(case.device)
    plan = fitted_to_eager(Plan.of(workload, case, Compilation(planter.backend), device))
    compiler = Compiler(plan.compilation, Supervision(), Turns())
    clean = compiler.run_once(plan)
    assert clean.counts["graphs"] == 1, "the float64 replay needs a model without graph breaks"
    runs = ReferenceRuns(plan, clean.tapes, 0, Remarks(device))
    incumbent_catches = partial(_incumbent_catches, plan.calls[0], runs.eager(), runs.float64())
    with planter.in_float64() as clean_wide:
        compiler.run_once(plan)
    faults = list(_draw_faults(planter, case, kinds))
    if inductor_sample:
        planter.through_inductor = True
        faults = random.Random(f"{case.seed} {case.id}").sample(faults, inductor_sample)
    for fault in faults:
        planter.fault = fault
        try:
            with planter.in_float64() as faulty_wide:
                compiler.run_once(plan)
        except IndexError:  # A fault that stops the run needs no verdict, and does not count.
            yield fault, {**_describe(fault), "change": 0.0}
            continue
        faulty, change = compiler.run_once(plan).observations, changes(clean_wide, faulty_wide)
        if fault.kind.family == "precision":  # Widening undoes these.
            change = changes(_tensors(clean.observations), _tensors(faulty))
        yield (
            fault,
            {**_describe(fault), "change": change, "incumbent": incumbent_catches(faulty[0])},
        )


def _draw_faults(planter: Planter, case: Case, kinds: Iterable[Kind]) -> Iterator[Fault]:
    for kind in kinds:
        for direction in ("forward", "backward"):
            rng = random.Random(f"{case.seed} {case.id} {kind.name} {direction}")
            if fault := planter.draw(kind, direction, rng):
                yield fault


def _tensors(observations: Sequence[Observation]) -> list[torch.Tensor]:
    return [seen.value for observation in observations for seen in observation.values()]


def _describe(fault: Fault) -> Record:
    kind = fault.kind
    return {
        "kind": kind.name,
        "family": kind.family,
        "direction": fault.direction,
        "node": fault.node.name,
    }


def _incumbent_catches(
    call: Call, eager: Observation, reference: Observation, compiled: Observation
) -> bool:
    """Its rule, on our weights, inputs, cotangents and masks. In training it skips the outputs."""
    logging.getLogger("torch._dynamo.utils").setLevel(logging.CRITICAL)

    def values(observation: Observation) -> dict[str, torch.Tensor]:
        return {
            key: value / call.gradient_scale if kind == "gradient" else value
            for key, (kind, value, _) in observation.items()
            if not call.training or kind != "output" or key == "loss"
        }

    tolerance = 1e-2 if call.training else 1e-3
    return not same(values(eager), values(compiled), values(reference), tol=tolerance)


def report(records: Sequence[Record]) -> Iterator[str]:
    counted = [record for record in records if record["change"]]
    yield f"{len(records)} faults planted; {len(counted)} change the float64 result.\n"
    yield "| dtype | faults | caught | by the incumbent's rule | precision faults caught |"
    yield "|---|---|---|---|---|"
    for dtype in DTYPES:
        faults = [r for r in counted if r["dtype"] == dtype and r["family"] != "precision"]
        precision = [r for r in counted if r["dtype"] == dtype and r["family"] == "precision"]
        if faults or precision:
            ours, theirs = (sum(r[by] for r in faults) for by in ("caught", "incumbent"))
            shares = " | ".join(f"{n} ({n / max(len(faults), 1):.1%})" for n in (ours, theirs))
            narrower = f"{sum(r['caught'] for r in precision)} of {len(precision)}"
            yield f"| {dtype} | {len(faults)} | {shares} | {narrower} |"
    yield "\n| missed fault | dtype | model | mode | graph | node | largest change of a key |"
    yield "|---|---|---|---|---|---|---|"
    columns = ("kind", "dtype", "model", "mode", "direction", "node")
    for r in sorted(counted, key=lambda record: [record[column] for column in columns]):
        if not r["caught"] and r["family"] != "precision":
            yield f"| {' | '.join(r[column] for column in columns)} | {r['change']:.1e} |"


def main() -> None:
    parser = sweep.parser(__doc__, MODELS)
    parser.add_argument(
        "--inductor", type=int, default=0, metavar="N", help="compile N faults a case with Inductor"
    )
    parser.add_argument("--family", choices=sorted({kind.family for kind in KINDS}))
    options = parser.parse_args()
    kinds = [kind for kind in KINDS if options.family in (None, kind.family)]
    sweep.run(options, partial(measure, kinds=kinds, inductor_sample=options.inductor))
    print("\n".join(report(list(sweep.load(options.folder)))))


if __name__ == "__main__":
    main()
