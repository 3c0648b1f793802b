import torch

from benchmarks.quick_suite.__main__ import MOST_MODELS, is_enough, load
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.hardware.sizing import size_case
from pytest_e2e_accuracy.selection.durations import load_durations
from pytest_e2e_accuracy.selection.suites import model_names, resolve_suite
from pytest_e2e_accuracy.suites.workload import Footprint
from pytest_e2e_accuracy.supervision import Supervision

QUICK, WHOLE = resolve_suite("huggingface_quick"), resolve_suite("huggingface")


def test_it_reaches_every_pattern_and_nine_operators_in_ten():
    models = set(model_names(QUICK))
    assert models < set(model_names(WHOLE))
    assert len(models) <= MOST_MODELS
    assert is_enough(load(), models)
    assert not is_enough(load(), {"BertForMaskedLM"})


def test_it_has_the_rules_and_durations_of_the_whole_list():
    estimate, model = load_durations().estimate, model_names(QUICK)[0]
    assert QUICK.rules == WHOLE.rules
    assert estimate(Case(QUICK.name, model)) == estimate(Case(WHOLE.name, model))


def test_on_a_card_it_is_shallow_unless_told_otherwise():
    def size(suite, **settings):
        case, card = Case(suite.name, "m", **settings), torch.device("cuda")
        return size_case(case, lambda case: Footprint(1, 1), card, card, Supervision()).size

    assert [size(QUICK), size(QUICK, size="full"), size(WHOLE)] == ["shallow", "full", "full"]
