"""Scatters that add into half precision, and so round after each term."""

import pytest
import torch
from torch import nn

from benchmarks.verdict import sweep
from benchmarks.verdict.inductor_faults import Planter
from pytest_e2e_accuracy import Workload, check
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.proof.scatters import scatter_error

aten = torch.ops.aten
DEVICE = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
ONES = torch.ones(300, dtype=torch.float64)
SECOND = torch.ones(300, dtype=torch.int64)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    ("operator", "args", "kwargs", "lost"),
    [
        (aten.index_put.default, ([SECOND], ONES, True), {}, 54),
        (aten.index_put_.default, ([-SECOND], ONES[0]), {"accumulate": True}, 54),
        (aten._unsafe_index_put.default, ([SECOND], ONES, True), {}, 54),
        (
            aten._unsafe_masked_index_put_accumulate.default,
            (torch.arange(300) < 280, [SECOND], ONES),
            {},
            34,
        ),
        (aten.scatter_add.default, (0, SECOND[:290], ONES), {}, 44),
        (aten.scatter_reduce.two, (0, SECOND, ONES, "sum"), {"include_self": False}, 44),
        (aten.scatter_.value_reduce, (0, SECOND, 1.0), {"reduce": "add"}, 54),
    ],
)
def test_ones_are_lost_once_bfloat16_has_reached_256(operator, args, kwargs, lost, seed):
    start = torch.full((2,), 10, dtype=torch.float64)
    error = scatter_error(operator, (start, *args), kwargs, torch.bfloat16, seed)
    assert (error.tolist(), start.tolist()) == ([0, -lost], [10, 10])


@pytest.mark.parametrize(
    ("operator", "args"),
    [
        (aten.index_put.default, ([SECOND], ONES)),
        (aten.scatter.src, (0, SECOND, ONES)),
        (aten.scatter_reduce.two, (0, SECOND, ONES, "amax")),
        (aten.sum.default, ()),
    ],
)
def test_other_operators_get_no_such_allowance(operator, args):
    assert scatter_error(operator, (ONES, *args), {}, torch.bfloat16, 0) is None


class Experts(nn.Module):
    """Each token picks a row, so backward adds many gradients into each."""

    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(4, 256))

    def forward(self, x, choices):
        return self.rows[choices] * x


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_sound_scatter_passes_and_a_wrong_term_of_it_fails(dtype):
    case = Case("", "", dtype, device=DEVICE)
    workload = Workload(Experts(), (torch.randn(200, 256), torch.randint(4, (200,))))
    plan, planter = sweep.plan_of(case, workload), Planter(DEVICE, {"kernel": 9})
    with planter.planting(), sweep.one_compilation(case) as compiler:
        sound = sweep.judged(plan, compiler.run_and_prove)
        assert (sound.status, sound.proof.is_whole) == ("pass", True)
        found = set()
        for site in planter.sites:
            with planter.switched_on(site):
                places = compiler.run_and_prove(plan).proof.places
            assert places, site
            found.update(places[0].operators)
    assert "aten.index_put" in found


def test_a_scatter_that_eager_adds_in_float32_stays_red():
    """Inductor turns `index_add` into `index_put`, which is then rightly computed, but coarser."""

    def summed(x, choices):
        return x.new_zeros(4, 64).index_add(0, choices, x)

    inputs = torch.randn(4000, 64) + 1, torch.randint(4, (4000,))
    result = check(summed, inputs, dtype="float16", mode="inference", device="cpu")
    assert (result.status, result.failing_keys) == ("fail_accuracy", ["output"])
