"""Sound kernels whose rounding does not average out. The CPU is made to lower as a card does."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.verdict import blocks, sweep
from benchmarks.verdict.as_on_a_card import bias_after_the_convolution, lowering_as_on_a_card
from benchmarks.verdict.inductor_faults import Planter
from pytest_e2e_accuracy import Workload
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.model.precision import PRECISIONS
from pytest_e2e_accuracy.checker.proof.draws import Draws
from pytest_e2e_accuracy.checker.proof.final_graph import FinalGraph
from pytest_e2e_accuracy.checker.proof.kernel_verdict import KernelCall
from pytest_e2e_accuracy.checker.proof.reading_back import ReadingBack
from pytest_e2e_accuracy.checker.proof.wide import Wide
from pytest_e2e_accuracy.checker.reference.rounding import random_rounding
from pytest_e2e_accuracy.torch_compat.inductor_ir import Content

CPU = torch.device("cpu")


@contextmanager
def prover(model, x, mode):
    case = Case("", "", "bfloat16", mode, device="cpu")
    plan = sweep.plan_of(case, Workload(model, (x,)))
    with sweep.one_compilation(case) as compiler:
        yield lambda: compiler.run_and_prove(plan).proof


def directions_failing_by_noise_alone(prove):
    with mock.patch.object(KernelCall, "_read_back", return_value=[]):
        return {place.direction for place in prove().places}


class TwoNorms(nn.Module):
    """As Visformer embeds its patches."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Conv2d(8, 32, 2, 2), nn.BatchNorm2d(32))
        self.positions = nn.Parameter(torch.randn(32, 32, 32) / 50)
        self.norm = nn.BatchNorm2d(32)

    def forward(self, x):
        return self.norm(self.embed(x) + self.positions)


def test_a_norm_behind_a_norm_passes():
    torch.manual_seed(1)
    # Loops stay fused: one kernel must store a value, and read it back.
    with (
        bias_after_the_convolution(),
        prover(TwoNorms(), torch.randn(8, 8, 64, 64), "training") as prove,
    ):
        assert prove().is_whole
        assert directions_failing_by_noise_alone(prove) == {"forward", "backward"}


def test_a_gradient_that_sums_alike_values_passes_by_rounding_on_a_grid():
    case = Case("", "activation_first", "bfloat16", "training", device="cpu", seed=35000)
    plan = sweep.plan_of(replace(case, builder=blocks.__name__))
    with lowering_as_on_a_card(), sweep.one_compilation(case) as compiler:
        assert sweep.judged(plan, compiler.run_and_prove).status == "pass"


def test_only_on_a_grid_do_the_errors_of_alike_values_add_up_as_real_ones_do():
    x = torch.tensor([3.0, 5, 7], dtype=torch.bfloat16).repeat(10_000)
    factor = torch.tensor(1.3671875, dtype=torch.bfloat16)
    exact = (x.double() * factor.double()).sum()

    def worst_sample(errs_alike):
        products = []
        for seed in range(6):
            with random_rounding(PRECISIONS["bfloat16"], seed, errs_alike=errs_alike):
                products.append(x * factor)
        return max(abs(each.double().sum() - exact) for each in products)

    real = abs((x * factor).double().sum() - exact)
    assert 3 * worst_sample(errs_alike=False) < real < worst_sample(errs_alike=True)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.rand(16, 4, 1) / 128)

    def forward(self, x):
        y = x + self.bias
        return y, y.float().square().sum((1, 2))


def test_a_split_sum_may_use_values_before_they_were_stored_and_is_still_judged():
    torch.manual_seed(1)
    planter = Planter("cpu", {"kernel": 2})
    with (
        lowering_as_on_a_card(),
        planter.planting(),
        prover(Pooled(), torch.randn(16, 4, 4096) + 2, "inference") as prove,
    ):
        assert prove().is_whole
        assert directions_failing_by_noise_alone(prove) == {"forward"}
        assert len(planter.sites) == 2
        for site in planter.sites:
            with planter.switched_on(site):
                assert site.operator in prove().places[0].operators


@pytest.mark.parametrize("seed", range(8))
def test_no_sample_has_a_maximum_that_equals_none_of_its_values(seed):
    def at_maximum(x):
        y = x.sin()
        return (y == y.t().amax(0).unsqueeze(1),)

    x = torch.randn(16, 16, dtype=torch.bfloat16)
    graph = FinalGraph(make_fx(at_maximum)(x), False, {})
    piece = graph.piece([Content(node, node) for node in graph.outputs], {})
    sample = ReadingBack(Draws(graph, [x]), Wide(CPU), seed).run(piece, {graph.inputs[0]: x})
    assert sample[graph.outputs[0]].any(1).all()


def test_a_kernel_that_is_judged_with_the_library_that_it_feeds_may_have_rounded():
    case = Case("", "positions", "float16", builder=blocks.__name__, device="cpu", seed=12001)
    with lowering_as_on_a_card(), sweep.one_compilation(case) as compiler:
        assert compiler.run_and_prove(sweep.plan_of(case)).proof.is_whole
