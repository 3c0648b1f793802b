"""What a function reaches is copied and checked, or else the check says that it is not."""

import functools
import subprocess
import sys
import threading
import types

import pytest
import torch
from torch import nn

from tests.api.test_check import WRONG, check, keys

NORM = nn.BatchNorm1d(24)
LIBRARY = types.ModuleType("library")
LIBRARY.norm = NORM


class ByClassAttribute:
    norm = NORM

    def __call__(self, x):
        return self.norm(x)


class ByGlobal:
    def step(self, x):
        return NORM(x)


@pytest.mark.parametrize(
    ("function", "others"),
    [
        (lambda x: LIBRARY.norm(x), ()),
        (ByClassAttribute(), ()),
        (ByGlobal().step, ()),
        (lambda x, model: model(x), (NORM,)),
    ],
)
def test_a_weight_that_cannot_be_copied_is_refused_before_it_changes(function, others):
    result = check(function, (torch.randn(4, 24), *others), backend="eager")
    assert result.status == "model_fail_to_load"
    assert "a weight of shape (24,) that could not be copied" in str(result)
    assert (NORM.weight.grad, NORM.running_mean.any()) == (None, False)


def test_a_module_that_takes_a_module_says_what_it_leaves_out():
    class Applying(nn.Module):
        def forward(self, model, x):
            return model(x)

    result = check(Applying(), (nn.LayerNorm(24), torch.randn(4, 24)), backend="eager")
    assert "The weights of a module among the inputs are not checked." in result.attempt.notes


@torch.enable_grad()
def decorated(x):
    return NORM(x)


class Locked:
    def __init__(self):
        self.lock, self.linear = threading.Lock(), nn.Linear(24, 3)

    def predict(self, x):
        return self.linear(x)


@pytest.mark.parametrize(
    ("function", "key"),
    [
        (lambda x: decorated(x), "NORM.weight.grad"),
        (Locked().predict, "linear.weight.grad"),
        (torch.randn(3, 4, requires_grad=True).matmul, "grad"),
    ],
)
def test_weights_behind_a_decorator_a_lock_or_a_tensors_method(function, key):
    result = check(function, torch.randn(4, 24), backend="aot_eager", dtype="bfloat16")
    assert result.status == "pass", result
    assert key in keys(result)


@pytest.mark.parametrize("has_run", [False, True])
def test_what_a_hook_hands_to_the_function_is_of_the_same_run(has_run):
    model, seen, x = nn.Sequential(nn.Linear(24, 8), nn.Linear(8, 3)), {}, torch.randn(4, 24)
    model[0].register_forward_hook(lambda module, inputs, out: seen.update(features=out))

    def features(x):
        model(x)
        return seen["features"] * 2

    if has_run:
        features(torch.randn(5, 24))
    result = check(features, x, backend="aot_eager")
    assert result.status == "pass", result
    assert "model.0.weight.grad" in keys(result)
    assert "output" in check(features, x, backend=WRONG).failing_keys


def test_an_attributes_name_is_not_taken_for_a_global():
    linear = nn.Linear(24, 3).eval()
    linear.NORM = 1
    result = check(lambda x: linear(x) + linear.NORM, torch.randn(4, 24), backend="eager")
    assert (result.case.mode, keys(result)) == ("inference", {"output"})


def test_a_name_that_only_ends_as_ours_is_kept():
    model = nn.Sequential()
    model.add_module("data_owner", nn.Linear(24, 3))
    assert "data_owner.bias.grad" in keys(check(model.forward, torch.randn(4, 24), backend="eager"))


SCRIPT = """
import torch
from pytest_e2e_accuracy import assert_accurate

model = torch.nn.Sequential(torch.nn.Linear(24, 24), torch.nn.Linear(24, 3))

def step(x):
    return model(x).tanh()

if {guard}:
    assert_accurate(step, torch.randn(4, 24), variant="ddp", backend="aot_eager", device="cpu")
    print("shared:", model[0].weight.is_shared())
"""


@pytest.mark.parametrize(
    ("guard", "said"),
    [
        ("__name__ == '__main__'", "shared: False"),
        ("True", "put the check under if __name__"),
    ],
)
@pytest.mark.thorough
def test_a_scripts_function_on_ranks(tmp_path, guard, said):
    (tmp_path / "script.py").write_text(SCRIPT.format(guard=guard))
    run = functools.partial(subprocess.run, capture_output=True, text=True, cwd=tmp_path)
    ended = run([sys.executable, "script.py"])
    assert said in ended.stdout + ended.stderr
