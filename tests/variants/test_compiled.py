"""The variants that work with any backend: each shows its effect, and a fault of its own."""

import pkgutil

import pytest
import torch
from torch import nn

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.variants import VARIANTS, obstacle
from tests.checker.support import Model, check, finding, plain
from tests.variants.support import Stack, only_fails_under, planting, replacing, sequences

aten = torch.ops.aten


@pytest.mark.parametrize("name", VARIANTS)
def test_each_row_of_the_table_has_a_procedure_and_a_case_that_it_applies_to(name):
    if extra := VARIANTS[name].extra:
        pytest.importorskip(extra)
    cases = [Case("s", "m", mode=m, variant=name, device="cuda") for m in ("training", "inference")]
    assert not all(map(obstacle, cases))
    transform = f"pytest_e2e_accuracy.checker.variants.{VARIANTS[name].transform}"
    assert pkgutil.resolve_name(transform).__name__ == name


@pytest.mark.parametrize(
    ("variant", "mode", "backend", "reason"),
    [
        ("ddp", "inference", "inductor", "ddp applies only to training"),
        ("export", "training", "inductor", "export applies only to inference"),
        ("freezing", "inference", "eager", "only to the inductor backend"),
        ("cudagraphs", "training", "inductor", "only to a cuda device"),
        ("eager_device", "training", "inductor", "needs a device"),
        ("max_autotune", "training", "inductor", "on a CPU only to inference"),
        ("flex_attention", "training", "eager", "torch has no backward for it there"),
        ("flex_attention", "inference", "eager", "the model has no flex attention"),
        ("generate", "inference", "eager", "does not generate text"),
        ("channels_last", "inference", "eager", "no input or weight is an image"),
    ],
)
def test_one_that_does_not_apply_is_skipped_with_the_reason(variant, mode, backend, reason):
    attempt = check(Stack(), sequences(), variant=variant, mode=mode, backend=backend)
    assert attempt.status == "skipped"
    assert reason in attempt.message


def test_dynamic_runs_one_graph_at_another_batch_and_length_with_live_dropout():
    attempt = check(Stack(), sequences(), variant="dynamic", mode="training", backend="aot_eager")
    assert (attempt.status, attempt.dropout, attempt.compilation["graphs"]) == ("pass", "live", 1)
    assert "shape (3, 13, 24) after (2, 21, 24): 1. Compiled again: 0." in attempt.notes[-1]


def test_dynamic_catches_a_length_that_was_baked_in():
    def mean_of_21(x, dims, *args):
        return x.sum(dims) / 21

    model = Model(lambda model, x: plain(model, x).mean(dim=1))
    backend = planting(replacing(aten.mean.dim, mean_of_21))
    attempt = only_fails_under("dynamic", model, sequences(), backend=backend)
    assert finding(attempt, "output").call == 4


def test_dynamic_allows_a_batch_size_that_equals_the_length():
    assert check(Stack(), torch.randn(8, 8, 24), variant="dynamic").status == "pass"


def test_dynamic_does_not_pass_if_little_of_the_model_is_reused():
    def by_rows(model, x):
        x = x * 2
        torch._dynamo.graph_break()
        return torch.stack([plain(model, row) for row in x.unbind()])

    attempt = check(Model(by_rows), torch.randn(2, 24), variant="dynamic")
    assert attempt.status == "not_compiled"
    assert attempt.message.startswith("dynamic had no effect: most of the model was compiled again")


@pytest.mark.parametrize(
    ("batch", "reason"), [(1, "a size of 1 is never dynamic"), (2, "takes no other batch size")]
)
def test_dynamic_is_skipped_where_the_model_has_one_shape(batch, reason):
    model = Model(lambda model, x: plain(model, x).view(batch, 24))
    attempt = check(model, torch.randn(batch, 24), variant="dynamic")
    assert attempt.status == "skipped"
    assert reason in attempt.message


def test_checkpointing_recomputes_each_layer_with_live_dropout():
    settings = {"variant": "checkpointing", "mode": "training", "backend": "aot_eager"}
    attempt = check(Stack(), sequences(), **settings)
    assert (attempt.status, attempt.dropout) == ("pass", "live")
    assert attempt.notes == ("Checkpointed regions in compiled graphs: 2.",)


def test_checkpointing_catches_a_recomputation_that_draws_another_mask():
    def forgetful(state, operator, *args, **kwargs):
        return operator(*args, **kwargs)

    def change(node):
        if getattr(node.target, "__name__", "") == "run_with_rng_state":
            node.target = forgetful

    backend = planting(backward=change)
    attempt = only_fails_under(
        "checkpointing", Stack(), sequences(), mode="training", backend=backend
    )
    assert {failure.kind for failure in attempt.failures} == {"gradient"}


def test_checkpointing_allows_a_block_to_change_python_state():
    model = Stack()
    seen = model.seen = []
    model.layers[0].linear.register_forward_hook(lambda *_: seen.append(None))
    attempt = check(model, sequences(), variant="checkpointing", mode="training")
    assert attempt.notes[-1] == "Checkpointed regions in compiled graphs: 2."


def test_checkpointing_counts_a_batch_once_also_in_a_block_that_is_left_to_eager():
    def normed(model, x):
        x = model.norm(model.linear(x))
        if model.breaks:
            torch._dynamo.graph_break()
        return x.tanh()

    model = Model(lambda model, x: model.blocks[1](model.blocks[0](x)))
    model.blocks = nn.ModuleList(Model(normed, norm=nn.BatchNorm1d(21)) for _ in range(2))
    model.blocks[0].breaks, model.blocks[1].breaks = False, True
    settings = {"variant": "checkpointing", "mode": "training", "backend": "aot_eager"}
    attempt = check(model, sequences(), **settings)
    assert attempt.status == "pass", attempt.failing_keys
    assert attempt.notes[-1] == "Checkpointed regions in compiled graphs: 1."


def test_checkpointing_does_not_pass_if_dynamo_leaves_it_to_eager():
    def broken(model, x):
        x = model.linear(x)
        torch._dynamo.graph_break()
        return x.tanh()

    model = Model(lambda model, x: model.inner(x).sin())
    del model.linear
    model.inner = Model(broken)
    attempt = check(model, sequences(), variant="checkpointing", mode="training")
    assert attempt.status == "not_compiled"


def test_channels_last_catches_a_kernel_that_ignores_strides():
    def as_if_contiguous(x):
        return x.as_strided(x.shape, torch.empty(x.shape).stride()).relu()

    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.ReLU())
    backend = planting(replacing(aten.relu.default, as_if_contiguous))
    attempt = only_fails_under("channels_last", model, torch.randn(2, 3, 7, 7), backend=backend)
    assert attempt.notes[-1] == "Channels-last tensors given to compiled graphs: 2."


def test_channels_last_is_skipped_for_a_model_that_needs_the_usual_layout():
    model = Model(lambda model, x: model.conv(x).view(2, -1), conv=nn.Conv2d(3, 5, 3))
    attempt = check(model, torch.randn(2, 3, 7, 7), variant="channels_last")
    assert attempt.status == "skipped"


def test_max_autotune_is_skipped_without_a_product():
    attempt = check(nn.LayerNorm(24), sequences(), variant="max_autotune", backend="inductor")
    assert attempt.message.endswith("no matrix product or convolution")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "amp_bf16"])
def test_the_optimizer_is_judged_after_the_gradients(dtype):
    settings = {"variant": "optimizer", "mode": "training", "dtype": dtype}
    attempt = check(Model(plain), sequences(), **settings)
    assert (attempt.status, attempt.unchecked_keys) == ("pass", [])
    kinds = {found.key: found.kind for found in attempt.findings}
    assert kinds["linear.bias.grad"] == "gradient"
    assert kinds["linear.bias.updated"] == "update"
    assert kinds["linear.bias.exp_avg_sq"] == "optimizer_state"
    limit = {"float16": 0.01, "bfloat16": 0.05}.get(dtype, 1e-4)
    assert finding(attempt, "linear.weight.updated").resolution < limit


def test_the_optimizer_catches_a_wrong_square_root():
    backend = planting(replacing(aten.sqrt.default, lambda x: x**0.501))
    attempt = only_fails_under(
        "optimizer", Model(plain), sequences(), mode="training", backend=backend
    )
    assert set(attempt.failing_keys) == {"linear.weight.updated", "linear.bias.updated"}


def test_wrong_gradients_never_reach_the_optimizer():
    backend = planting(backward=replacing(aten.tanh_backward.default, lambda g, y: g * (1 - y)))
    attempt = check(
        Model(plain), sequences(), variant="optimizer", mode="training", backend=backend
    )
    assert attempt.status == "fail_accuracy"
    assert {found.kind for found in attempt.findings} == {"output", "gradient"}
