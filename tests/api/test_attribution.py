"""Whose fault an exception is."""

import pkgutil
import re
from pathlib import Path

import pytest
import torch

import pytest_e2e_accuracy
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.reports.text import describe
from pytest_e2e_accuracy.selection.expectations import Expectation
from pytest_e2e_accuracy.selection.rules.rule import Expect, Rule
from tests.checker.support import Model, check, plain
from tests.variants.support import Stack, planting, replacing, sequences

CHECKER = "pytest_e2e_accuracy.checker"


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("model.other_inputs", "unchanged"),
        ("model.first_run", "unchanged"),
        ("randomness.recorder", "is_seed_request"),
        ("compile.watched_backend", "plan_dropout"),
        ("compile.watched_backend", "replace"),
        ("randomness.player", "deque"),
        ("verdict.comparison", "Target"),
    ],
)
def test_a_fault_in_our_code_is_ours_in_any_phase(monkeypatch, owner, name):
    monkeypatch.setattr(pkgutil.resolve_name(f"{CHECKER}.{owner}"), name, None)
    attempt = check(Stack(), sequences(), mode="training", backend="aot_eager")
    assert (attempt.status, attempt.is_our_error) == ("crash", True), attempt.message
    assert "'NoneType' object is not callable" in attempt.message

    excuse = Expectation(Rule(Expect.FAILURE, "a known crash", statuses=(attempt.status,)))
    result = excuse.settle(Case("s", "m"), [attempt])
    assert result.outcome == "failed"
    assert "not of the model or the compiler" in describe(result)
    assert "--e2e-triage" not in describe(result)


def refuse(*args):
    raise NotImplementedError("no such kernel")


@pytest.mark.parametrize("variant", ["", "dynamic+checkpointing", "optimizer"])
@pytest.mark.parametrize(
    "backend",
    [
        refuse,
        lambda graph, inputs: refuse,
        lambda graph, inputs: lambda *args: [args[-1] @ torch.ones(5, 5)],
        planting(backward=replacing(torch.ops.aten.tanh_backward.default, refuse)),
    ],
    ids=["compiling", "running", "in an operator", "in backward"],
)
def test_a_fault_of_the_backend_is_not(backend, variant):
    attempt = check(Stack(), sequences(), mode="training", backend=backend, variant=variant)
    assert attempt.status == "fail_to_run", attempt.message


def test_nor_is_a_fault_of_the_model():
    assert check(Model(plain), torch.randn(4, 5)).status == "eager_fail_to_run"
    assert check(lambda x: x.nothing, torch.randn(4, 5)).status == "eager_fail_to_run"


def test_torchs_private_names_are_in_one_place():
    package = Path(pytest_e2e_accuracy.__file__).parent
    private = re.compile(r"\b(torch|aten|Tensor)(\.\w+)*\._(?!_)|^from torch\S* import .*\b_", re.M)
    users = {
        p.parent.name
        for p in package.rglob("*.py*")
        if p.suffix != ".pyc" and private.search(p.read_text())
    }
    assert users == {"torch_compat", "templates"}
