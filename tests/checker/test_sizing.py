from dataclasses import replace
from statistics import mean, median

import pytest
import torch

from benchmarks.night import recording
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.hardware.estimates import estimate
from pytest_e2e_accuracy.checker.hardware.sizing import DoesNotFitError, size_case
from pytest_e2e_accuracy.isolation.scheduling.peaks import least_card
from pytest_e2e_accuracy.suites.workload import Footprint
from pytest_e2e_accuracy.supervision import GIB, Supervision

CARD, CPU = torch.device("cuda", 0), torch.device("cpu")
PARAMETERS = {"full": 2_700_000_000, "shallow": 500_000_000, "tiny": 100_000}


def plan(card_gib, device=CARD, measured=None, too_large=0, **settings):
    def footprint(case):
        return Footprint(PARAMETERS[case.size], activations=10**7)

    case = replace(Case("suite", "model"), **settings)
    supervision = Supervision(
        card_memory=card_gib * GIB, host_memory=128 * GIB, sizes_too_large=too_large
    )
    return size_case(case, footprint, device, device, replace(supervision, measured=measured or {}))


@pytest.mark.parametrize(
    ("card_gib", "size", "reference", "note"),
    [
        (80, "full", CARD, ""),
        (16, "shallow", CARD, "Ran shallow: at size full it needs"),
        (8, "shallow", CPU, "Ran shallow, with the reference on the CPU"),
        (3, "tiny", CARD, "Ran tiny: at size full it needs"),
    ],
)
def test_auto_takes_the_most_that_fits(card_gib, size, reference, note):
    chosen = plan(card_gib)
    assert (chosen.size, chosen.reference_device) == (size, reference)
    assert chosen.note.startswith(note)
    assert bool(chosen.note) == bool(note)
    assert chosen.can_shrink == (size != "tiny")


@pytest.mark.parametrize(
    ("settings", "size", "reference"),
    [
        ({}, "tiny", CARD),
        ({"pretrained": True}, "shallow", CPU),
        ({"reference_device": "cpu"}, "shallow", CPU),
    ],
)
def test_billions_of_weights_train_in_float64_on_the_cpu_only_if_they_must(
    settings, size, reference
):
    def gpt_oss(case):
        return {
            "full": Footprint(20_900_000_000, 900_000_000, 579_000_000),
            "shallow": Footprint(2_800_000_000, 247_000_000, 579_000_000),
            "tiny": Footprint(250_000, 160_000, 66_000),
        }[case.size]

    case = replace(Case("suite", "model", "bfloat16", "training", size="auto"), **settings)
    asked = CPU if case.reference_device == "cpu" else CARD
    a100 = Supervision(card_memory=40 * GIB, host_memory=128 * GIB)
    chosen = size_case(case, gpt_oss, CARD, asked, a100)
    assert (chosen.size, chosen.reference_device) == (size, reference)
    assert chosen.note.startswith(f"Ran {size}")


def test_auto_is_tiny_on_a_cpu():
    assert plan(0, device=CPU).size == "tiny"


def test_an_explicit_size_is_never_reduced():
    with pytest.raises(DoesNotFitError, match=r"at size full it needs about 4\d\.\d GiB on the ca"):
        plan(16, size="full")


def test_a_measurement_decides_over_the_estimate_and_is_scaled_to_the_dtype():
    measured = {"full": {"dtype": "bfloat16", "peaks": {"card": 12 * GIB, "eager": 5 * GIB}}}
    assert plan(16, measured=measured, dtype="bfloat16").size == "full"
    assert plan(80, measured=measured).needs["eager"] == pytest.approx(11 * GIB, rel=0.05)


@pytest.mark.parametrize("stage", ["comparison", "second_look"])
def test_a_measurement_without_autocast_gains_room_for_the_cast_weights(stage):
    measured = {"full": {"dtype": "bfloat16", "peaks": {stage: 2**20}}}
    plain, autocast = (
        plan(80, measured=measured, dtype=dtype, mode="inference").needs[stage]
        for dtype in ("bfloat16", "amp_fp16")
    )
    assert plain < GIB / 4
    assert autocast > 2 * PARAMETERS["full"]


def test_a_model_that_is_mostly_weights_is_not_made_smaller_for_a_margin():
    gpt_j = Footprint(6_050_882_784, 774_602_752, largest_weight=206_438_400)
    case = Case("suite", "model", "bfloat16", "training", size="auto")
    h100 = Supervision(card_memory=int(79.2 * GIB), host_memory=128 * GIB)
    assert size_case(case, lambda case: gpt_j, CARD, CARD, h100).note == ""


@pytest.mark.parametrize(("peak_gib", "size"), [(14, "full"), (14.6, "shallow")])
def test_a_model_that_was_measured_to_fit_is_not_made_smaller(peak_gib, size):
    measured = {"full": {"dtype": "bfloat16", "peaks": {"card": int(peak_gib * GIB)}}}
    assert plan(16, measured=measured, dtype="bfloat16").size == size


def test_the_estimate_is_just_above_what_large_cases_took_on_a_card():
    ran = recording.measured(recording.read())
    shares = [
        least_card(record.stages) / estimate(record.case, record.footprint, CARD, CARD)["card"]
        for record in ran
        if least_card(record.stages) > 4 * GIB
    ]
    assert median(shares) > 0.85
    assert mean(share <= 1 for share in shares) > 0.95


def test_a_size_that_ran_out_of_memory_is_passed_over():
    assert plan(80, too_large=1).note == "Ran shallow: at size full it ran out of memory."
