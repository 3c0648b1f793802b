"""A quick, seeded slice of the benchmarks of the verdict."""

import pytest
import torch
from torch import nn

from benchmarks.verdict import (
    false_alarms,
    faults_caught,
    faults_in_inductor,
    inductor_faults,
    sweep,
)
from benchmarks.verdict.fault_kinds import KINDS
from pytest_e2e_accuracy import Workload
from pytest_e2e_accuracy.case import Case

REAL_FAULTS = [kind for kind in KINDS if kind.family != "precision"]


def tiny(model, dtype, mode):
    builder = "pytest_e2e_accuracy.suites.huggingface"
    return Case("huggingface", model, dtype, mode, builder=builder, device="cpu", size="tiny")


@pytest.mark.parametrize(
    ("dtype", "mode", "kinds", "share"),
    [
        pytest.param("float32", "training", REAL_FAULTS[::3], 0.99, marks=pytest.mark.thorough),
        ("float16", "inference", REAL_FAULTS[1::2], 0.95),
    ],
)
def test_planted_faults_are_caught(dtype, mode, kinds, share):
    records = faults_caught.measure(tiny("DistilBertForMaskedLM", dtype, mode), kinds)
    caught = [record["caught"] for record in records if record["change"]]
    assert len(caught) >= 12
    assert sum(caught) >= share * len(caught), "\n".join(faults_caught.report(records))


def test_inductor_raises_no_false_alarm():
    records = false_alarms.measure(tiny("OPTForCausalLM", "bfloat16", "inference"), seeds=2)
    assert [record["status"] for record in records] == ["pass"] * 2
    assert [record["seed"] for record in records] == [0, 1]


class Attends(nn.Module):
    def forward(self, x, y):
        return (x * y).softmax(-1).sin()


def test_faults_in_inductor_leave_out_only_those_that_change_no_result(monkeypatch):
    workload = Workload(Attends(), tuple(torch.randn(2, 64, 64)))
    monkeypatch.setattr(sweep, "workload_of", lambda case: workload)
    monkeypatch.setattr(inductor_faults, "_is_long_sum", lambda node: False)
    case = Case("", "softmax", "float32", "inference", device="cpu")
    sound, *faults = faults_in_inductor.measure(case, sites=7)
    harmless = {fault["node"] for fault in faults if fault["harmless"]}
    assert (sound["status"], harmless) == ("pass", {"amax", "exp"})
    assert {f["node"] for f in faults if f["caught"]} == {"mul", "sub", "sum_1", "div", "sin"}


def test_a_planted_fault_counts_as_missed_until_the_whole_verdict_has_caught_it():
    case = {"model": "m", "dtype": "float32", "mode": "training", "place": None}
    fault = case | {"kind": "kernel", "direction": "forward", "operator": "aten.sin", "node": "sin"}
    first = [fault | {"number": n, "caught": False, "final": False} for n in (0, 1)]
    lines = list(faults_in_inductor.report([*first, first[0] | {"caught": True, "final": True}]))
    assert lines[2] == "| float32 | 0 of 0 | 1 of 2 | 0 of 0 |"
    assert lines[-1] == "m float32 training: missed kernel forward aten.sin sin, by its own check"
