from dataclasses import replace

import pytest
import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.check.sizing import GIB, DoesNotFitError, plan_case
from pytest_e2e_accuracy.suites.workload import Footprint

CARD, CPU = torch.device("cuda", 0), torch.device("cpu")
PARAMETERS = {"full": 2_700_000_000, "shallow": 500_000_000, "tiny": 100_000}


def plan(card_gib, device=CARD, **settings):
    def footprint(case):
        return Footprint(PARAMETERS[case.size], activations=10**7)

    case = replace(Case("suite", "model"), **settings)
    return plan_case(case, footprint, device, device, card_gib * GIB, 128 * GIB)


@pytest.mark.parametrize(
    ("card_gib", "size", "reference", "note"),
    [
        (80, "full", CARD, ""),
        (16, "shallow", CARD, "Ran shallow: at size full it needs"),
        (6, "shallow", CPU, "Ran shallow, with the reference on the CPU"),
    ],
)
def test_auto_takes_the_most_that_fits(card_gib, size, reference, note):
    chosen = plan(card_gib)
    assert (chosen.size, chosen.reference_device) == (size, reference)
    assert chosen.note.startswith(note)
    assert bool(chosen.note) == bool(note)


def test_auto_is_tiny_on_a_cpu():
    assert plan(0, device=CPU).size == "tiny"


def test_an_explicit_size_is_never_reduced():
    with pytest.raises(
        DoesNotFitError, match=r"at size full it needs about 44\.\d GiB on the card"
    ):
        plan(16, size="full")
