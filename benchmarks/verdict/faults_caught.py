"""Plants miscompilations, one node at a time, and counts those that the verdict catches.

python -m benchmarks.verdict.faults_caught FOLDER
"""

from __future__ import annotations

import logging
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch._dynamo.utils import same

from benchmarks.verdict import sweep
from benchmarks.verdict.fault_kinds import KINDS, Kind
from benchmarks.verdict.planting import Fault, Planter, changes
from benchmarks.verdict.sweep import KeptRuns, Record
from pytest_e2e_accuracy.case import DTYPES, Case
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.model.step import Observation
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.checker.verdict.criterion import Criterion
from pytest_e2e_accuracy.checker.verdict.judge import judge
from pytest_e2e_accuracy.result import Status

MODELS = (
    "BertForMaskedLM",
    "DistillGPT2",
    "T5Small",
    "Qwen/Qwen3-0.6B",
    "XLNetLMHeadModel",
    "YituTechConvBert",
)


class _SharingConfigs(Compiler):
    """Dynamo guards some models on their config's identity, and would compile each copy anew."""

    @cached_property
    def _configs(self) -> dict[str, object]:
        return {}

    def compile(self, module: torch.nn.Module) -> Callable[..., Any]:
        for name, submodule in module.named_modules():
            if "config" in vars(submodule):
                vars(submodule)["config"] = self._configs.setdefault(name, submodule.config)
        return super().compile(module)


def measure(
    case: Case, kinds: Sequence[Kind] = KINDS, inductor_sample: int = 0, raw: bool = False
) -> list[Record]:
    subject = sweep.rehearsed_subject(case)
    planter = Planter()
    criterion = Criterion(subject.precision.unit)
    records = []
    with _SharingConfigs(planter.backend).fresh() as compiler:
        clean = compiler.run(subject)
        assert clean.counts["graphs"] == 1, "the float64 replay needs a model without graph breaks"
        reference_runs = [KeptRuns(subject, clean.tapes, call) for call in range(2)]
        status, _ = judge(clean.observations, reference_runs, criterion).status()
        assert status is Status.PASS, f"{case.id} is {status} without a fault"
        with planter.in_float64() as clean_wide:
            compiler.run(subject)
        faults = list(_draw_faults(planter, case, kinds))
        if inductor_sample:
            planter.through_inductor = True
            faults = random.Random(f"{case.seed} {case.id}").sample(faults, inductor_sample)
        for planter.fault in faults:
            try:
                with planter.in_float64() as faulty_wide:
                    compiler.run_calls(subject)
            except IndexError:  # A fault that stops the run needs no verdict, and does not count.
                records.append({**_describe(planter.fault), "change": 0.0})
                continue
            change = changes(clean_wide, faulty_wide)
            if planter.fault.kind.family == "precision":  # Widening undoes these.
                narrow = compiler.run_calls(subject).observations
                change = changes(_tensors(clean.observations), _tensors(narrow))
            record = {**_describe(planter.fault), "change": change}
            if change:
                faulty = compiler.run_calls(subject).observations
                status, _ = judge(faulty, reference_runs, criterion).status()
                record["caught"] = status is Status.FAIL_ACCURACY
                record["incumbent"] = _incumbent_catches(faulty[0], reference_runs[0], subject)
                if raw and change < 1:
                    record["raw"] = sweep.raw_figures(faulty, reference_runs)
            records.append(record)
    return records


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


def _incumbent_catches(compiled: Observation, runs: KeptRuns, subject: Subject) -> bool:
    """Its rule, on our weights, inputs, cotangents and masks. In training it skips the outputs."""
    logging.getLogger("torch._dynamo.utils").setLevel(logging.CRITICAL)
    step = subject.steps[0]

    def values(observation: Observation) -> dict[str, torch.Tensor]:
        return {
            key: value / step.gradient_scale if kind == "gradient" else value
            for key, (kind, value) in observation.items()
            if not step.training or kind != "output" or key == "loss"
        }

    tolerance = 1e-2 if step.training else 1e-3
    return not same(values(runs.eager()), values(compiled), values(runs.reference()), tol=tolerance)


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
    sweep.run(
        options, partial(measure, kinds=kinds, inductor_sample=options.inductor, raw=options.raw)
    )
    print("\n".join(report(list(sweep.load(options.folder)))))


if __name__ == "__main__":
    main()
