"""Models and inputs as people really write them."""

import collections
import math
import threading

import numpy
import pytest
import torch
from torch import nn

from pytest_e2e_accuracy import api
from tests.checker.support import Model, check, corrupting, plain


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.lazy = nn.LazyLinear(8)
        self.linear = nn.Linear(8, 8)
        self.apply_linear = lambda x: self.linear(x)
        self.features = {}
        self.linear.register_forward_hook(lambda _, __, out: self.features.update(last=out))
        self.register_buffer("lowest_seen", torch.tensor(math.inf))

    def forward(self, x):
        return self.apply_linear(x) + self.features["last"] + self.lazy(x)


def test_closures_hooks_and_infinite_constants():
    model = Awkward()
    model.lazy(torch.randn(4, 8))
    model.lock, model.functional = threading.Lock(), nn.functional
    attempt = check(model, torch.randn(4, 8), mode="training", dtype="bfloat16")
    assert attempt.status == "pass"
    assert "linear.weight.grad" in [finding.key for finding in attempt.findings]
    assert model.features == {}


def test_a_lazy_module():
    assert check(nn.Sequential(nn.LazyLinear(8), nn.Tanh()), torch.randn(4, 8)).status == "pass"


@pytest.mark.parametrize(
    ("module", "x"),
    [
        (nn.Linear(24, 24), torch.ones(4, 24)),
        (nn.Embedding(9, 24), torch.arange(9)),
        (nn.Embedding(9, 24), torch.arange(9).repeat(2, 1)),
        (nn.LayerNorm(24), torch.randn(4, 24)),
    ],
)
def test_the_second_call_really_has_other_inputs(module, x):
    results = []
    stale = corrupting(lambda out: results.append(out) or results[0])
    model = Model(lambda m, x: m.inner(x), inner=module)
    assert check(model, x, backend=stale, dtype="bfloat16").failing_keys == ["output"]


def test_inputs_that_share_memory_still_do():
    seen = []

    def spying(graph, example_inputs):
        seen.append([(t.untyped_storage().data_ptr(), t.stride()) for t in example_inputs])
        return graph

    x = torch.randn(4, 24)
    model = Model(lambda m, a, b: a + b)
    assert check(model, x, x[0].expand(4, 24), backend=spying, dtype="float16").status == "pass"
    (first, first_strides), (second, second_strides) = seen[0]
    assert (first, first_strides, second_strides) == (second, (24, 1), (0, 1))


def test_numpy_results_are_keys():
    model = Model(lambda m, x: (m.linear(x).numpy(), 1))
    attempt = check(model, torch.randn(4, 24), backend=corrupting(torch.neg))
    assert attempt.failing_keys == ["output.0"]


def test_numpy_draws_are_the_same_in_each_run():
    model = Model(lambda m, x: m.linear(x) + torch.from_numpy(numpy.random.randn(24)).to(x.dtype))
    assert check(model, torch.randn(4, 24)).status == "pass"


def test_any_mapping_is_keyword_inputs_even_without_gradients_around():
    inputs = collections.UserDict(x=torch.randn(8, 24))
    with torch.no_grad():
        attempt = api.check(Model(plain), inputs, device="cpu", backend="eager")
    assert attempt.status == "pass"
    assert "input.x.grad" in [finding.key for finding in attempt.findings]


def test_overflow_in_eager_excuses_no_other_nan():
    model = Model(lambda m, x: (x * x, m.linear(x)))
    x = torch.randn(4, 24).index_fill(1, torch.tensor(0), 500)
    assert check(model, x, dtype="float16").status == "inconclusive"
    poisoned = corrupting(lambda out: out * math.nan)
    assert check(model, x, dtype="float16", backend=poisoned).failing_keys == ["output.0"]


def test_tf32_is_off_during_the_check_and_back_afterwards():
    seen = []

    def spying(graph, example_inputs):
        seen.append(torch.get_float32_matmul_precision())
        return graph

    torch.set_float32_matmul_precision("high")
    try:
        assert check(Model(plain), torch.randn(4, 24), backend=spying).status == "pass"
        assert (seen, torch.get_float32_matmul_precision()) == (["highest"], "high")
    finally:
        torch.set_float32_matmul_precision("highest")
