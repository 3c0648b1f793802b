"""A check holds the card only while it computes, and running out costs no compilation."""

import functools
import gc
import re
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

from pytest_e2e_accuracy.checker.compile.speedups import collector_paused
from pytest_e2e_accuracy.checker.hardware import sizing
from pytest_e2e_accuracy.checker.hardware.allocator import Allocator
from pytest_e2e_accuracy.checker.proof.graph_check import GraphCheck
from pytest_e2e_accuracy.checker.reference.widened import Widened
from pytest_e2e_accuracy.isolation.scheduling.peaks import peaks_of
from pytest_e2e_accuracy.supervision import Supervision
from tests.checker.fake_card import SharingSupervision, check_on
from tests.checker.support import Model, corrupting, finding, plain
from tests.checker.test_graph_check import handing_over


def in_two_graphs(model, x):
    x = nn.functional.dropout(model.linear(x).tanh(), 0.25, model.training)
    torch._dynamo.graph_break()
    return model.other(x).sigmoid()


def two_layers(function=in_two_graphs):
    torch.manual_seed(0)
    return Model(function, other=nn.Linear(24, 24)), torch.randn(4, 24)


@pytest.fixture
def compilations(monkeypatch):
    """For each graph compiled: whether the case had a turn, and weights in memory."""
    seen, supervision = [], SharingSupervision()
    original = torch._dynamo.lookup_backend("aot_eager")

    @functools.wraps(original)
    def aot_eager(graph, inputs):
        weights = [i for i in inputs if isinstance(i, nn.Parameter) and i.ndim == 2]
        seen.append((supervision.grant is not None, any(map(has_memory, weights))))
        return original(graph, inputs)

    monkeypatch.setitem(torch._dynamo.backends.registry._COMPILER_FNS, "aot_eager", aot_eager)
    return supervision, seen


def has_memory(tensor):
    try:
        return tensor.data_ptr() != 0
    except RuntimeError:
        return False


def test_no_graph_is_compiled_with_a_turn_or_with_weights_on_the_card(compilations):
    supervision, seen = compilations
    attempt = check_on(supervision, *two_layers())
    assert (attempt.status, attempt.message, attempt.dropout) == ("pass", "", "live")
    assert seen == [(False, False)] * 2
    assert attempt.findings == check_on(Supervision(), *two_layers()).findings


@pytest.mark.parametrize("freezes", [True, False])
def test_garbage_that_was_frozen_in_a_compilation_leaves_the_card(monkeypatch, request, freezes):
    request.addfinalizer(gc.unfreeze)
    cycle = [torch.ones(1)]
    cycle.append(cycle)
    tensor = weakref.ref(cycle[0])

    def figures(device):
        return {"allocated_bytes.all.current": 2**30 * (tensor() is not None)}

    monkeypatch.setattr(torch.accelerator, "memory_stats", figures)
    with collector_paused(for_good=True):
        del cycle
    Allocator(torch.device("cpu"), freezes=freezes).collect_garbage()
    assert (tensor() is None) == freezes  # In a caller's own process, what is frozen is theirs.


def test_a_backend_that_may_read_the_weights_gets_them():
    def reading(graph, inputs):
        assert supervision.grant is not None
        assert all(tensor.isfinite().all() for tensor in inputs)
        return graph

    supervision = SharingSupervision()
    assert check_on(supervision, *two_layers(plain), backend=reading).status == "pass"
    assert "unparked" not in supervision.remedies


def test_parking_does_not_change_the_generated_code(tmp_path):
    def generated(supervision):
        assert check_on(supervision, *two_layers(), backend="inductor").status == "pass"
        codes = (path.read_text() for path in supervision.evidence.glob("output_code_*.py"))
        return sorted(re.sub(r"(?m)^\s*#.*\n", "", code) for code in codes)

    parked = generated(supervision := SharingSupervision(evidence=tmp_path / "parked"))
    assert supervision.remedies == ["unparked"]
    assert len(parked) == 4
    assert parked == generated(Supervision(evidence=tmp_path / "plain"))


def test_a_change_to_a_weight_survives_a_later_compilation():
    def shrinking(model, x):
        with torch.no_grad():
            model.other.weight.mul_(0.5)
        return in_two_graphs(model, x)

    attempt = check_on(SharingSupervision(), *two_layers(shrinking))
    assert attempt.status == "pass"
    assert finding(attempt, "other.weight").kind == "parameter"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_that_have_taken_steps_are_parked_for_a_later_compilation(compilations, dtype):
    def counting(model, x):
        model.calls += ["one more"]  # Dynamo guards on its length.
        return model.other(plain(model, x)) * len(model.calls)

    (supervision, seen), (model, x) = compilations, two_layers(counting)
    model.calls = []
    attempt = check_on(supervision, model, x, dtype=dtype)
    assert (attempt.status, attempt.unchecked_keys) == ("pass", [])
    assert seen == [(False, False)] * 3


def test_a_view_of_a_weight_may_cross_a_graph_break():
    def viewing(model, x):
        x, turned = model.linear(x), model.other.weight.t()
        torch._dynamo.graph_break()
        return x @ turned[:, 1:]

    assert check_on(SharingSupervision(), *two_layers(viewing)).status == "pass"


@pytest.mark.parametrize("stage", ["eager", "compiled", "replay", "reference"])
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("full"), RuntimeError("UR_RESULT_ERROR_OUT_OF_RESOURCES")]
)
def test_a_stage_that_runs_out_is_repeated_with_more_and_no_new_compilation(
    compilations, monkeypatch, stage, error
):
    from pytest_e2e_accuracy.checker.hardware.turns import Turns
    from pytest_e2e_accuracy.checker.model.instance import Instance

    supervision, seen = compilations
    first_grant, current = {}, []
    begin, run = Turns.begin, Instance.run

    def noting(turns, name):
        begin(turns, name)
        current.append(name)
        first_grant.setdefault(name, supervision.grant.size)

    def hungry(instance, *args, **kwargs):
        observation = run(instance, *args, **kwargs)
        if current[-1] == stage and supervision.grant.size < 3 * first_grant[stage]:
            raise error
        return observation

    monkeypatch.setattr(Turns, "begin", noting)
    monkeypatch.setattr(Instance, "run", hungry)
    attempt = check_on(supervision, *two_layers())
    assert (attempt.status, attempt.notes) == ("pass", ())
    assert [s.name for s in attempt.stages if s.ran_out] == [stage] * 2
    assert len(seen) == 2


def test_with_the_whole_card_running_out_is_final():
    def too_large(model, x):
        raise torch.OutOfMemoryError("full")

    supervision = SharingSupervision(largest=2**34)
    attempt = check_on(supervision, *two_layers(too_large))
    assert (attempt.status, attempt.phase) == ("OOM", "eager")
    assert supervision.grants[-1] == 2**34 > supervision.grants[-2]


def test_a_wrong_result_is_still_caught_on_shared_weights():
    backend = corrupting(lambda tensor: tensor * 1.01)
    attempt = check_on(SharingSupervision(), *two_layers(plain), backend=backend)
    assert "linear.weight.grad" in attempt.failing_keys


def test_a_widened_weight_gives_the_gradient_of_a_float64_one_and_refuses_changes():
    narrow, x = torch.randn(6, 5).bfloat16(), torch.randn(3, 5, dtype=torch.float64)
    lean, whole = nn.Parameter(Widened(narrow)), nn.Parameter(narrow.double())
    for weight in (lean, whole):
        (nn.functional.linear(x, weight)[:, :5] * weight[2]).square().sum().backward()
    assert type(lean.grad) is torch.Tensor
    assert torch.equal(lean.grad, whole.grad)
    with torch.no_grad(), pytest.raises(TypeError, match="read-only"):
        lean[0].zero_()


def test_the_proof_has_a_turn_of_its_own_and_no_case_is_made_smaller_for_it():
    attempt = check_on(
        SharingSupervision(), Model(plain), torch.randn(4, 24), backend=handing_over()
    )
    assert attempt.proof.graph_resolution
    stages = [replace(s, peak=9 if s.name == "graphs" else 5) for s in attempt.stages]
    peaks = peaks_of(replace(attempt, stages=stages, peak_memory={"card": 9}))
    assert (peaks["kernels"], peaks["graphs"], peaks["card"]) == (5, 9, 5)


def test_a_proof_that_does_not_fit_leaves_a_gap(monkeypatch):
    monkeypatch.setattr(GraphCheck, "judge", mock.Mock(side_effect=torch.OutOfMemoryError))
    supervision = SharingSupervision(largest=2**20)
    attempt = check_on(supervision, Model(plain), torch.randn(4, 24), backend=handing_over())
    assert attempt.status == "pass"
    assert attempt.proof.gap.endswith("stopped with too little memory")


def test_a_check_that_never_fitted_is_known_to_need_more_than_it_got(monkeypatch):
    monkeypatch.setattr(GraphCheck, "judge", mock.Mock(side_effect=torch.OutOfMemoryError))
    supervision = SharingSupervision(largest=2**34)
    attempt = check_on(supervision, Model(plain), torch.randn(4, 24), backend=handing_over())
    assert peaks_of(attempt)["graphs"] > 2**34


def test_a_check_that_cannot_fit_the_card_asks_for_no_turn():
    def attempt_with(graphs):
        measured = {"full": {"dtype": "float32", "peaks": {"graphs": graphs}}}
        supervision = SharingSupervision(card_memory=2**33, measured=measured)
        with mock.patch.object(sizing, "needs_after_eager", return_value={}):
            return check_on(supervision, Model(plain), torch.randn(4, 24), backend=handing_over())

    assert attempt_with(2**32).proof.graph_resolution
    attempt = attempt_with(2**33)
    assert attempt.proof.gap == "the check of the graphs needs more memory than the card has"
    assert attempt.status == "pass"
    assert "graphs" not in {stage.name for stage in attempt.stages}
