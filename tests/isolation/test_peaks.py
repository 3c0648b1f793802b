from dataclasses import replace

import pytest

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.scheduling.peaks import Peaks, recorded_peaks
from pytest_e2e_accuracy.result import Attempt, Finding, Outcome, Result, Stage, Status, Verdict
from pytest_e2e_accuracy.supervision import GIB

BERT = Case("mine", "Bert", device="cuda")
RAN = Attempt(
    Status.PASS,
    findings=(Finding("output", "output", Verdict.PASS),),
    size="full",
    peak_memory={"host": 5 * GIB, "card": 900},
    stages=(
        Stage("build", peak=100, granted=200),
        Stage("reference", peak=700, granted=720, ran_out=True),
        Stage("reference", peak=900, granted=1900),
        Stage("off_card", peak=5),
    ),
)
PEAKS = {"card": 900, "build": 100, "reference": 900, "host": 3 * GIB}


def test_a_measured_case_tells_of_the_same_model_in_every_dtype():
    peaks = Peaks({})
    assert peaks.of(BERT) == {}
    peaks.learn(BERT, RAN)
    for case in (BERT, replace(BERT, dtype="float16")):
        assert peaks.of(case) == {"full": {"dtype": "float32", "peaks": PEAKS}}


def test_a_stage_that_ran_out_gets_more_next_time_though_its_repeat_took_less():
    stages = (
        *RAN.stages,
        Stage("compiled", peak=790, granted=800, ran_out=True),
        Stage("compiled", peak=600, granted=1600),
    )
    peaks = Peaks({})
    peaks.learn(BERT, replace(RAN, stages=stages))
    assert peaks.of(BERT)["full"]["peaks"]["compiled"] == 900


@pytest.mark.parametrize(
    "other", [{"model": "T5"}, {"device": "xpu"}, {"batch_size": 64}, {"variant": "ddp"}]
)
def test_an_earlier_run_counts_only_for_its_own_case(other):
    peaks = Peaks(recorded_peaks([Result(BERT, (RAN,), Outcome.PASSED)]))
    assert peaks.of(BERT)["full"]["peaks"] == PEAKS
    assert peaks.of(replace(BERT, **other)) == {}


@pytest.mark.parametrize("change", [{"status": Status.CRASH}, {"reference_device": "cpu"}])
def test_a_run_that_stopped_short_or_moved_its_reference_tells_nothing(change):
    assert recorded_peaks([Result(BERT, (replace(RAN, **change),), Outcome.FAILED)]) == {}


def test_the_largest_process_of_a_variant_does_not_stand_for_all():
    peaks, ddp = Peaks({}), replace(BERT, variant="ddp")
    peaks.learn(ddp, RAN)
    assert "host" not in peaks.of(ddp)["full"]["peaks"]


def test_a_first_night_has_the_shipped_peaks_even_beside_an_earlier_releases_cache():
    builder = "pytest_e2e_accuracy.suites.huggingface"
    case = Case("any", "BertForMaskedLM", builder=builder, device="cuda")
    old = {f"{case.id} full cuda 0": {"host": 1, "card": 1}}
    assert Peaks(old).of(case)["full"]["peaks"]["reference"] > GIB
    assert Peaks({}).of(replace(case, builder="mine")) == {}


@pytest.mark.parametrize(
    ("dtype", "measured_in"),
    [("float16", "bfloat16"), ("amp_fp16", "amp_fp16"), ("amp_bf16", "amp_fp16")],
)
def test_a_first_night_takes_the_shipped_peaks_of_the_most_alike_dtype(dtype, measured_in):
    builder = "pytest_e2e_accuracy.suites.huggingface"
    case = Case("any", "BertForMaskedLM", dtype, builder=builder, device="cuda")
    assert Peaks({}).of(case)["full"]["dtype"] == measured_in
