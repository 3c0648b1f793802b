"""What must hold for any tensors."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_e2e_accuracy.checker.verdict import measure
from pytest_e2e_accuracy.checker.verdict.comparison import compare
from pytest_e2e_accuracy.checker.verdict.criterion import Criterion
from pytest_e2e_accuracy.result import Finding

UNIT = 2.0**-8
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
shapes = st.lists(st.integers(1, 9), max_size=3)
levels = st.sampled_from([0, 1e-5, 1e-3, 4e-3, 1e-2, 3e-2, 0.1, 1, 100])


@st.composite
def runs(draw):
    """Compiled, eager, the reference and two samples of rounding."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    shape = draw(shapes)
    reference, *noises = torch.randn(5, *shape, generator=generator, dtype=torch.float64)
    compiled, eager, *samples = (reference + draw(levels) * noise for noise in noises)
    return [compiled, eager, reference, *samples]


def judged(compiled, eager, reference, *samples, tolerance=1.0):
    outcome = compare("key", "output", compiled, eager, reference, Criterion(UNIT, tolerance))
    if isinstance(outcome, Finding):
        return outcome
    for sample in samples:
        outcome.add_sample(sample)
    return outcome.finding()


@seeded
@given(runs(), st.integers(-60, 60), st.sampled_from([1, -1]))
def test_scaling_changes_no_verdict(values, exponent, sign):
    scaled = [value * sign * 2.0**exponent for value in values]
    assert judged(*scaled).verdict == judged(*values).verdict


@seeded
@given(
    runs(), st.sampled_from([math.nan, math.inf, -math.inf]), st.integers(0, 10**6), st.booleans()
)
def test_a_non_finite_mismatch_never_passes(values, poison, position, in_eager_too):
    for value in values[: 1 + in_eager_too]:
        value.view(-1)[position % value.numel()] = poison
    assert judged(*values, tolerance=1e9).verdict == ("unchecked" if in_eager_too else "fail")


@seeded
@given(runs(), st.sampled_from([math.nan, math.inf]), st.integers(0, 10**6))
def test_a_finite_result_never_passes_for_a_non_finite_one(values, poison, position):
    for value in values[1:]:
        value.view(-1)[position % value.numel()] = poison
    assert judged(*values).verdict != "pass"


@seeded
@given(runs())
def test_the_exact_result_passes_and_eagers_own_never_fails(values):
    _, eager, reference, *samples = values
    assert judged(reference, eager, reference, *samples).verdict == "pass"
    assert judged(eager, eager, reference, *samples).verdict != "fail"


@seeded
@given(runs())
def test_no_yardstick_clears_a_result_that_is_wholly_wrong(values):
    _, eager, reference, *samples = values
    assert judged(-reference, eager, reference, *samples).verdict != "pass"


@seeded
@given(runs())
def test_a_larger_tolerance_fails_nothing_more(values):
    assert judged(*values).verdict == "fail" or judged(*values, tolerance=3).verdict != "fail"


@pytest.mark.parametrize(
    ("of_samples", "of_one_element", "verdict"),
    [(1, 100, "unchecked"), (1, 300, "fail"), (UNIT, 30, "fail")],
    ids=["lost", "far beyond", "lost in eager alone"],
)
def test_a_key_that_rounding_replaces_fails_only_if_far_beyond_that(
    of_samples, of_one_element, verdict
):
    """As in ConvMixer, where a channel that nearly dies in one run gets a huge gradient."""
    reference, *noises = torch.randn(19, 768, dtype=torch.float64)
    compiled, eager = (reference + noise for noise in noises[:2])
    compiled[0] += of_one_element
    samples = (reference + of_samples * noise for noise in noises[2:])
    assert judged(compiled, eager, reference, *samples).verdict == verdict


def test_chunks_change_no_distance(monkeypatch):
    reference, value = torch.randn(2, 50, 30, dtype=torch.float64)
    difference = value - reference
    monkeypatch.setattr(measure, "_CHUNK_ELEMENTS", 100)
    expected = [
        difference.norm(),
        (difference * reference).sum().abs() / reference.norm(),
        difference.norm(dim=1).max(),
        difference.norm(dim=0).max(),
        difference.abs().max(),
    ]
    distance = torch.tensor(measure.Target(reference).distance(value), dtype=torch.float64)
    torch.testing.assert_close(distance, torch.stack(expected))
