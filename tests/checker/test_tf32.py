"""The dtype tf32, on a CPU that stands in for a device with TF32."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_e2e_accuracy import api
from pytest_e2e_accuracy.checker.hardware import devices
from pytest_e2e_accuracy.checker.model.precision import PRECISIONS
from pytest_e2e_accuracy.checker.randomness.torch_state import float32_products
from pytest_e2e_accuracy.checker.reference.rounding import random_rounding
from tests.checker.support import Model, check, finding, plain

BACKENDS, ATEN = torch.backends, torch.ops.aten
OPERANDS = {
    ATEN.mm: (0, 1),
    ATEN.bmm: (0, 1),
    ATEN.addmm: (1, 2),
    ATEN.convolution: (0, 1),
    ATEN.convolution_backward: (0, 1, 2),
}


def is_allowed():
    return BACKENDS.cuda.matmul.allow_tf32 and BACKENDS.cudnn.allow_tf32


class Truncating(TorchDispatchMode):
    """As Triton's products do, where torch's switches allow it."""

    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        args = list(args)
        for place in OPERANDS.get(func.overloadpacket, ()) if is_allowed() else ():
            args[place] = (args[place].view(torch.int32) & -8192).view(torch.float32)
        result = func(*args, **(kwargs or {}))
        return result * self.factor if func.overloadpacket is ATEN.convolution else result


def truncating(factor=1.0):
    def compiler(graph, example_inputs):
        def run(args):
            with Truncating(factor):
                return graph(*args)

        run._boxed_call = True
        return run

    return aot_autograd(fw_compiler=compiler)


@pytest.fixture
def has_tf32(monkeypatch):
    def probe(device, real=devices.multiplies_in_tf32):
        with Truncating():
            return real(device)

    monkeypatch.setattr(devices, "multiplies_in_tf32", probe)


@contextmanager
def users_precision(name):
    with float32_products(tf32=False):  # Only to put everything back.
        BACKENDS.cudnn.allow_tf32 = True
        torch.set_float32_matmul_precision(name)
        yield


def switches():
    def old(read):
        try:
            return read()
        except RuntimeError:
            return "mixed"

    cudnn, onednn = BACKENDS.cudnn, BACKENDS.mkldnn
    owners = BACKENDS, BACKENDS.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv
    olds = old(torch.get_float32_matmul_precision), old(lambda: cudnn.allow_tf32)
    return *olds, *(owner.fp32_precision for owner in owners)


def layers():
    torch.manual_seed(0)
    linear = (nn.Linear(12, 12, bias=False) for _ in range(3))
    return nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), *linear), torch.randn(3, 4, 12)


def test_truncation_that_adds_up_over_layers_passes_on_a_second_look(has_tf32):
    attempt = check(*layers(), dtype="tf32", mode="training", backend=truncating())
    assert attempt.status == "pass", attempt.failures
    output = finding(attempt, "output")
    assert output.second_look
    assert 2.5 * 2**-11 < output.error < output.resolution < 1e-2


def test_a_fault_of_two_percent_fails(has_tf32):
    assert check(*layers(), dtype="tf32", backend=truncating(1.02)).failing_keys == ["output"]


def test_a_device_without_tf32_skips():
    attempt = check(Model(plain), torch.randn(4, 24), dtype="tf32")
    assert attempt.status == "skipped"
    assert "cpu does not multiply in TF32" in attempt.message


@pytest.mark.parametrize(
    ("precision", "weights", "given", "dtype", "is_noted"),
    [
        ("high", torch.float32, None, "tf32", False),
        ("highest", torch.float32, None, "float32", False),
        ("high", torch.float32, "float32", "float32", True),
        ("high", torch.bfloat16, None, "bfloat16", True),
    ],
)
def test_a_check_follows_the_users_precision(has_tf32, precision, weights, given, dtype, is_noted):
    model, x = Model(plain).to(weights).eval(), torch.randn(4, 24)
    with users_precision(precision):
        result = api.check(model, x, dtype=given, device="cpu", backend="eager")
    assert (result.case.dtype, result.status) == (dtype, "pass")
    assert any("was not followed" in note for note in result.attempt.notes) == is_noted


def test_without_tf32_in_the_device_a_check_stays_in_float32():
    with users_precision("high"):
        result = api.check(torch.sin, torch.randn(4), device="cpu", backend="eager")
    assert (result.case.dtype, result.status) == ("float32", "pass")


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (BACKENDS.cuda.matmul, "allow_tf32", True),
        (BACKENDS.cudnn, "allow_tf32", False),
        (BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
        (BACKENDS.cudnn.conv, "fp32_precision", "ieee"),
        (BACKENDS, "fp32_precision", "tf32"),
    ],
    ids=["old_matmul", "old_cudnn", "new_matmul", "new_conv", "new_for_all"],
)
def test_both_sets_of_switches_agree_and_are_put_back(owner, name, value, tf32):
    with users_precision("highest"):
        setattr(owner, name, value)
        before = switches()
        with float32_products(tf32):
            inside = ("high", True, "tf32") if tf32 else ("highest", False, "ieee")
            assert switches() == (*inside[:2], "none", *inside[2:] * 5)
        assert switches() == before


def test_only_operands_that_a_tensor_core_would_cut_get_noise():
    torch.manual_seed(0)
    x, whole = torch.randn(16, 16), torch.randint(9, (16, 16)).float()

    def error(function, *operands):
        exact = function(*(operand.double() for operand in operands))
        with random_rounding(PRECISIONS["tf32"], seed=1):
            return float((function(*operands) - exact).norm() / exact.norm())

    heads = x[None, None]
    assert error(torch.mm, x, x) > 2**-11
    assert error(nn.functional.scaled_dot_product_attention, heads, heads.flip(2), heads) > 2**-11
    assert error(torch.mm, whole, whole) == 0
    assert error(torch.mm, x[:, :1], x[:1]) < 1e-6
    assert error(torch.mul, x, x) < 1e-6
