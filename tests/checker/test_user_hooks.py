"""What a model's file does between calls, and the Python state that it names."""

import pytest
import torch
from torch import nn

from pytest_e2e_accuracy import Workload, check
from tests.checker.support import Model, plain
from tests.plugin.project import Project

COUNTS = {"rows": 0}


def checked(function, backend="aot_eager", dtype="float32", variant="", **hooks):
    workload = Workload(Model(function), (torch.randn(4, 24),), **hooks)
    return check(workload, backend=backend, dtype=dtype, variant=variant, device="cpu")


def new_layer(module, call):
    module.linear = nn.Linear(24, 24)


def keeping_its_first_weights(graph, example_inputs):
    first = {}
    return lambda *args: graph(
        *(first.setdefault(n, a) if isinstance(a, nn.Parameter) else a for n, a in enumerate(args))
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "amp_fp16"])
def test_a_layer_made_between_calls_is_the_same_in_each_run(dtype):
    sound = checked(plain, dtype=dtype, between_calls=new_layer)
    assert (sound.status, sound.attempt.unchecked_keys) == ("pass", []), sound
    assert checked(plain, keeping_its_first_weights, dtype)
    stale = checked(plain, keeping_its_first_weights, dtype, between_calls=new_layer)
    assert {failure.call for failure in stale.attempt.failures} == {2}


@pytest.mark.parametrize(
    "hook",
    [
        lambda module, call: module.linear.reset_parameters(),
        lambda module, call: setattr(module.linear.weight, "data", torch.randn(24, 24) / 5),
    ],
)
def test_so_are_numbers_drawn_into_its_weights(hook):
    sound = checked(plain, dtype="bfloat16", between_calls=hook)
    assert (sound.status, sound.attempt.unchecked_keys) == ("pass", []), sound


def test_a_global_dict_is_set_back_so_that_a_lost_assignment_shows():
    state = {"sum": torch.zeros(24), "last": 0}

    def noting(loses, model, x):
        state["sum"] = state["sum"] + x.detach().sum(0)
        if not (loses and torch.compiler.is_compiling()):
            state["last"] = len(x)
        return plain(model, x)

    assert checked(lambda m, x: noting(False, m, x), python_state=lambda module: state)
    state["last"] = 0
    lost = checked(lambda m, x: noting(True, m, x), python_state=lambda module: state)
    assert lost.failing_keys == ["state.last"]


def test_state_that_the_runs_share_is_compared_by_what_each_call_adds():
    def counting(model, x):
        COUNTS["rows"] += len(x)
        return plain(model, x)

    def counting_again(graph, example_inputs):
        return lambda *args: (COUNTS.update(rows=COUNTS["rows"] + 1), graph(*args))[1]

    def state(module):
        return dict(COUNTS)

    assert "state.rows" in [f.key for f in checked(counting, python_state=state).findings]
    assert checked(counting, python_state=state)
    assert checked(plain, counting_again, python_state=state).failing_keys == ["state.rows"]


@pytest.mark.parametrize(("state", "cause"), [([1], "not list"), ({"log": []}, "a list for 'log'")])
def test_state_that_cannot_be_compared_is_refused(state, cause):
    assert cause in checked(plain, python_state=lambda module: state).attempt.message


def test_a_variant_that_cannot_follow_them_says_so():
    result = checked(plain, variant="ddp", between_calls=new_layer)
    assert result.status == "skipped"


def test_a_file_defines_them_by_name(tmp_path):
    project = Project(tmp_path)
    project.write(
        "own.py",
        """
        import torch

        def build():
            return torch.nn.Linear(3, 2), (torch.randn(4, 3),)

        def between_calls(module, call):
            module.bias.requires_grad_(False).add_(call)

        def python_state(module):
            return {"bias": module.bias}
        """,
    )
    project.run("--e2e-suite=own.py", "--e2e-backend=eager", "--e2e-json=out.json", "-k", "train")
    [attempt] = project.cases()["own"]["attempts"]
    assert attempt["status"] == "pass", attempt["message"]
    assert {"bias", "state.bias"} < {key["key"] for key in attempt["keys"]}
