"""A quick, seeded slice of the two benchmarks of the verdict."""

import pytest

from benchmarks.verdict import false_alarms, faults_caught
from benchmarks.verdict.fault_kinds import KINDS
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
