"""The quantised variants: false alarms under real Inductor, and planted faults caught.

python -m benchmarks.verdict.quantised FOLDER
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from benchmarks.verdict import false_alarms, sweep
from benchmarks.verdict.sweep import Record
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.model.quantised import is_packed
from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.torch_compat import dynamo
from pytest_e2e_accuracy.variants import VARIANTS

MODELS = ("DistilBertForMaskedLM", "Qwen/Qwen3-0.6B", "OPTForCausalLM")
QUANTISED = [name for name, row in VARIANTS.items() if row.extra == "torchao"]


def wrong_scale(factor: float, weight: Any) -> Tensor:
    if not is_packed(weight):  # float8 training takes each scale from the weight.
        return weight * factor
    weight = copy.deepcopy(weight)
    weight.scale.mul_(factor)
    return weight


def wrong_zero_point(weight: Any) -> Tensor:
    weight = copy.deepcopy(weight)
    weight.zero_point.add_(1)
    return weight


FAULTS = {
    "scale 5% off": partial(wrong_scale, 1.05),
    "scale 25% off": partial(wrong_scale, 1.25),
    "zero point off by one": wrong_zero_point,
}


def misreading(
    fault: Callable[[Any], Tensor], inner: str = "eager", index: int | None = None
) -> Callable[..., Any]:
    """A backend that misreads one of a graph's quantised weights, by default the middle one."""

    def backend(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        run = dynamo.registered_backend(inner)(graph, inputs)
        places = [n for n, value in enumerate(inputs) if isinstance(value, torch.nn.Parameter)]
        matrices = [n for n in places if inputs[n].ndim == 2]
        if not (weights := [n for n in places if is_packed(inputs[n])] or matrices):
            return run
        place = weights[len(weights) // 2 if index is None else index % len(weights)]
        return lambda *args: run(*args[:place], fault(args[place]), *args[place + 1 :])

    return backend


def measure(case: Case, seeds: int) -> list[Record]:
    records = []
    for each in (replace(case, seed=case.seed + n) for n in range(seeds)):
        records.append(sweep.checked(each, sweep.workload_of(each)).to_json())
    for name, fault in FAULTS.items() if records[0]["status"] == Status.PASS else ():
        if fault is not wrong_zero_point or case.variant == "int4_weight_only":
            # Not a projection of queries, since a norm may follow that and undo any factor.
            backend = misreading(fault, "inductor", index=-2)
            attempt = sweep.checked(case, sweep.workload_of(case), backend)
            records.append({"fault": name, "status": attempt.status, "keys": attempt.failing_keys})
    return records


def report(records: Sequence[Record]) -> Iterator[str]:
    for variant in QUANTISED:
        own = [record for record in records if record["variant"] == variant]
        yield f"\n{variant}"
        yield from false_alarms.report([record for record in own if "fault" not in record])
        for name in FAULTS:
            for dtype in sorted({record["dtype"] for record in own}):
                found = [r["status"] for r in own if (r.get("fault"), r["dtype"]) == (name, dtype)]
                if found:
                    caught = found.count(Status.FAIL_ACCURACY)
                    yield f"{name}, {dtype}: {caught} of {len(found)} caught"


def main() -> None:
    parser = sweep.parser(__doc__, MODELS)
    parser.set_defaults(dtypes=["float32", "bfloat16"])
    parser.add_argument("--seeds", type=int, default=4, help="for each case")
    parser.add_argument("--variants", type=lambda text: text.split(","), default=QUANTISED)
    options = parser.parse_args()
    sweep.run(options, partial(measure, seeds=options.seeds), options.variants)
    print("\n".join(report(list(sweep.load(options.folder)))))


if __name__ == "__main__":
    main()
