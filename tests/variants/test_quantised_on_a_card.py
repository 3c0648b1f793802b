"""The quantised variants on a card's own products, which refuse more than a CPU's do."""

import pytest
import torch
from torch import nn
from torch._inductor.select_algorithm import extern_kernels

from benchmarks.verdict.quantised import FAULTS, QUANTISED, misreading
from tests.checker.support import check

pytest.importorskip("torchao")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Network(nn.Module):
    """Under autocast, `second` gets half precision. No product takes the width of `head`."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(64, 48), nn.Linear(48, 32), nn.Linear(32, 21)
        self.mix = nn.Parameter(torch.randn(48) / 7)

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh() @ self.mix.diag()))


def on_card(variant, tokens=21, backend="inductor", **settings):
    if variant.startswith("float8") and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8 products")
    torch.manual_seed(0)
    mode = "training" if variant == "float8_training" else "inference"
    settings |= {"variant": variant, "mode": mode, "backend": backend, "device": "cuda"}
    return check(Network(), torch.randn(2, tokens, 64), **settings)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "amp_bf16"])
@pytest.mark.parametrize("variant", QUANTISED)
def test_inductor_passes(variant, dtype):
    attempt = on_card(variant, dtype=dtype)
    assert attempt.status == "pass", attempt.message
    count = 3 if variant.endswith("weight_only") else 2
    assert f"Linear layers that were quantised: {count} of 3." in attempt.notes


@pytest.mark.parametrize("variant", QUANTISED)
def test_a_wrong_scale_fails(variant):
    assert "output" in on_card(variant, backend=misreading(FAULTS["scale 25% off"])).failing_keys


@pytest.mark.parametrize(
    ("variant", "left_dtypes"),
    [
        ("float8_inference", {torch.float8_e4m3fn}),
        ("float8_training", {torch.float8_e4m3fn, torch.float8_e5m2}),
    ],
)
def test_the_compiled_code_multiplies_in_float8(variant, left_dtypes, monkeypatch):
    real, seen = extern_kernels._scaled_mm, set()

    def product(left, right, *args, **kwargs):
        seen.add((left.device.type, left.dtype, right.dtype))
        return real(left, right, *args, **kwargs)

    monkeypatch.setattr(extern_kernels, "_scaled_mm", product)
    attempt = on_card(variant, dtype="bfloat16")
    assert attempt.status == "pass", attempt.message
    assert seen == {("cuda", dtype, torch.float8_e4m3fn) for dtype in left_dtypes}


KNOWN_BUG = pytest.mark.xfail(reason="compiled, torchao's int8 product needs over 16 rows")


@pytest.mark.parametrize(
    "variant",
    [pytest.param("int8_dynamic", marks=KNOWN_BUG), "float8_inference", "float8_training"],
)
def test_a_layer_may_get_one_token_for_each_sample(variant):
    attempt = on_card(variant, tokens=1)
    assert attempt.status == "pass", attempt.message
