"""Adapters through peft."""

import pytest
import torch
from torch import nn

from tests.checker.support import Model, check, finding
from tests.plugin.project import Project
from tests.variants.support import Stack, only_fails_under, planting, sequences

peft = pytest.importorskip("peft")


def fresh():
    """As peft leaves it, with each second factor zero."""
    return peft.get_peft_model(Stack(), peft.LoraConfig(r=4, target_modules=["linear"]))


def drop_the_adapter(node):
    if node.target is torch.ops.aten.mm.default and node.args[0].meta["val"].size(1) == 4:
        node.target = lambda a, b: a.new_zeros(len(a), b.size(1))


def test_only_the_adapters_train_under_inductor_with_live_dropout():
    model = Stack(depth=1)
    attempt = check(model, sequences(), variant="lora", mode="training", backend="inductor")
    assert (attempt.status, attempt.dropout) == ("pass", "live"), attempt.message
    assert attempt.notes == ("Adapters that ran compiled: 1 of 1.",)
    assert {found.key for found in attempt.findings if "weight" in found.key} == {
        f"layers.0.linear.lora_{factor}.default.weight.grad" for factor in "AB"
    }
    assert type(model.layers[0].linear) is nn.Linear


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_dropped_adapter_shows_once_it_is_not_zero(dtype):
    model, backend = fresh(), planting(forward=drop_the_adapter)
    attempt = only_fails_under("lora", model, sequences(), backend=backend, dtype=dtype)
    assert attempt.failing_keys == ["output"]
    assert not any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


def test_adapters_that_are_switched_off_do_not_pass():
    model = fresh()
    model.base_model.disable_adapter_layers()
    attempt = check(model, sequences(), variant="lora")
    assert attempt.status == "not_compiled"
    assert attempt.message.startswith("lora had no effect")


def test_a_model_that_is_one_convolution():
    images = torch.randn(2, 4, 9, 9)
    attempt = check(nn.Conv2d(4, 6, 3), images, variant="lora", mode="training")
    assert attempt.status == "pass", attempt.message
    assert finding(attempt, "lora_A.default.weight.grad").verdict == "pass"


def test_an_adapted_layer_still_has_its_settings():
    model = Model(lambda model, x: model.conv(x) * model.conv.stride[0], conv=nn.Conv1d(21, 4, 3))
    attempt = check(model, sequences(), variant="lora")
    assert attempt.status == "pass", attempt.message


def test_a_layer_whose_weight_is_only_read_gets_no_adapter():
    attempt = check(Model(lambda model, x: x @ model.linear.weight), sequences(), variant="lora")
    assert attempt.status == "skipped"
    assert "calls no linear layer" in attempt.message


@pytest.mark.thorough
def test_each_rank_gets_the_adapters(tmp_path):
    project = Project(tmp_path)
    project.write(
        "models/net.py",
        """\
        import torch
        from torch import nn

        def build():
            return nn.Sequential(nn.Linear(12, 12), nn.Linear(12, 12)), (torch.randn(4, 12),)
        """,
    )
    options = ("--e2e-suite=models", "--e2e-backend=aot_eager", "--e2e-json=out.json", "-n0")
    project.run(*options, "models_float32_training_fsdp+lora::net").assert_outcomes(passed=1)
    attempt = project.cases()["net"]["attempts"][0]
    assert "Adapters that ran compiled: 2 of 2." in attempt["notes"]
    assert "rank1:1.lora_A.default.weight.grad" in [key["key"] for key in attempt["keys"]]
