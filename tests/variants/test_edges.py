import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_e2e_accuracy import api
from tests.checker.support import Model, check, plain
from tests.variants.support import Stack, only_fails_under, sequences


def swapping(old, new):
    def backend(graph, example_inputs):
        for node in graph.graph.find_nodes(op="call_function", target=old):
            node.target = new
        return torch.fx.Interpreter(graph).run

    return backend


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("mode", ["training", "inference"])
def test_a_sound_model_passes_in_the_graph_that_it_had(dtype, mode):
    attempt = check(Stack(), sequences(), variant="edges", dtype=dtype, mode=mode)
    assert (attempt.status, attempt.unchecked_keys) == ("pass", []), attempt.message
    assert attempt.compilation["graphs"] == 2  # The other is for the other layout.


@pytest.mark.parametrize(
    ("right", "wrong", "edge"),
    [
        (torch.signbit, lambda x: x < 0, "input.0 with zeros of both signs"),
        (torch.round, lambda x: (x + 0.5).floor(), "input.0 with ties"),
        (torch.sign, lambda x: x / (x * x).sqrt().clamp(min=1e-12), "input.0 tiny"),
        (torch.tanh, lambda x: x.sinh() / x.cosh(), "input.0 huge"),
        (torch.sigmoid, lambda x: x.sigmoid() + 0 * x, "input.0 with minus infinity"),
        (torch.neg, lambda x: -x.as_strided(x.shape, (24, 1)), "every input in another memory"),
    ],
    ids=["zeros", "ties", "tiny", "huge", "infinities", "layout"],
)
def test_a_fault_at_a_boundary_is_caught_and_its_input_named(right, wrong, edge):
    model, backend = Model(lambda m, x: right(x)), swapping(right, wrong)
    attempt = only_fails_under("edges", model, torch.randn(8, 24), backend=backend)
    assert attempt.failures[0].note.startswith(edge)


def masked_mean(model, input_ids, attention_mask):
    return torch.div(model.table(input_ids).sum(1), attention_mask.sum(1, keepdim=True))


@pytest.mark.parametrize(
    ("backend", "edge"),
    [
        (
            swapping(F.embedding, lambda ids, *rest: F.embedding(ids.clamp(max=98), *rest)),
            "input.input_ids with the first and the last id",
        ),
        (
            swapping(torch.div, lambda total, count: total / count.clamp(min=2)),
            "input.attention_mask with a row that is nearly all padding",
        ),
    ],
    ids=["last id", "padding"],
)
def test_a_language_model_gets_its_own_edges(backend, edge):
    model = Model(masked_mean, table=nn.Embedding(100, 4)).eval()
    inputs = {"input_ids": torch.randint(1, 50, (2, 9)), "attention_mask": torch.ones(2, 9).long()}
    assert api.check(model, inputs, backend=backend, device="cpu")
    attempt = api.check(model, inputs, backend=backend, device="cpu", variant="edges").attempt
    assert attempt.failures[0].note == edge


def test_labels_that_eager_refuses_must_be_refused():
    def unchecked(p, y):
        return -(y * p.log() + (1 - y) * (1 - p).log()).mean()

    model = Model(lambda m, x, y: F.binary_cross_entropy(m.linear(x).sigmoid(), y))
    inputs = torch.randn(8, 24), torch.rand(8, 24)
    assert check(model, *inputs, variant="edges").status == "pass"
    backend = swapping(F.binary_cross_entropy, unchecked)
    attempt = only_fails_under("edges", model, *inputs, backend=backend)
    assert "input.1 plus 1" in attempt.failing_keys


@pytest.mark.parametrize(
    ("save", "status"), [(torch.clone, "pass"), (lambda x: x.data, "fail_accuracy")]
)
def test_an_input_changed_before_backward_is_refused_or_does_no_harm(save, status):
    def backend(graph, example_inputs):
        def run(*args):
            with torch.autograd.graph.saved_tensors_hooks(save, lambda saved: saved):
                return graph(*args)

        return run

    attempt = check(Model(plain), sequences(), mode="training", variant="edges", backend=backend)
    assert attempt.status == status
    assert attempt.failing_keys == ["input.0 changed before backward"] * (status != "pass")


def test_an_error_at_a_boundary_names_the_input():
    def refusing_zeros(x):
        assert x.all()
        return x.cos()

    backend = swapping(torch.cos, refusing_zeros)
    attempt = check(Model(lambda m, x: torch.cos(x)), sequences(), variant="edges", backend=backend)
    assert attempt.status == "fail_to_run"
    assert "The call had input.0 with zeros of both signs." in attempt.traceback
