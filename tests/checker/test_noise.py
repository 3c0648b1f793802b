"""Where rounding is hard to tell from a fault, a clean run passes and a fault does not."""

import math

import pytest
import torch
from torch import nn

from pytest_e2e_accuracy import Workload, api
from pytest_e2e_accuracy.case import DTYPES
from pytest_e2e_accuracy.checker.model.precision import PRECISIONS
from pytest_e2e_accuracy.checker.reference.rounding import random_rounding
from tests.checker.support import Model, check, corrupting, finding, plain


def in_float32(graph, example_inputs):
    """Rounds only its results, as a compiler that fuses everything would."""

    def run(*args):
        dtype = next(arg.dtype for arg in args if arg.is_floating_point())
        wide = torch.float64 if dtype == torch.float32 else torch.float32
        results = graph(*(arg.to(wide) if arg.is_floating_point() else arg for arg in args))
        return [out.to(dtype) if out.is_floating_point() else out for out in results]

    return run


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_resolution_is_the_edge_of_failure(dtype):
    model, x = Model(plain), torch.randn(32, 24)
    resolution = finding(check(model, x, dtype=dtype), "output").resolution
    for share, status in ((0.2, "pass"), (1.5, "fail_accuracy")):
        scaled = corrupting(
            lambda out, by=share * resolution: (out.double() * (1 + by)).to(out.dtype)
        )
        assert check(model, x, dtype=dtype, backend=scaled).status == status


def test_the_tolerance_multiplies_the_bound():
    model, x, backend = Model(plain), torch.randn(8, 24), corrupting(lambda out: out * 1.0001)
    strict, lenient = (check(model, x, backend=backend, tolerance=t) for t in (1, 100))
    assert (strict.status, lenient.status) == ("fail_accuracy", "pass")
    assert lenient.findings[0].allowed == pytest.approx(100 * strict.findings[0].allowed)


@pytest.mark.parametrize(
    ("scope", "where", "by"),
    [("element", (7, 9), 1.0), ("row", 7, 0.05), ("column", (..., 9), 0.05)],
)
def test_a_local_fault_in_a_large_tensor_is_caught(scope, where, by):
    def change(out):
        out = out.clone()
        out[where] += by
        return out

    model, x = Model(plain, width=512), torch.randn(512, 512)
    attempt = check(model, x, dtype="bfloat16", backend=corrupting(change))
    assert [failure.scope for failure in attempt.failures] == [scope]


def test_a_gradient_that_cancels_is_judged_against_its_terms():
    model = Model(lambda m, x: m.linear(x).softmax(0))
    attempt = check(model, torch.randn(8, 24), mode="training", backend=in_float32)
    assert attempt.status == "pass"
    assert finding(attempt, "linear.bias.grad").note == "cancels to zero"

    def leaking(graph, example_inputs):
        def run(*args):
            bias = next(arg for arg in args if arg.ndim == 1)
            return [out + 1e-3 * (bias - bias.detach()) for out in graph(*args)]

        return run

    attempt = check(model, torch.randn(8, 24), mode="training", backend=leaking)
    assert attempt.failing_keys == ["linear.bias.grad"]


def test_a_relu_that_tips_over_is_cleared_on_a_second_look():
    def reordering(graph, example_inputs):
        for node in graph.graph.find_nodes(op="call_method", target="relu"):
            with graph.graph.inserting_before(node):
                node.args = (graph.graph.call_function(torch.add, (node.args[0], 1e-7)),)
        graph.recompile()
        return graph

    x = torch.randn(8, 24)
    x[0, 0] = 0.1 - 1e-8  # Just below the kink, and just above it after the reordering.
    model = Model(lambda m, x: m.linear(((x + 0.9) - 1).relu()))
    attempt = check(model, x, mode="training", backend=reordering)
    tipped = finding(attempt, "input.0.grad")
    assert (attempt.status, tipped.second_look) == ("pass", True)
    assert tipped.error > 1000 * tipped.eager_error


@pytest.mark.parametrize("seed", range(3))
def test_routing_that_rounding_decides_is_no_failure(seed):
    def route(model, x):
        chosen = model.linear(x).argmax(1)
        return chosen, x * model.experts[chosen]

    torch.manual_seed(seed)
    model = Model(route, experts=nn.Parameter(torch.randn(24, 24)))
    x = torch.randn(600, 24)
    for backend in ("eager", in_float32):
        assert check(model, x, dtype="bfloat16", backend=backend, seed=seed).status == "pass"
    shifted = corrupting(lambda out: out.roll(1, 0))
    assert check(model, x, dtype="bfloat16", backend=shifted).status == "fail_accuracy"


def test_a_scalar_that_eager_gets_right_by_luck_is_no_failure():
    def other_rounding(graph, example_inputs):
        return lambda x, y: ((x.float() * y.float() + 2e-3 * next(noises)).sum().to(x.dtype),)

    noises = iter(torch.randn(60, 200))
    model, scalars = Model(lambda m, x, y: (x * y).sum()), []
    for x, y in torch.randn(20, 2, 200):
        y -= x * (x @ y - 1) / (x @ x)  # The terms cancel down to 1.
        workload = Workload(model, (x, y), second_inputs=(y, x))
        result = api.check(workload, dtype="bfloat16", mode="inference", backend=other_rounding)
        scalars.append(finding(result, "output"))
    assert {scalar.verdict for scalar in scalars} == {"pass"}
    assert any(scalar.error > 4 * scalar.eager_error and scalar.second_look for scalar in scalars)


def test_fused_attention_over_alike_keys_is_no_failure():
    def attention(model, query, key, value):
        return (query @ key.mT / 8).softmax(-1) @ value

    def fusing(graph, example_inputs):
        return lambda k, q, v: (nn.functional.scaled_dot_product_attention(q, k, v),)

    # As in a deep layer: every token has nearly the same value, and most of the same key.
    common, own = torch.randn(3, 1, 2, 1, 64), torch.randn(3, 1, 2, 256, 64)
    query, key, value = common + own * torch.tensor([1, 0.2, 0.2]).view(3, 1, 1, 1, 1)
    settings = {"dtype": "float16", "mode": "training", "backend": fusing}
    gradient = finding(check(Model(attention), query, key, value, **settings), "input.0.grad")
    assert gradient.verdict == "pass"
    assert gradient.error > 2.5 * gradient.eager_error


def test_an_index_computed_in_floats_does_not_widen_the_bound():
    def bucketed(model, x):
        buckets = (torch.arange(1.0, 9.0).log() / math.log(2)).long()
        return x + model.linear.weight[buckets]

    backend = corrupting(lambda out: out * 1.001)
    attempt = check(Model(bucketed), torch.randn(8, 24), backend=backend)
    assert attempt.status == "fail_accuracy"
    assert attempt.failures[0].resolution < 1e-5


def test_a_poor_eager_does_not_excuse_a_fault():
    # Eager adds these rows up in bfloat16, and is off by several percent.
    model = Model(lambda m, ids: m.table(ids), table=nn.Embedding(2, 64))
    ids = torch.randint(2, (4, 1500))
    settings = {"dtype": "bfloat16", "mode": "training"}
    clean = finding(check(model, ids, backend=in_float32, **settings), "table.weight.grad")
    assert clean.verdict == "pass"
    assert clean.resolution < clean.eager_error
    assert check(model, ids, **settings).status == "pass"

    def scaled_gradient(graph, example_inputs):
        run = in_float32(graph, example_inputs)
        return lambda *args: [out.detach() + 1.125 * (out - out.detach()) for out in run(*args)]

    assert check(model, ids, backend=scaled_gradient, **settings).status == "fail_accuracy"


def test_float16_overflow_in_eager_clears_nothing():
    model = Model(lambda m, x: x * (x * x).sum(1, keepdim=True).rsqrt())
    x = 300 * torch.randn(8, 24)
    assert check(model, x, dtype="float16", backend=in_float32).status == "pass"
    assert check(model, x, dtype="float16").status == "inconclusive"


@pytest.mark.parametrize("gain", [1e-3, 3e3])
def test_float16_gradients_are_scaled_into_range(gain):
    model = Model(lambda m, x: m.linear(x) * gain * min(gain, 1))
    attempt = check(model, torch.randn(8, 24), dtype="float16", mode="training")
    assert attempt.status == "pass"
    assert finding(attempt, "linear.weight.grad").resolution < 5e-3


def test_the_reference_stays_float64_where_the_model_asks_for_float32():
    model = Model(lambda m, x: (x.float() / 3).to(x.dtype))
    assert finding(check(model, torch.randn(8, 24)), "output").eager_error > 1e-9


@pytest.mark.parametrize(
    ("norm", "axes", "direction"),
    [
        (nn.BatchNorm1d(16), (0, 2), "forward"),
        (nn.BatchNorm1d(16), (0, 2), "backward"),
        (nn.BatchNorm1d(16, affine=False), (0, 2), "forward"),
        (nn.GroupNorm(4, 16), 2, "forward"),
        (nn.GroupNorm(4, 16), 2, "backward"),
        (nn.LayerNorm(1024), 2, "forward"),
    ],
)
def test_another_order_of_adding_moves_all_of_a_norms_results_alike(norm, axes, direction):
    x, cotangent = torch.randn(2, 4, 16, 1024, generator=torch.Generator().manual_seed(0)) + 1

    def run(dtype):
        given = x.to(dtype, copy=True).requires_grad_()
        output = norm.to(dtype)(given)
        output.backward(cotangent.to(dtype))
        return output if direction == "forward" else given.grad

    with random_rounding(PRECISIONS["float32"], seed=0, errs_alike=True):
        sample = run(torch.float32)
    errors = (sample - run(torch.float64)).view(4, getattr(norm, "num_groups", 16), -1)
    # Inductor's running mean of so many terms is off by about 1e-6.
    assert 1e-6 < errors.mean(axes).square().mean().sqrt() < 1e-5
