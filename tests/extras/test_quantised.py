"""Models that torchao has quantised: by a variant, or in the user's own code."""

import pytest
import torch
from torch import nn

from benchmarks.verdict.quantised import FAULTS, QUANTISED, misreading
from pytest_e2e_accuracy.checker.model.quantised import bits
from tests.checker.support import check, finding
from tests.variants.support import planting, replacing

quantization = pytest.importorskip("torchao.quantization")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 48), nn.GELU(), nn.Linear(48, 32))


def checked(variant, **settings):
    mode = "training" if variant == "float8_training" else "inference"
    return check(network(), torch.randn(32, 64), variant=variant, mode=mode, **settings)


@pytest.mark.parametrize("variant", QUANTISED)
def test_inductor_passes_and_a_wrong_scale_fails(variant):
    sound = checked(variant, backend="inductor")
    assert sound.status == "pass", sound.message
    notes = " ".join(sound.notes)
    assert "Quantisation itself moves output by" in notes
    assert "Quantised operators in compiled graphs" in notes
    assert "float64" not in notes
    assert "output" in checked(variant, backend=misreading(FAULTS["scale 5% off"])).failing_keys


def test_a_wrong_zero_point_fails_in_bfloat16():
    assert checked("int4_weight_only", dtype="bfloat16").status == "pass"
    backend = misreading(FAULTS["zero point off by one"])
    assert checked("int4_weight_only", dtype="bfloat16", backend=backend).failing_keys == ["output"]


def test_a_wrong_float8_product_in_backward_fails():
    product = torch.ops.aten._scaled_mm.default
    wrong = replacing(product, lambda *args, **kwargs: product(*args, **kwargs) * 1.05)
    attempt = checked("float8_training", backend=planting(backward=wrong))
    assert "0.weight.grad" in attempt.failing_keys
    assert "output" not in attempt.failing_keys


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "as_built"])
def test_a_users_quantised_model_keeps_its_storage(dtype):
    model, seen = network(), []
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(set_inductor_config=False))
    before = bits(model[0].weight)

    def backend(graph, inputs):
        seen.extend(bits(value) for value in inputs if hasattr(value, "qdata"))
        return graph.forward

    attempt = check(model, torch.randn(32, 64), dtype=dtype, mode="training", backend=backend)
    assert attempt.status == "pass", attempt.message
    assert finding(attempt, "input.0.grad").eager_error > 0
    assert torch.equal(seen[0], before)
    assert torch.equal(bits(model[0].weight), before)


def test_a_backend_that_keeps_the_first_calls_scales_fails():
    def folding(graph, inputs):
        old = {n: value.clone() for n, value in enumerate(inputs) if hasattr(value, "qdata")}
        return lambda *args: graph(*(old.get(n, value) for n, value in enumerate(args)))

    assert finding(checked("int8_weight_only", backend=folding), "output").verdict == "fail"


def test_quantised_layers_that_ran_uncompiled_are_no_pass():
    class Apart(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(64, 64)

        @torch.compiler.disable
        def project(self, x):
            return self.linear(x)

        def forward(self, x):
            return self.project(x).tanh()

    attempt = check(Apart(), torch.randn(32, 64), variant="int8_weight_only", min_compiled=0)
    assert attempt.status == "not_compiled"
    assert "no compiled graph has a quantised operator" in attempt.message


def test_a_model_without_linear_layers_is_skipped():
    attempt = check(nn.LayerNorm(8), torch.randn(2, 8), variant="int8_dynamic")
    assert attempt.status == "skipped"
    assert "no plain nn.Linear" in attempt.message


def test_adapters_stay_as_they_are_beside_quantised_layers():
    attempt = checked("lora+int8_weight_only", backend="aot_eager")
    assert attempt.status == "pass", attempt.message
    assert "Linear layers that were quantised: 2 of 2." in attempt.notes
    assert "Adapters that ran compiled: 2 of 2." in attempt.notes


@pytest.mark.parametrize(
    ("variant", "dtype", "tokens"),
    [
        ("float8_training", "float32", 21),
        ("float8_training", "float32", 32),
        ("float8_inference", "amp_bf16", 21),
    ],
)
def test_each_float8_product_is_one_that_a_card_takes(variant, dtype, tokens, monkeypatch):
    monkeypatch.setattr(
        "pytest_e2e_accuracy.checker.variants.quantised._for_a_card", lambda plan, n: (n, n)
    )
    product, seen = torch.ops.aten._scaled_mm.default, []

    def strict(left, right, left_scale, right_scale, bias=None, *rest, **kwargs):
        assert left.stride(1) == right.stride(0) == 1
        assert right.size(0) % 16 == right.size(1) % 16 == 0
        seen.append(product(left, right, left_scale, right_scale, bias, *rest, **kwargs))
        assert bias is None or bias.dtype == seen[-1].dtype != torch.float32
        return seen[-1]

    model = nn.Sequential(nn.Linear(21, 64), network(), nn.Linear(32, 21))
    backend = planting(*[replacing(product, strict)] * 2)
    mode = "training" if variant == "float8_training" else "inference"
    settings = {"variant": variant, "mode": mode, "dtype": dtype, "backend": backend}
    attempt = check(model, torch.randn(tokens, 21), **settings)
    assert attempt.status == "pass", attempt.message
    assert "Linear layers that were quantised: 2 of 4." in attempt.notes
    assert seen
