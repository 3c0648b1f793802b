"""Models in more than one dtype, and float8 that no dtype may cast."""

import pytest
import torch
import transformers
from torch import nn

from pytest_e2e_accuracy import Workload, api
from pytest_e2e_accuracy.selection.matrix import parse_dtypes
from tests.checker.support import Model, check, corrupting, finding, plain

FLOAT8 = torch.float8_e4m3fn


class Mixed(nn.Module):
    """The first output never leaves float32. The second does, and comes back."""

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Linear(24, 24), nn.Linear(24, 24).bfloat16()
        self.norm = nn.LayerNorm(24)

    def forward(self, x, half):
        return self.fine(x), self.norm(self.coarse(half).float())


def mixed_inputs():
    return torch.randn(8, 24), torch.randn(8, 24).bfloat16()


def recording(seen):
    def backend(graph, inputs):
        def run(*args):
            seen.append([value.detach().clone() for value in args])
            return graph(*args)

        return run

    return backend


def test_a_mixed_model_is_checked_as_built_and_each_key_has_its_own_precision():
    result = api.check(Mixed(), mixed_inputs(), device="cpu")
    assert (result.case.dtype, result.status) == ("as_built", "pass"), result
    for key in ("output.0", "fine.weight.grad", "input.0.grad"):
        assert finding(result, key).resolution < 1e-5
    for key in ("output.1", "norm.weight.grad", "coarse.weight.grad"):
        assert 9e-3 < finding(result, key).resolution < 5e-2
        assert not finding(result, key).second_look


def test_a_float32_key_is_not_excused_by_the_models_bfloat16():
    rounding = corrupting(lambda value: value.bfloat16().float())
    attempt = check(Mixed(), *mixed_inputs(), dtype="as_built", backend=rounding)
    assert attempt.failing_keys == ["output.0"]


def test_as_built_follows_a_models_own_autocast():
    def inner_autocast(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model.linear(x).float()

    attempt = check(Model(inner_autocast), torch.randn(8, 24), dtype="as_built", mode="training")
    assert attempt.status == "pass"
    assert finding(attempt, "output").resolution > 9e-3


def test_hooks_between_calls_leave_each_dtype_alone():
    def shift(model, number):
        model.fine.bias.add_(torch.randn(24))
        model.coarse.bias.add_(torch.randn(24))

    workload = Workload(Mixed(), mixed_inputs(), between_calls=shift)
    result = api.check(workload, device="cpu", backend="aot_eager")
    assert result.status == "pass", result
    assert finding(result, "output.0").eager_error < 1e-6


def test_a_cast_that_flattens_says_so_even_if_the_model_then_fails():
    attempt = check(Mixed(), *mixed_inputs(), dtype="bfloat16")
    assert any("float32 and bfloat16" in note and "as_built" in note for note in attempt.notes)
    assert not check(Model(plain), torch.randn(8, 24), dtype="bfloat16").notes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "as_built"])
def test_no_dtype_casts_float8(dtype):
    def build():
        table = torch.randn(24, 24).to(FLOAT8)
        return Model(lambda m, x, y: m.linear(x + y.to(x.dtype)) @ m.table.to(x.dtype), table=table)

    def misreads_float8(graph, inputs):
        def misread(value):
            return value.view(torch.float8_e4m3fnuz) if value.dtype == FLOAT8 else value

        return lambda *args: graph(*map(misread, args))

    inputs, seen = (torch.randn(8, 24), torch.randn(8, 24).to(FLOAT8)), []
    sound = check(build(), *inputs, dtype=dtype, mode="training", backend=recording(seen))
    assert sound.status == "pass", sound.message
    assert [value.dtype for value in seen[0]].count(FLOAT8) == 2
    assert check(build(), *inputs, dtype=dtype, backend=misreads_float8).failing_keys == ["output"]


def test_a_float8_output_is_judged_by_value_and_by_dtype():
    model, x = Model(lambda m, x: m.linear(x).to(FLOAT8)), torch.randn(8, 24)
    assert check(model, x, backend="aot_eager").status == "pass"
    doubled = corrupting(lambda value: (value.float() * 2).to(FLOAT8))
    assert check(model, x, backend=doubled).failing_keys == ["output"]
    assert (
        "dtype" in finding(check(model, x, backend=corrupting(torch.Tensor.float)), "output").note
    )


@pytest.mark.parametrize(("dtype", "kept"), [("float16", 1), ("bfloat16", 0)])
def test_what_transformers_keeps_in_float32_stays_so(dtype, kept):
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=40, num_layers=1, num_heads=2
    )
    model, ids, seen = transformers.T5EncoderModel(config), torch.randint(50, (2, 9)), []
    attempt = check(model, ids, dtype=dtype, backend=recording(seen))
    assert attempt.status == "pass", attempt.message
    assert [value.shape for value in seen[0] if value.dtype == torch.float32] == [(16, 40)] * kept


def test_a_cast_that_flattens_says_so_though_some_weights_are_kept():
    model = Mixed()
    model._keep_in_fp32_modules = ["norm"]
    flattened, kept = check(model, *mixed_inputs(), dtype="float16").notes[:2]
    assert "were in float32 and bfloat16, and were cast" in flattened
    assert "stay in float32" in kept


def test_all_keeps_its_five_dtypes():
    assert len(parse_dtypes("all")) == 5
    assert parse_dtypes("all, As_Built, TF32") == [*parse_dtypes("all"), "as_built", "tf32"]


def test_a_check_says_that_it_did_not_follow_the_matmul_precision():
    torch.set_float32_matmul_precision("high")
    try:
        attempt = check(Model(plain), torch.randn(8, 24))
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert any("matmul precision was not followed" in note for note in attempt.notes)
