"""Under real Inductor. The user's own settings win, which shows what happens without the effect."""

import pytest
import torch
from torch._inductor import select_algorithm

from tests.checker.support import Model, check
from tests.variants.support import Stack, sequences


def inductor(model, variant, **settings):
    return check(model, sequences(), variant=variant, backend="inductor", **settings)


def linear():
    return Model(lambda model, x: model.linear(x))


@pytest.mark.parametrize(
    ("variant", "proof"),
    [
        ("freezing", "Frozen weights in the generated code: "),
        ("max_autotune", "Operators tuned: 1."),
        ("cpp_wrapper", "Graphs whose kernels are called from C++: 1 of 1."),
    ],
)
def test_it_passes_only_where_the_setting_is_seen_at_work(variant, proof):
    attempt = inductor(linear(), variant)
    assert attempt.status == "pass", attempt.message
    assert attempt.notes[0].startswith(proof)
    without = inductor(linear(), variant, options=(f"{variant}=False",))
    assert without.status == "not_compiled"
    assert without.message.startswith(f"{variant} had no effect")


def test_a_moved_private_name_stops_only_the_variant_that_needs_it(monkeypatch):
    monkeypatch.delattr(select_algorithm, "AlgorithmSelectorCache")
    attempt = inductor(linear(), "max_autotune")
    assert attempt.status == "inconclusive"
    assert attempt.message.startswith(f"torch {torch.__version__} has no torch._inductor.select_")
    assert inductor(linear(), "freezing").status == "pass"


@pytest.mark.parametrize("variant", ["dynamic", "checkpointing"])
def test_dropout_stays_live_in_generated_kernels(variant):
    attempt = inductor(Stack(depth=1), variant, mode="training")
    assert (attempt.status, attempt.dropout) == ("pass", "live"), attempt.message
