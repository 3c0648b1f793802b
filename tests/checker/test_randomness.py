"""All three runs get the compiled run's random numbers."""

import re
import warnings

import pytest
import torch
from torch import nn
from torch._inductor.compile_fx import compile_fx
from torch._inductor.utils import run_and_get_code
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.attempt import check_case
from pytest_e2e_accuracy.checker.randomness.unused_draws import draw_sites
from pytest_e2e_accuracy.supervision import Supervision
from tests.checker.support import Model, check, corrupting, plain


def dropping(model, x):
    # The transposed input's mask is drawn in memory order.
    x = model.linear(F.dropout(F.dropout(x, 0.1).transpose(0, 1), 0.3))
    return x + torch.randn_like(x)


def train(function, backend, **settings):
    return check(
        Model(function), torch.randn(5, 40, 24), backend=backend, mode="training", **settings
    )


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("eager", "float32"),
        ("aot_eager", "float32"),
        ("inductor", "float32"),
        ("inductor", "bfloat16"),
    ],
)
def test_dropout_is_live(backend, dtype):
    attempt = train(dropping, backend, dtype=dtype)
    assert (attempt.status, attempt.dropout, attempt.notes) == ("pass", "live", ())
    assert attempt.compilation["live_dropouts"] == 2


def latest_first(nodes):
    """An order that Inductor's scheduler may choose: each node still follows its inputs."""
    pending, ordered, made = list(nodes), [], set()
    while pending:
        ready = (n for n in reversed(pending) if {d.name for d in n.unmet_dependencies} <= made)
        pending.remove(node := next(ready))
        ordered.append(node)
        made.update(node.get_buffer_names())
    return ordered


def test_alike_draws_that_inductor_reorders_go_to_their_own_layers():
    def with_stochastic_depth(model, x):
        for keep in (0.9, 0.7, 0.5):
            x = x + model.linear(x).tanh() * x.new_empty(len(x), 1, 1).bernoulli_(keep) / keep
        return x

    settings = {"_post_fusion_custom_pass": latest_first, "reorder_for_peak_memory": False}
    with torch._inductor.config.patch(settings):
        compiled = torch.compile(Model(with_stochastic_depth))
        _, (code,) = run_and_get_code(compiled, torch.randn(5, 40, 24))
        assert re.findall(r"bernoulli_.float\(buf\d+, ([\d.]+)", code) == ["0.5", "0.7", "0.9"]
        attempt = train(with_stochastic_depth, "inductor")
    assert (attempt.status, attempt.proof.is_whole) == ("pass", True)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_draws_that_reach_no_result_may_be_left_out(backend):
    def as_in_resnest(model, x):
        for keep in (0.9, 0.8, 0.7, 0.6):
            dropped = x * x.new_empty(len(x), 1, 1).bernoulli_(keep).div_(keep)
            x = model.linear(dropped if keep in (0.8, 0.6) else x).tanh()
        return x

    attempt = train(as_in_resnest, backend)
    assert (attempt.status, attempt.notes) == ("pass", ())
    assert attempt.proof.is_whole == (backend == "inductor")


def test_a_draw_that_is_written_to_another_tensor_is_used():
    def forward(x):
        torch.rand_like(x).mul_(2)
        x.add_(torch.rand_like(x))
        x[0] = torch.randn(4)
        x[1].normal_()
        mask = torch.empty_like(x)
        mask.bernoulli_(0.5)
        return x * mask

    def backend(graph, example_inputs):
        found.extend(site.is_used for site in draw_sites(graph.graph))
        return graph

    found = []
    torch.compile(forward, backend=backend, fullgraph=True)(torch.randn(2, 4))
    assert found == [False, True, True, True, True]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_dropout_that_is_written_to_another_tensor_is_live(backend):
    def writing(model, x):
        result = model.linear(x).clone()
        result.add_(F.dropout(model.linear(x * 2), 0.1))
        result[0] = F.dropout(model.linear(x[1]), 0.3)
        return result

    attempt = train(writing, backend)
    assert (attempt.status, attempt.dropout, attempt.notes) == ("pass", "live", ())
    assert attempt.compilation["live_dropouts"] == 2


def test_a_backward_kernel_that_ignores_its_mask_fails():
    def ignore_masks(graph):
        for node in graph.find_nodes(op="placeholder"):
            if node.meta["val"].dtype == torch.bool:
                with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                    ones = graph.call_function(torch.ops.aten.eq.Tensor, (node, node))
                ones.meta = dict(node.meta)
                node.replace_all_uses_with(ones, lambda user, ones=ones: user is not ones)

    def backend(graph, example_inputs):
        settings = {"post_grad_custom_post_pass": ignore_masks}
        return compile_fx(graph, example_inputs, config_patches=settings)

    attempt = train(dropping, backend)
    assert attempt.failing_keys == ["input.0.grad"]  # The layer comes after the dropout.


@pytest.mark.parametrize(
    ("dropout", "status"),
    [
        (lambda x, p, *_: x * (torch.rand_like(x) > p) / (1 - p), "pass"),
        (lambda x, p, *_: x * (torch.rand_like(x) < 1 - p) / (1 - p), "pass"),
        (lambda x, p, *_: x * (torch.rand_like(x) > p), "fail_accuracy"),
        (lambda x, p, *_: x * torch.empty_like(x).bernoulli_(p) / (1 - p), "fail_accuracy"),
        (lambda x, p, *_: x.clone(), "fail_accuracy"),
    ],
    ids=["keeps high", "keeps low", "no scale", "wrong rate", "left out"],
)
def test_a_backends_own_dropout_is_checked(dropout, status):
    def backend(graph, example_inputs):
        for node in graph.graph.find_nodes(op="call_function", target=F.dropout):
            node.target = dropout
        return torch.fx.Interpreter(graph).run

    attempt = train(lambda m, x: F.dropout(m.linear(x), 0.3), backend)
    assert (attempt.status, attempt.dropout) == (status, "live")


def test_dropout_outside_the_graphs_and_unused_dropout():
    outside = torch.compiler.disable(lambda x: F.dropout(x, 0.2))

    def function(model, x):
        F.dropout(x, 0.5)
        return F.dropout(outside(F.dropout(model.linear(x), 0.1)), 0.3)

    attempt = train(function, "aot_eager")
    assert attempt.status == "pass"
    assert (attempt.compilation["live_dropouts"], attempt.compilation["vanishing_dropouts"]) == (
        3,
        1,
    )


def test_attention_dropout_vanishes():
    attempt = train(
        lambda m, x: F.scaled_dot_product_attention(m.linear(x), x, x, dropout_p=0.5), "aot_eager"
    )
    assert (attempt.status, attempt.dropout) == ("pass", "vanishing")


def test_dropout_that_cannot_be_replayed_vanishes():
    model = Model(lambda m, x: checkpoint(m.block, x, use_reentrant=False))
    model.block = nn.Sequential(model.linear, nn.Dropout(0.5), nn.Tanh())
    attempt = check(model, torch.randn(8, 24), backend="aot_eager", mode="training")
    assert (attempt.status, attempt.dropout) == ("pass", "vanishing")
    assert model.block[1].p == 0.5


@pytest.mark.parametrize("function", [plain, dropping])
def test_noise_that_only_the_backend_draws_is_a_wrong_result(function):
    attempt = train(function, corrupting(lambda out: out + torch.rand_like(out)))
    assert attempt.failing_keys == ["output"]


def test_other_distributions_are_drawn_by_eager_kernels():
    attempt = train(lambda m, x: m.linear(x) * torch.empty_like(x).exponential_(), "aot_eager")
    assert attempt.status == "pass"
    assert "fallback_random" in attempt.notes[0]


@pytest.mark.thorough
def test_inductor_still_fuses_attention_in_training():
    builder = "pytest_e2e_accuracy.suites.huggingface"
    case = Case("huggingface", "MegatronBertForQuestionAnswering", builder=builder, device="cpu")
    attempt = check_case(case, Supervision())
    assert (attempt.status, attempt.dropout, attempt.size) == ("pass", "live", "tiny")
    assert attempt.compilation["fuse_attention"] > 0
    assert set(attempt.attention) == {"eager", "compiled", "reference"}


@pytest.mark.parametrize(("strays", "status"), [(1, "pass"), (50, "inconclusive")])
def test_a_kernel_may_drop_a_stray_element_at_the_vanishing_rate(strays, status):
    """As CUDA's does in every call of a large model."""

    def straying(x, rate, train):
        mask = torch.arange(x.numel()).view(x.shape) >= strays
        return x * mask, mask

    model = Model(lambda model, x: torch.dropout(model.linear(x).softmax(-1), 0.1, True))
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("native_dropout", straying, "CPU")
        attempt = check(model, torch.randn(8, 24), backend="aot_eager", mode="training")
    assert attempt.status == status
