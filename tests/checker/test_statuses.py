"""Each status says whose fault it is, and nothing unchecked is a pass."""

import itertools
from functools import partial

import pytest
import torch

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.attempt import check_case
from pytest_e2e_accuracy.checker.compile import backends
from pytest_e2e_accuracy.checker.compile.arguments import compilation_of
from pytest_e2e_accuracy.checker.hardware import devices
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.supervision import Supervision
from tests.checker.support import Model, check, plain


def test_an_eager_error_is_not_blamed_on_the_compiler():
    attempt = check(Model(plain), torch.randn(8, 5))
    assert (attempt.status, attempt.phase) == ("eager_fail_to_run", "eager")
    assert "support.py" in attempt.traceback
    assert "entry.py" not in attempt.traceback


@pytest.mark.parametrize(
    ("error", "status"),
    [(ValueError("no lowering"), "fail_to_run"), (torch.OutOfMemoryError("no lowering"), "OOM")],
)
def test_an_error_of_the_backend(error, status):
    def backend(graph, example_inputs):
        def run(*args):
            raise error

        return run

    attempt = check(Model(plain), torch.randn(8, 24), backend=backend)
    assert (attempt.status, attempt.phase) == (status, "compiled")
    assert "no lowering" in attempt.message


def test_a_suppressed_compiler_error_still_fails():
    def backend(graph, example_inputs):
        raise ValueError("no lowering")

    with torch._dynamo.config.patch(suppress_errors=True):
        assert check(Model(plain), torch.randn(8, 24), backend=backend).status == "fail_to_run"


def test_no_graph_is_not_compiled():
    assert check(Model(torch.compiler.disable(plain)), torch.randn(8, 24)).status == "not_compiled"


def test_graph_breaks_are_counted():
    def broken(model, x):
        x = model.linear(x)
        torch._dynamo.graph_break()
        return x.sin()

    counts = check(Model(broken), torch.randn(8, 24)).compilation
    assert counts["graphs"] == 2
    assert counts["graph_breaks"] > 0


@pytest.mark.parametrize(("drift", "status"), [(0.1, "eager_two_runs_differ"), (1e-8, "pass")])
def test_eager_must_repeat_itself_within_rounding(drift, status):
    counter = itertools.count()
    offset = torch.compiler.disable(lambda: torch.full((24,), drift * next(counter)))
    model = Model(lambda m, x: m.linear(x) + offset())
    assert check(model, torch.randn(8, 24)).status == status


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda m, x: (m.linear(x), x.log()), "reference is not finite: output.1"),
        (lambda m, x: (m.linear(x), None)[1], "nothing that can be checked"),
        (lambda m, x: (m.linear(x) + 1e9) - 1e9, "1 of 1 keys could not be checked"),
    ],
)
def test_what_cannot_be_judged_is_inconclusive(function, cause):
    attempt = check(Model(function, constant=torch.ones(3)), torch.randn(8, 24))
    assert attempt.status == "inconclusive"
    assert cause in attempt.message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no function build()"),
        ("def build(): return 1, 2", "must return (module, inputs), not (int, int)"),
        ("import torch\ndef build(): return torch.nn.Tanh(), 2", "must be a tuple or a dict"),
        ("import not_a_module", "ModuleNotFoundError"),
    ],
)
def test_a_bad_model_file(tmp_path, text, cause):
    (tmp_path / "random.py").write_text(text)
    builder = "pytest_e2e_accuracy.suites.python_file"
    case = Case("suite", "random", source=str(tmp_path), builder=builder, device="cpu")
    attempt = check_case(case, Supervision())
    assert attempt.status == "model_fail_to_load"
    assert cause in attempt.message


@pytest.mark.parametrize(
    ("resolve", "name", "hint"),
    [
        (backends.resolve_backend, "inductr", "did you mean 'inductor'"),
        (backends.resolve_backend, "os:nothing", "cannot load the backend"),
        (backends.resolve_backend, "os:sep", "not callable"),
        (partial(compilation_of, "inductor"), ["max_autotun=1"], "did you mean 'max_autotune'"),
        (partial(compilation_of, "inductor"), ["max_autotune=off"], "takes True or False"),
        (partial(compilation_of, "inductor"), ["max_autotune"], "KEY=VALUE"),
        (backends.import_modules, ["not_a_module"], "cannot import"),
        (devices.resolve_device, "cdua", "did you mean 'cuda'"),
        (devices.resolve_device, "cuda:99", "is missing"),
    ],
)
def test_a_bad_name_gets_its_cause(resolve, name, hint):
    with pytest.raises(InputError, match=hint):
        resolve(name)
