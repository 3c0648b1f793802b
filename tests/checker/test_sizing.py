from dataclasses import replace

import pytest
import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.hardware.sizing import DoesNotFitError, size_case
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


def test_a_size_that_ran_out_of_memory_is_passed_over():
    assert plan(80, too_large=1).note == "Ran shallow: at size full it ran out of memory."
