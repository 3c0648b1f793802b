"""The proof of a frame that Dynamo compiles first for one size, and then for any."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from benchmarks.verdict import sweep
from benchmarks.verdict.inductor_faults import GAINS, Planter
from pytest_e2e_accuracy import Workload
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.torch_compat import recompiles
from pytest_e2e_accuracy.torch_compat.lookup import MovedApiError
from tests.checker.test_graph_check import handing_over, in_training, wrong_tanh

NO_KERNELS = "the backend hands over no kernels"


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.linear, self.dropout = nn.Linear(16, 16), nn.Dropout(dropout)

    def forward(self, x):
        return self.dropout(self.linear(x).tanh())


class InParts(nn.Module):
    """A graph break in a loop makes the block a frame of its own."""

    def __init__(self, split, dropout=0.0):
        super().__init__()
        self.split, self.block = torch.compiler.disable(split), Block(dropout)

    def forward(self, x):
        results = []
        for part in self.split(x):
            torch._dynamo.graph_break()
            results.append(self.block(part.clone()))
        return sum(result.sum(0) for result in results)


def in_fixed_parts(x):
    return x[:8], x[8:24], x[24:]


def is_wide(x):
    return bool(x.new_ones(()) + 2**-12 > 1)


def by_rounding(x, narrow=8, wide=11):
    """As a router does."""
    count = wide if is_wide(x) else narrow
    return x[:count], x[count:]


def wrong_where(is_dynamic):
    def change(graph):
        sizes = (node.meta["val"] for node in graph.find_nodes(op="placeholder"))
        has_symbols = any(isinstance(size, torch.SymInt) for size in sizes)
        if has_symbols == is_dynamic:
            wrong_tanh(graph)

    return handing_over(change)


def is_about_sizes(note):
    return note.startswith("Some sizes depend on rounding")


def attempt_of(split, backend, dropout=0.0):
    return in_training(InParts(split, dropout), torch.randn(32, 16), backend=backend)


def test_both_graphs_are_judged_with_the_masks_of_the_real_call():
    attempt = attempt_of(in_fixed_parts, handing_over(), dropout=0.1)
    assert (attempt.status, attempt.dropout, attempt.proof.gap) == ("pass", "live", NO_KERNELS)
    assert attempt.proof.graph_resolution < 1e-4
    assert not any(map(is_about_sizes, attempt.notes))


@pytest.mark.parametrize(
    ("split", "is_dynamic"), [(in_fixed_parts, False), (in_fixed_parts, True), (by_rounding, True)]
)
def test_half_a_percent_fails_in_either_graph(split, is_dynamic):
    attempt = attempt_of(split, wrong_where(is_dynamic))
    assert (attempt.status, attempt.failing_keys) == ("fail_accuracy", [])
    assert [place.operators for place in attempt.places] == [("aten.tanh",)]


def test_a_size_that_float64_does_not_reach_leaves_a_note():
    attempt = attempt_of(by_rounding, handing_over())
    assert (attempt.status, attempt.proof.gap) == ("pass", NO_KERNELS)
    assert attempt.proof.graph_resolution < 1e-4
    assert any(map(is_about_sizes, attempt.notes))


def test_such_a_size_is_a_gap_without_a_graph_for_any_size():
    attempt = attempt_of(lambda x: by_rounding(x)[:1], handing_over())
    assert attempt.proof.gap == "rounding decides which graphs run"


def test_another_branch_of_the_same_frame_does_not_stand_in_for_a_graph():
    def scaled(x, factor):
        return (x * {"one": 1.5, "other": 2.5}[factor]).tanh()

    class Branches(nn.Module):
        def forward(self, x):
            results = []
            for rows in (8, 16, 20):
                is_other = rows == 20 and not torch.compiler.disable(is_wide)(x)
                torch._dynamo.graph_break()
                results.append(scaled(x[:rows].clone(), "other" if is_other else "one"))
            return torch.cat(results)

    attempt = in_training(Branches(), torch.randn(32, 16), backend=handing_over())
    assert attempt.proof.gap == "rounding decides which graphs run"


def test_experts_that_would_get_each_others_masks_are_a_gap_and_no_failure():
    attempt = attempt_of(partial(by_rounding, narrow=15, wide=17), handing_over(), dropout=0.1)
    assert attempt.status != "fail_accuracy"
    assert attempt.proof.gap == "rounding decides which random numbers are drawn"


def test_masks_that_do_not_fit_the_float64_run_are_no_internal_error():
    attempt = attempt_of(by_rounding, handing_over(), dropout=0.1)
    assert attempt.status == "inconclusive"
    assert attempt.message.startswith("the runs could not be given the same random numbers")


def test_the_guards_that_are_asked_do_not_multiply_with_a_frames_compilations(monkeypatch):
    class Layer(nn.Module):
        def __init__(self, index):
            super().__init__()
            self.index = index

        def forward(self, x):
            return x + x.tanh() / (self.index + 1)

    class Stack(nn.ModuleList):
        def forward(self, x):
            for layer in self:
                torch._dynamo.graph_break()
                x = layer(x)
            return x

    asked, may_run, depth = [], recompiles.Preference._may_run, 15
    monkeypatch.setattr(
        recompiles.Preference, "_may_run", lambda *args: asked.append(1) or may_run(*args)
    )
    with torch._dynamo.config.patch(recompile_limit=64):
        attempt = in_training(
            Stack(map(Layer, range(depth))), torch.randn(4, 8), backend=handing_over()
        )
    assert (attempt.compilation["graphs"], attempt.proof.gap) == (depth, NO_KERNELS)
    assert depth < len(asked) < 3 * depth**3 < 2**depth


def test_without_dynamos_private_names_the_first_graph_is_a_gap(monkeypatch):
    def moved(name):
        raise MovedApiError(name)

    monkeypatch.setattr(recompiles, "private", moved)
    attempt = attempt_of(in_fixed_parts, handing_over())
    assert attempt.status == "pass"
    assert attempt.proof.gap == "a second copy of the model would be compiled anew"


def test_under_inductor_a_routed_model_is_proved_and_its_first_kernels_are_judged(
    monkeypatch, tmp_path
):
    monkeypatch.setitem(GAINS, "kernel", 1.5)
    case = Case("", "", "bfloat16", "inference", device="cpu")
    plan = sweep.plan_of(case, Workload(InParts(by_rounding), (torch.randn(32, 16),)))
    planter = Planter("cpu", {"kernel": 9})
    with planter.planting(), sweep.one_compilation(case, tmp_path) as compiler:
        first = compiler.run_and_prove(plan)
        assert first.proof.is_whole
        assert len(planter.sites) == 4  # A product and a tanh, in each of the two graphs.
        for site in planter.sites:
            with (
                planter.switched_on(site),
                mock.patch.object(compiler, "_run_replayable", return_value=first),
            ):
                (place,) = compiler.run_and_prove(plan).proof.places
            assert place.part == "kernel"
            assert site.operator in place.operators
