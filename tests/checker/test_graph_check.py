"""The graph in float64, through a backend that hands its graphs over."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional as F
from torch.utils._python_dispatch import _disable_current_modes

from pytest_e2e_accuracy import hand_over
from pytest_e2e_accuracy.checker.proof.attention import unfused
from pytest_e2e_accuracy.checker.proof.shadows import Shadows
from pytest_e2e_accuracy.checker.proof.wide import Wide
from pytest_e2e_accuracy.supervision import Supervision
from tests.checker.fake_card import check_on
from tests.checker.support import Model, check

aten = torch.ops.aten


def handing_over(forward=None, backward=None):
    """Each of the two may change its graph first."""

    def compiler(change):
        def compile_graph(graph, example_inputs):
            if change:
                change(graph.graph)
                graph.recompile()
            return hand_over(graph, make_boxed_func(graph))

        return compile_graph

    return aot_autograd(fw_compiler=compiler(forward), bw_compiler=compiler(backward))


def scaling(target, number, factor=1.005):
    def change(graph):
        node = graph.find_nodes(op="call_function", target=target)[number]
        with graph.inserting_after(node):
            scaled = graph.call_function(aten.mul.Tensor, (node, factor))
        scaled.meta = dict(node.meta)
        node.replace_all_uses_with(scaled, lambda user: user is not scaled)

    return change


def deep():
    def block():
        return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1))

    return nn.Sequential(*(block() for _ in range(4))), torch.randn(32, 16)


def in_training(model, *inputs, **settings):
    return check(model, *inputs, mode="training", dtype="bfloat16", **settings)


def test_a_right_graph_is_as_sharp_in_bfloat16_as_in_float32():
    attempt = in_training(*deep(), backend=handing_over())
    assert (attempt.status, attempt.dropout, attempt.places) == ("pass", "live", ())
    assert attempt.proof.graph_resolution < 1e-4
    assert attempt.proof.gap == "the backend hands over no kernels"


@pytest.mark.parametrize(
    ("direction", "target", "module"),
    [("forward", aten.tanh.default, "2.2"), ("backward", aten.tanh_backward.default, "1.2")],
)
def test_half_a_percent_fails_in_its_place_though_no_key_shows_it(direction, target, module):
    attempt = in_training(*deep(), backend=handing_over(**{direction: scaling(target, 2)}))
    (place,) = attempt.places
    assert (attempt.status, attempt.failing_keys) == ("fail_accuracy", [])
    assert (place.part, place.direction, place.module) == ("graph", direction, module)
    assert place.operators == (str(target.overloadpacket),)
    assert place.error > 100 * place.allowed


class PicksThenBreaks(nn.Module):
    def forward(self, x):
        picks, half = x.sin().argmax(-1, keepdim=True), x.cos()[:, ::2]
        torch._dynamo.graph_break()
        return x.gather(-1, picks).tanh() + half


def wrong_tanh(graph):
    if "tanh" in str(graph):
        scaling(aten.tanh.default, 0)(graph)


def wrong_picks(graph):
    for node in graph.find_nodes(op="call_function", target=aten.argmax.default):
        node.target = aten.argmin.default


@pytest.mark.parametrize(
    ("change", "guilty"), [(wrong_tanh, "aten.tanh"), (wrong_picks, "aten.argmax")]
)
def test_a_graph_that_returns_indices_and_a_slice_is_blamed_only_for_its_own_fault(change, guilty):
    attempt = in_training(PicksThenBreaks(), torch.randn(32, 16), backend=handing_over(change))
    assert [place.operators for place in attempt.places] == [(guilty,)]


def test_under_autocast_no_shadow_of_a_cast_weight_outlasts_its_layer(monkeypatch):
    keep, alive = Shadows._keep, []

    def counting(shadows, real, memory):
        keep(shadows, real, memory)
        kept = shadows._memory.values()
        alive.append(sum(dtype == torch.bfloat16 and len(each) == 32 * 32 for dtype, each in kept))

    monkeypatch.setattr(Shadows, "_keep", counting)
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6)))
    settings = {"dtype": "amp_bf16", "mode": "inference", "backend": handing_over()}
    assert check(model, torch.randn(4, 32), **settings).proof.graph_resolution
    assert max(alive) == 1
    assert torch.is_autocast_cache_enabled()


class SmallBesideNoisy(nn.Module):
    def forward(self, x):
        return ((x + 64) - 64) + x.tanh() / 64


def test_a_fault_that_float32_would_show_fails_in_a_key_that_bfloat16_blurs():
    def attempt(backend):
        return check(SmallBesideNoisy(), torch.randn(32, 16), dtype="bfloat16", backend=backend)

    sound = attempt(handing_over())
    (place,) = attempt(handing_over(scaling(aten.tanh.default, 0))).places
    assert sound.places == ()
    assert place.error == pytest.approx(0.005 / 100, rel=0.3)
    assert place.allowed == pytest.approx(sound.proof.graph_resolution, rel=0.3)


class FillsItsTable(nn.Module):
    """As ConViT does in its first call, so that later calls run another graph."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)
        self.register_buffer("table", torch.zeros(1), persistent=False)

    def forward(self, x):
        if len(self.table) == 1:
            self.table = torch.arange(16, dtype=x.dtype)
        return (self.linear(x) * self.table / 16).tanh()


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_graph_that_only_later_calls_reach_is_judged(is_wrong):
    def change(graph):
        if is_wrong and "arange" not in str(graph):
            scaling(aten.tanh.default, 0)(graph)

    attempt = in_training(FillsItsTable(), torch.randn(32, 16), backend=handing_over(change))
    assert attempt.proof.gap == "the backend hands over no kernels"
    assert [place.operators for place in attempt.places] == [("aten.tanh",)] * is_wrong


def test_the_option_leaves_the_check_out_and_says_so():
    backend = handing_over(forward=scaling(aten.tanh.default, 2))
    attempt = in_training(*deep(), backend=backend, end_to_end_only=True)
    assert (attempt.status, attempt.proof.graph_resolution) == ("pass", None)
    assert attempt.proof.gap == "only the end-to-end check was asked for"


def test_a_backend_that_keeps_its_graphs_says_so():
    attempt = check(nn.Linear(4, 4), torch.randn(2, 4), backend="aot_eager")
    assert (attempt.status, attempt.proof.gap) == ("pass", "the backend hands over no graphs")


def test_outside_a_check_nothing_changes():
    assert hand_over(torch.fx.symbolic_trace(nn.Tanh()), torch.tanh) is torch.tanh


@torch.compiler.disable
def routed(x):
    return x[x[:, 0] > 0].softmax(-1).sum(0)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_float64_goes_on_through_a_graph_break_and_fused_attention(is_wrong):
    def forward(model, x):
        heads = model.linear(x).view(1, 8, 3, 8).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return model.linear(routed(mixed.transpose(1, 2).reshape(8, 24)) * x)

    backend = handing_over(backward=scaling(aten.mm.default, 0) if is_wrong else None)
    attempt = in_training(Model(forward), torch.randn(8, 24), backend=backend)
    assert attempt.compilation["graphs"] == 2
    assert attempt.proof.graph_resolution < 1e-4
    assert [place.direction for place in attempt.places] == ["backward"] * is_wrong


@pytest.mark.parametrize("is_made_inside", [True, False])
@pytest.mark.parametrize(("value", "status"), [(1.734375, "pass"), (1.75, "fail_accuracy")])
def test_a_constant_may_be_folded_in_its_own_dtype(value, status, is_made_inside):
    three = torch.tensor(3.0, dtype=torch.bfloat16)

    def fold(graph):
        (root,) = graph.find_nodes(op="call_function", target=aten.sqrt.default)
        root.target, root.args = aten.full.default, ([], value)
        root.kwargs = {"dtype": torch.bfloat16}

    def forward(model, x):
        number = torch.full((), 3.0, dtype=x.dtype) if is_made_inside else three
        return model.linear(x) / number.sqrt()

    backend = handing_over(forward=fold)
    attempt = check(Model(forward), torch.randn(8, 24), backend=backend, dtype="bfloat16")
    assert (attempt.status, bool(attempt.places)) == (status, status != "pass")
    assert attempt.proof.graph_resolution


def test_a_tie_between_buckets_is_not_decided_by_the_last_bit():
    def forward(model, x):
        return (x / (x.abs().amax(-1, keepdim=True) / 127.5)).round()

    backend = handing_over(forward=scaling(aten.div.Tensor, 1, 1 - 2**-50))
    attempt = check(Model(forward), torch.randn(8, 24), backend=backend)
    assert attempt.places == ()
    assert attempt.proof.graph_resolution < 1e-4


@torch.compiler.disable
def through_python(x):
    return torch.tensor(x.tolist(), dtype=x.dtype)


def test_code_that_reads_memory_between_graphs_raises_no_alarm():
    def in_float32(graph, example_inputs):
        def run(*inputs):
            return [result.bfloat16() for result in graph(*(each.float() for each in inputs))]

        return hand_over(graph, run)

    model = Model(lambda model, x: through_python(model.linear(x).exp().sin()).tanh())
    backend = aot_autograd(fw_compiler=lambda *args: make_boxed_func(in_float32(*args)))
    attempt = check(model, torch.randn(8, 24), backend=backend, dtype="bfloat16")
    assert attempt.status == "pass"
    assert attempt.proof.graph_resolution < 1e-4


def test_a_backward_that_was_not_handed_over_is_a_gap_and_no_failure():
    def out_of_reach(graph, example_inputs):
        return make_boxed_func(_disable_current_modes()(graph.forward))

    forward = handing_over().kwargs["fw_compiler"]
    attempt = in_training(
        *deep(), backend=aot_autograd(fw_compiler=forward, bw_compiler=out_of_reach)
    )
    assert (attempt.status, attempt.places) == ("pass", ())
    assert attempt.proof.gap == "the backend hands over only some of its graphs"


def test_what_has_no_float64_is_a_gap_and_no_failure():
    model = Model(lambda model, x: model.linear(x).view(torch.int16).float())
    attempt = check(model, torch.randn(8, 24), backend=handing_over(), dtype="bfloat16")
    assert (attempt.places, attempt.proof.graph_resolution) == ((), None)
    assert attempt.proof.gap == "aten.view cannot be run in float64"


@pytest.mark.parametrize("settings", [{}, {"is_causal": True}, {"scale": 0.0}, {"attn_mask": 1}])
def test_unfused_attention_is_torchs_own(settings):
    query, gradient = torch.randn(2, 2, 4, 5, 8, dtype=torch.float64)
    key, value = torch.randn(2, 2, 2, 7, 8, dtype=torch.float64)
    if "attn_mask" in settings:
        settings = {"attn_mask": torch.randn(2, 1, 5, 7, dtype=torch.float64)}
        settings["attn_mask"][0, 0, 1] = -torch.inf
    leaves = [each.clone().requires_grad_() for each in (query, key, value)]
    expected = F.scaled_dot_product_attention(*leaves, **settings, enable_gqa=True)
    forward = aten._scaled_dot_product_flash_attention_for_cpu.default
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    output, _ = unfused(forward, (query, key, value), settings)
    gradients = unfused(backward, (gradient, query, key, value), settings)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(gradients, list(torch.autograd.grad(expected, leaves, gradient)))


def test_a_result_becomes_a_shadow_without_a_copy_but_of_one_tensor_only():
    shadows, exact = Shadows(Wide(torch.device("cpu")), []), torch.rand(3, 4, dtype=torch.float64)
    first, second = (torch.zeros(3, 4, dtype=torch.bfloat16) for _ in range(2))
    for real in (first, second):
        shadows.attach(real, exact)
        assert torch.equal(real, exact.bfloat16())
        assert torch.equal(shadows.of(real), exact)
    assert shadows.of(first).data_ptr() == exact.data_ptr() != shadows.of(second).data_ptr()


def test_a_wrong_graph_leaves_the_figures_of_its_keys(tmp_path):
    backend = handing_over(backward=scaling(aten.mm.default, 0))
    check_on(Supervision(tmp_path), *deep(), backend=backend, dtype="bfloat16")
    lines = (tmp_path / "wrong_graph.txt").read_text().splitlines()
    verdicts = dict(line.partition(",")[0].split(": ") for line in lines)
    assert (verdicts["output"], verdicts["0.0.weight.grad"]) == ("pass", "fail")
