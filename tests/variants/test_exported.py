from dataclasses import dataclass

import pytest
import torch
from torch import Tensor

from tests.checker.support import Model, check, finding, plain
from tests.variants.support import only_fails_under, sequences


@dataclass
class Unregistered:
    hidden: Tensor
    steps: int


def counting(model, x, scale):
    model.total.add_(x.sum(dim=(0, 1)))
    return Unregistered(plain(model, x) * scale + model.total, steps=3)


@pytest.mark.parametrize(
    ("variant", "dtype", "proof"),
    [
        ("export", "float32", "Operators in the exported program"),
        ("export", "amp_bf16", "Operators in the exported program"),
        ("aot_inductor", "amp_bf16", "It ran from a reloaded package"),
    ],
)
def test_any_output_and_a_changing_buffer_are_judged(variant, dtype, proof):
    model = Model(counting, total=torch.zeros(24))
    attempt = check(model, sequences(), 0.5, variant=variant, dtype=dtype, backend="inductor")
    assert attempt.status == "pass", attempt.message
    assert [found.key for found in attempt.findings] == ["hidden", "steps", "total"]
    assert finding(attempt, "total").note != "unchanged"
    assert proof in attempt.notes[0]


def test_a_buffer_that_the_model_rebinds_is_exported_as_it_is_without_us():
    def rebinding(model, x):
        model.total = model.total + x.sum(dim=(0, 1))
        return plain(model, x) + model.total

    attempt = check(Model(rebinding, total=torch.zeros(24)), sequences(), variant="export")
    assert attempt.status == "pass", attempt.message


def test_export_catches_python_state_that_the_trace_froze():
    def stepping(model, x):
        model.calls += 1
        return plain(model, x) * model.calls

    model = Model(stepping)
    model.calls = 0
    attempt = only_fails_under("export", model, sequences())
    assert finding(attempt, "output").call == 2


def test_a_model_that_cannot_be_exported_fails_to_run():
    model = Model(lambda model, x: plain(model, x) if x.sum() > -1e9 else x)
    attempt = check(model, sequences(), variant="export")
    assert (attempt.status, attempt.phase) == ("fail_to_run", "compiled")


def test_an_empty_program_does_not_pass():
    attempt = check(Model(lambda model, x: x), sequences(), variant="export")
    assert attempt.message == "export had no effect: the exported program has no operator"
