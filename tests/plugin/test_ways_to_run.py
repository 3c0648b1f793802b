"""Reruns, repeats, debugging, other plugins, other suites and the real compiler."""

import json
import math

import pytest

from tests.plugin.project import (
    BROKEN,
    GOOD,
    OUTPUTS,
    TRAINING,
    WRONG,
    WRONG_AT_FIRST,
    WRONG_KEYS,
    Project,
)


def rule(model, status):
    return f'[[rule]]\nexpect = "failure"\nmodel = "{model}"\nstatus = "{status}"\nreason = "old"\n'


@pytest.mark.thorough
def test_fail_on_flaky_with_workers_own_tests_and_other_plugins(tmp_path):
    project = Project(
        tmp_path, once=f"if attempt == 1: {BROKEN}", known=WRONG, slow="time.sleep(4)"
    )
    project.write("rules.toml", rule("known", "fail_accuracy"))
    project.write("test_own.py", "def test_own(request): assert request.config.option.dtype")
    project.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--dtype')")
    others = "--cov=. --timeout=3 --randomly-seed=5 --dtype=int8 -W error"
    others += " --reruns=2 --fail-on-flaky --e2e-rules=rules.toml"
    # Without -n, which is all that pytest-cov looks at.
    env = {"PYTEST_ADDOPTS": "", "PYTEST_XDIST_AUTO_NUM_WORKERS": "2"}
    result = project.run(*TRAINING, *OUTPUTS, *others.split(), "test_own.py", env=env)
    assert result.ret == 7
    result.stdout.fnmatch_lines(["note: --dtype=int8 belongs*", "2 workers*", "test_own.py *100%"])
    result.stdout.fnmatch_lines(["*red under --fail-on-flaky: *::once needed a rerun*"])
    assert project.junit() == [
        ("known", "skipped"),
        ("once", "failure"),
        ("slow", "passed"),
        ("test_own", "passed"),
    ]
    assert [len(project.builds(model)) for model in ("once", "known", "slow")] == [2, 1, 1]


def test_exitfirst_takes_the_longest_case_first_however_the_items_are_ordered(tmp_path):
    project = Project(tmp_path, a=GOOD, b=WRONG, c=GOOD)
    project.write("conftest.py", "def pytest_collection_modifyitems(items): items.reverse()")
    damaged = {"a": math.inf, "b": 500.0, "c": math.nan}
    seconds = {f"models_float32_training::{m} cpu auto aot_eager": s for m, s in damaged.items()}
    project.write(".pytest_cache/v/e2e-accuracy/seconds", json.dumps(seconds))
    project.write(".pytest_cache/v/e2e-accuracy/peaks", '{"cut sho')
    result = project.run(*TRAINING, *OUTPUTS, "-x", "-n1", env={"TORCH_LOGS": "graph_code"})
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert list(project.cases()) == ["b"]
    assert not project.builds("c")
    result.stdout.fnmatch_lines(["*Captured end of the log*", "*TRACED GRAPH*"])


def test_watching_a_strict_run_without_xdist_or_the_cache(tmp_path):
    project = Project(tmp_path, fixed="print('hello from the child')")
    project.write("expected.csv", "name,accuracy,graph_breaks\nfixed,fail_accuracy,0\n")
    args = "-s -p no:xdist -p no:cacheprovider -W error --reruns=2 --e2e-strict"
    args += " --e2e-expected=expected.csv"
    result = project.run(*TRAINING, *OUTPUTS, *args.split(), env={"TORCH_LOGS": "graph_code"})
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*hello from the child*", "newly passing, which is red*"])
    assert len(project.builds("fixed")) == 1
    assert project.junit() == [("fixed", "failure")]
    [log] = tmp_path.glob("e2e-artifacts/*/fixed/attempt-1/log.txt")
    assert "TRACED GRAPH" in log.read_text()


@pytest.mark.thorough
def test_repeats_pair_their_seeds_and_are_not_rerun(tmp_path):
    project = Project(tmp_path, racy=WRONG_AT_FIRST, seeded="wrong = torch.initial_seed() == 8")
    result = project.run(*TRAINING, *OUTPUTS, "--e2e-repeat=4", "--e2e-seed=7", "--reruns=1")
    result.assert_outcomes(failed=2)
    racy, seeded = (project.cases()[model] for model in ("racy", "seeded"))
    assert [(a["seed"], a["status"] == "pass") for a in seeded["attempts"]] == [
        (7, True),
        (7, True),
        (8, False),
        (8, False),
    ]
    assert [a["status"] == "pass" for a in racy["attempts"]] == [False, True, True, True]
    assert "--e2e-seed=8" in seeded["reproduce"]


def test_a_run_that_compared_nothing_is_red(tmp_path):
    project = Project(tmp_path, hangs="time.sleep(600)")
    project.write("rules.toml", rule("hangs", "timeout"))
    result = project.run(*TRAINING, "--e2e-timeout=2", "--e2e-rules=rules.toml", "-s")
    result.assert_outcomes(xfailed=1)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*nothing was checked*"])
    result.stdout.no_fnmatch_line("*workers*")


@pytest.mark.thorough
def test_pdb_stops_where_the_tensors_are(tmp_path):
    project = Project(tmp_path, broken=BROKEN, wrong=WRONG)
    ratio = "(compiled['first.bias.grad'] / eager['first.bias.grad']).mean().item()"
    commands = f"p 'local', log.name\nc\np 'ratio', round({ratio}, 3), type(module).__name__\nc\n"
    result = project.run(*TRAINING, "--pdb", stdin=commands)
    result.stdout.fnmatch_lines(["*('local', 'broken')", "*('ratio', 2.0, 'Model')"])
    result.assert_outcomes(failed=2)


def test_a_suite_from_the_hook_and_a_backend_in_the_working_folder(tmp_path):
    project = Project(tmp_path, good=GOOD)
    project.write(
        "conftest.py",
        """
        from pathlib import Path
        from pytest_e2e_accuracy.selection.suites import Suite

        def pytest_e2e_suites():
            return [Suite("zoo", builder="zoo", model_list=Path("zoo.txt"))]
        """,
    )
    project.write("zoo.txt", "good\nabsent\n")
    project.write(
        "zoo.py",
        """
        from models import good
        from pytest_e2e_accuracy.suites.workload import UnknownModelError, Workload

        def build(case):
            if case.model != "good":
                raise UnknownModelError(case.model)
            return Workload(*good.build())

        def doubling(graph, inputs):
            return lambda *args: [2 * output for output in graph(*args)]
        """,
    )
    project.run("--e2e-suite=zoo", "--e2e-backend=zoo:doubling", "-m", "inference", *OUTPUTS)
    assert {case["id"]: case["status"] for case in project.json()["cases"]} == {
        "zoo_float32_inference::good": "fail_accuracy",
        "zoo_float32_inference::absent": "model_fail_to_load",
    }


def test_an_unknown_backend_stops_the_run_before_any_case(tmp_path):
    project = Project(tmp_path, good=GOOD)
    result = project.run("--e2e-suite=models", "--e2e-backend=inductr")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["ERROR: *inductr*inductor*"])
    assert not project.builds("good")


@pytest.mark.thorough
def test_inductor_and_a_damaged_kernel_cache(tmp_path):
    damage = "for library in Path('cache').rglob('*.so'): library.write_bytes(b'cut short')"
    project = Project(tmp_path, good=GOOD, wrong=WRONG, x_finds_damage=damage)
    args = "--e2e-mode=training --e2e-device=cpu --e2e-option=cpp.simdlen=1 --e2e-cache-dir=cache"
    result = project.run("--e2e-suite=models", *args.split(), *OUTPUTS, "-n1")
    result.assert_outcomes(passed=2, failed=1)
    [attempt] = project.cases()["x_finds_damage"]["attempts"]
    assert "with an empty cache" in attempt["notes"][-1]
    assert set(project.cases()["wrong"]["failing_keys"]) == WRONG_KEYS
    code = "".join(path.read_text() for path in tmp_path.glob("e2e-artifacts/*/wrong/**/*.py"))
    assert "std::tanh" in code  # The option took effect: there is no vector code.
    assert list(tmp_path.glob("cache/**/*.so"))
