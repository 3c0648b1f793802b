import subprocess
import sys

import pytest
import torch
from torch import nn

from pytest_e2e_accuracy import check
from pytest_e2e_accuracy.checker.hardware import devices
from tests.checker.support import Model, corrupting, finding
from tests.checker.test_randomness import dropping
from tests.checker.test_tf32 import switches, users_precision

pytestmark = pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an accelerator")


@pytest.mark.parametrize("dtype", ["float32", "float16", "amp_bf16"])
def test_dropout_is_live_in_triton_kernels(dtype):
    attempt = check(Model(dropping), torch.randn(8, 500, 24), dtype=dtype).attempt
    assert (attempt.status, attempt.dropout, attempt.notes) == ("pass", "live", ())


def test_a_card_without_float64_gets_the_same_verdict(monkeypatch):
    model, x = Model(dropping), torch.randn(8, 500, 24)
    with_float64 = check(model, x).attempt
    monkeypatch.setattr(devices, "has_float64", lambda device: device.type == "cpu")
    without = check(model, x).attempt
    assert (without.status, without.reference_device) == ("pass", "cpu")
    assert with_float64.reference_device != "cpu"
    resolutions = [[f.resolution for f in attempt.findings] for attempt in (with_float64, without)]
    assert resolutions[1] == pytest.approx(resolutions[0], rel=0.1)


def test_a_seed_given_before_the_card_was_first_used_is_kept():
    script = (
        "import torch, pytest_e2e_accuracy as e; torch.manual_seed(5)\n"
        "e.check(torch.sin, torch.ones(3), backend='eager')\n"
        "print(torch.get_device_module().initial_seed())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "5"


def products():
    """Wide enough for cuBLAS and cuDNN to choose tensor cores."""
    if torch.cuda.is_available() and not torch.cuda.is_tf32_supported():
        pytest.skip("needs a card with TF32")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.Tanh(), nn.Linear(64, 128))
    return model, torch.randn(8, 64, 16, 64)


@pytest.mark.parametrize("variant", ["", pytest.param("max_autotune", marks=pytest.mark.thorough)])
def test_tf32_passes_with_an_error_that_float32_would_not_have(variant):
    before = switches()
    result = check(*products(), dtype="tf32", variant=variant)
    assert result.status == "pass", result
    output = finding(result, "output")
    assert min(output.error, output.eager_error) > 5e-5
    assert output.resolution < 1e-2
    assert switches() == before


def test_a_fault_fails_under_tf32():
    result = check(*products(), dtype="tf32", backend=corrupting(lambda out: out * 1.02))
    assert "output" in result.failing_keys


def test_a_check_follows_the_users_tf32_unless_it_is_given_a_dtype():
    with users_precision("high"):
        own, given = (check(*products(), dtype=d, backend="aot_eager") for d in (None, "float32"))
        assert torch.get_float32_matmul_precision() == "high"
    assert (own.case.dtype, own.status, given.status) == ("tf32", "pass", "pass")
    assert finding(given, "output").error < 5e-6 < finding(own, "output").error
