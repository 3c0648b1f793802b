"""Everything that a caller could see of a model counts, and is named."""

import dataclasses
import math

import pytest
import torch
from torch import nn

from pytest_e2e_accuracy import api
from pytest_e2e_accuracy.case import DTYPES
from tests.checker.support import Model, check, corrupting, finding, plain


def one_element(value):
    return lambda out: out.index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(value))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_clean_backend_passes_with_every_key(dtype):
    model = Model(lambda m, x: m.norm(m.linear(x)), norm=nn.BatchNorm1d(24))
    attempt = check(model, torch.randn(16, 24), backend="aot_eager", mode="training", dtype=dtype)
    assert attempt.status == "pass"
    assert {f.key for f in attempt.findings} == {
        "output",
        "input.0.grad",
        *(f"{layer}.{name}.grad" for layer in ("linear", "norm") for name in ("weight", "bias")),
        *(f"norm.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")),
    }
    assert attempt.compilation["graphs"] == 1
    assert not attempt.unchecked_keys


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (one_element(math.nan), "NaN or infinity"),
        (one_element(math.inf), "NaN or infinity"),
        (lambda out: out[:-1], "shape (7, 24)"),
        (lambda out: out.double(), "dtype torch.float64"),
    ],
)
def test_a_wrong_form_fails(change, note):
    attempt = check(Model(plain), torch.randn(8, 24), backend=corrupting(change))
    assert (attempt.status, attempt.failing_keys) == ("fail_accuracy", ["output"])
    assert note in finding(attempt, "output").note


def test_missing_gradients_fail():
    backend = corrupting(torch.Tensor.detach)
    attempt = check(Model(plain), torch.randn(8, 24), backend=backend, mode="training")
    assert {f.key: f.note for f in attempt.failures} == {
        "output": "requires_grad is False, and True in eager",
        **dict.fromkeys(["input.0.grad", "linear.weight.grad", "linear.bias.grad"], "missing"),
    }


def test_an_unexpected_gradient_fails():
    def forgets_detach(graph, example_inputs):
        for node in graph.graph.find_nodes(op="call_method", target="detach"):
            node.target = "clone"
        graph.recompile()
        return graph

    model = Model(lambda m, x: m.linear(x.detach()))
    attempt = check(model, torch.randn(8, 24), backend=forgets_detach, mode="training")
    assert attempt.failing_keys == ["input.0.grad"]
    assert "unexpected" in attempt.failures[0].note


@pytest.mark.parametrize(
    ("function", "change"),
    [
        (lambda m, x: m.linear(x).argmax(1), lambda out: out.roll(1)),
        (lambda m, x: m.linear(x) > 0, lambda out: out ^ (torch.arange(192).view(8, 24) == 5)),
    ],
)
def test_integers_and_booleans_must_be_equal(function, change):
    assert check(Model(function), torch.randn(8, 24)).status == "pass"
    attempt = check(Model(function), torch.randn(8, 24), backend=corrupting(change))
    assert attempt.failing_keys == ["output"]


@dataclasses.dataclass
class Layer:
    keys: torch.Tensor


class Cache:
    def __init__(self, keys):
        self.layers = [Layer(keys)]
        self.seen = 3


def test_nested_outputs_are_named_by_path():
    model = Model(lambda m, x: {"cache": Cache(m.linear(x)), "more": (None, x.sin()), "count": 2})
    attempt = check(model, torch.randn(8, 24), backend=corrupting(torch.neg))
    assert [f.key for f in attempt.findings] == ["cache.layers.0.keys", "more.1", "count"]
    assert attempt.failing_keys == ["cache.layers.0.keys"]


def losing_updates(graph, example_inputs):
    return lambda *args: graph(*(arg.clone() for arg in args))


@pytest.mark.parametrize(
    ("function", "key"),
    [
        (lambda m, x: (m.linear(x), x.mul_(2))[0], "input.0"),
        (lambda m, x: (m.linear(x), m.total.add_(x.sum(0)))[0], "total"),
    ],
)
def test_a_lost_update_fails(function, key):
    model = Model(function, total=torch.zeros(24))
    assert check(model, torch.randn(8, 24), backend="aot_eager").status == "pass"
    assert check(model, torch.randn(8, 24), backend=losing_updates).failing_keys == [key]


def test_an_overwritten_parameter_or_input_fails():
    def scribbling(graph, example_inputs):
        return lambda *args: (graph(*args), [arg.data[0].add_(1) for arg in args])[0]

    attempt = check(Model(plain), torch.randn(8, 24), backend=scribbling)
    assert {"input.0", "linear.weight", "linear.bias"} <= set(attempt.failing_keys)


def test_a_result_kept_from_the_first_call_fails_on_the_second():
    results = []
    stale = corrupting(lambda out: results.append(out) or results[0])
    attempt = check(Model(plain), torch.randn(8, 24), backend=stale)
    assert [(f.key, f.call) for f in attempt.failures] == [("output", 2)]


def test_state_that_carries_gradients_between_calls_is_no_failure():
    model = Model(lambda m, x: m.state.add_(m.linear(x)).sigmoid(), state=torch.zeros(8, 24))
    assert check(model, torch.randn(8, 24), backend="aot_eager", mode="training").status == "pass"


@pytest.mark.parametrize("fill", [-math.inf, -1e9, "lowest"])
def test_masked_values_do_not_hide_the_rest(fill):
    def masked(model, x):
        value = torch.finfo(x.dtype).min if fill == "lowest" else fill
        return model.linear(x).masked_fill(torch.arange(24) > 20, value)

    model, x = Model(masked), torch.randn(8, 24)
    assert check(model, x).status == "pass"
    assert check(model, x, backend=corrupting(lambda out: out + 1e-3)).status == "fail_accuracy"
    unmasked = corrupting(lambda out: out.clamp(min=-10))
    assert check(model, x, backend=unmasked).status == "fail_accuracy"


def test_the_users_model_and_inputs_are_used_and_left_as_they_are():
    seen = []

    def spying(graph, example_inputs):
        return lambda *args: (seen.extend(arg.clone() for arg in args), graph(*args))[1]

    model, x = Model(lambda m, x: m.norm(x), norm=nn.LayerNorm(24)).eval(), torch.randn(8, 24)
    assert check(model, x, backend=spying, mode="training").status == "pass"
    for original in (x, torch.ones(24), torch.zeros(24)):
        assert any(torch.equal(value, original) for value in seen)
    assert not model.training
    assert model.norm.weight.grad is None
    assert not x.requires_grad


def test_dynamic_marks_and_strides_reach_the_compiler():
    examples = []

    def spying(graph, example_inputs):
        examples.extend(n.meta["example_value"] for n in graph.graph.find_nodes(op="placeholder"))
        return graph

    x = torch.randn(8, 48)[:, ::2]
    torch._dynamo.mark_dynamic(x, 0)
    assert check(Model(lambda m, x: x.sin()), x, backend=spying, mode="training").status == "pass"
    (traced,) = (value for value in examples if isinstance(value, torch.Tensor))
    assert isinstance(traced.shape[0], torch.SymInt)
    assert traced.stride(1) == 2


def test_keyword_inputs_name_their_gradients():
    attempt = api.check(Model(plain), {"x": torch.randn(8, 24)}, device="cpu", backend="eager")
    assert finding(attempt, "input.x.grad").verdict == "pass"


def test_a_float_input_without_a_derivative_is_no_failure():
    def loss(model, x, weight):
        return nn.functional.cross_entropy(model.linear(x), torch.arange(8), weight)

    attempt = check(Model(loss), torch.randn(8, 24), torch.rand(24), mode="training")
    assert attempt.status == "pass"
    assert "inputs' gradients are not checked" in attempt.notes[0]
