"""A vendor's operator that has no float64 costs the reference only its own precision."""

import pytest
import torch

from tests.checker.support import Model, check, corrupting, plain


@torch.library.custom_op("e2e_tests::squared", mutates_args=())
def squared(x: torch.Tensor) -> torch.Tensor:
    assert x.dtype != torch.float64, "not implemented for Double"
    return x * x


squared.register_fake(torch.empty_like)
squared.register_autograd(
    lambda ctx, gradient: 2 * gradient * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("e2e_tests::square_into", mutates_args=("out",))
def square_into(x: torch.Tensor, out: torch.Tensor) -> None:
    if x.dtype != torch.bfloat16:
        raise TypeError("only bfloat16")
    torch.mul(x, x, out=out)


def with_squared(model, x):
    return squared(plain(model, x)).sin()


def with_square_into(model, x):
    square_into(hidden := plain(model, x), out := torch.empty_like(hidden))
    return out.sin()


@pytest.mark.parametrize(
    ("function", "dtype", "mode", "width", "note"),
    [
        (with_squared, "float32", "training", 24, "e2e_tests.squared has no float64*in float32."),
        (with_squared, "bfloat16", "training", 512, "e2e_tests.squared has no float64*in float32."),
        (with_square_into, "bfloat16", "inference", 24, "e2e_tests.square_into has*in bfloat16."),
    ],
)
def test_it_gets_a_verdict_and_a_note(function, dtype, mode, width, note):
    model, x = Model(function, width=width), torch.randn(8, width)
    settings = {"dtype": dtype, "mode": mode}
    backend = "inductor" if dtype == "float32" else "aot_eager"
    sound = check(model, x, backend=backend, **settings)
    assert (sound.status, sound.unchecked_keys) == ("pass", [])
    pytest.LineMatcher([*sound.notes]).fnmatch_lines([note])
    factor = 1.0001 if dtype == "float32" else 1.05
    wrong = check(model, x, backend=corrupting(lambda y: y * factor), **settings)
    assert "output" in wrong.failing_keys
    assert all(finding.second_look for finding in wrong.failures)
