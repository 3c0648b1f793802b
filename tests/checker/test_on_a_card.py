import subprocess
import sys

import pytest
import torch

from pytest_e2e_accuracy import check
from pytest_e2e_accuracy.checker.hardware import devices
from tests.checker.support import Model
from tests.checker.test_randomness import dropping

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
