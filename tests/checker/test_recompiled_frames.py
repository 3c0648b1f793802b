"""The proof of a frame that Dynamo compiles first for one size, and then for any."""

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
from tests.checker.test_graph_check import aten, handing_over, in_training, scaling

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


def by_rounding(x):
    """As a router does: bfloat16 loses the small term, and float64 sends three more rows first."""
    count = 8 + 3 * int((x.new_ones(()) + 2**-12) > 1)
    return x[:count], x[count:]


def wrong_where(is_dynamic):
    def change(graph):
        sizes = (node.meta["val"] for node in graph.find_nodes(op="placeholder"))
        has_symbols = any(isinstance(size, torch.SymInt) for size in sizes)
        if has_symbols == is_dynamic and "tanh" in str(graph):
            scaling(aten.tanh.default, 0)(graph)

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
