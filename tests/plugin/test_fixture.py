"""The fixture in a user's own tests, and its results in the reports."""

import shlex
import xml.etree.ElementTree as ET

import pytest

from pytest_e2e_accuracy.reports.json_file import read_run
from tests.plugin.project import GOOD, OUTPUTS, QUICK, TRAINING, WRONG, WRONG_KEYS, Project

TESTS = """
import pytest
import torch
from models.wrong import Model

def test_good(e2e_accuracy):
    module = Model(wrong=False)
    [attempt] = e2e_accuracy(module=module, inputs=(torch.randn(3, 7),), dtype="bfloat16", seed=3)
    assert (attempt.status, attempt.seed, attempt.failing_keys) == ("pass", 3, [])
    assert "first.weight.grad" in [finding.key for finding in attempt.findings]
    assert module.first.weight.grad is None
    assert module.first.weight.dtype == torch.float32

def test_twice(e2e_accuracy):
    for _ in range(2):
        backend, arguments = lambda graph, inputs: graph, {"fullgraph": True}
        e2e_accuracy(torch.sin, torch.randn(3, 7), backend=backend, compile=arguments)

def test_only_the_gradients_are_wrong(e2e_accuracy):
    e2e_accuracy(Model(wrong=True).eval(), {"x": torch.randn(3, 7)})

def test_wrong(e2e_accuracy):
    e2e_accuracy(Model(wrong=True), (torch.randn(3, 7),))

@pytest.mark.xfail(reason="known")
def test_known(e2e_accuracy):
    e2e_accuracy(Model(wrong=True), (torch.randn(3, 7),))

def test_inapplicable(e2e_accuracy):
    e2e_accuracy(Model(wrong=True), (torch.randn(3, 7),), variant="export")
"""


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_its_results_reach_each_report_without_a_suite(tmp_path, workers):
    project = Project(tmp_path, wrong=WRONG)
    project.write("test_own.py", TESTS)
    options = (*QUICK[1:], *OUTPUTS, "--e2e-html=out.html", "--e2e-meta=job=7", "-opythonpath=.")
    result = project.run(*options, "--e2e-end-to-end-only", workers)
    result.assert_outcomes(passed=3, failed=1, xfailed=1, skipped=1)
    result.stdout.fnmatch_lines(
        ["*_ test_wrong _*", "Model float32 training on cpu: fail_accuracy*", "*first.weight.grad*"]
    )

    run = read_run(tmp_path / "out.json")
    assert {r.case.model.replace("test_own.py::test_", ""): r.outcome for r in run.results} == {
        "Model in good": "passed",
        "sin in twice": "passed",
        "sin 2 in twice": "passed",
        "Model in only_the_gradients_are_wrong": "passed",
        "Model in wrong": "failed",
        "Model in known": "expected_failure",
        "Model in inapplicable": "skipped",
    }
    assert (run.environment["meta"], bool(run.environment["torch"])) == ({"job": "7"}, True)
    assert "test_wrong" in (tmp_path / "out.html").read_text()
    properties = ET.parse(tmp_path / "out.xml").iterfind(
        ".//testcase[@name='test_wrong']//property"
    )
    assert {p.get("value") for p in properties if p.get("name") == "failing_key"} == WRONG_KEYS

    command = project.cases()["sin in test_own.py::test_twice"]["reproduce"]
    assert shlex.split(command) == [
        *("pytest", "--e2e-dtype=float32", "--e2e-mode=training", "--e2e-device=cpu"),
        *("--e2e-end-to-end-only", "test_own.py::test_twice"),
    ]


@pytest.mark.thorough
def test_they_stand_beside_a_suites_and_do_not_stop_a_resume(tmp_path):
    project = Project(tmp_path, wrong=GOOD)
    project.write("test_own.py", TESTS)
    options = (*TRAINING, *OUTPUTS, "-opythonpath=.", "-n0", "--e2e-resume")
    for _ in range(2):
        assert project.run(*options, "test_own.py::test_good").ret == 0
        assert list(project.cases()) == ["wrong", "Model in test_own.py::test_good"]
    assert len(project.builds("wrong")) == 1


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_file_that_would_get_no_result_is_a_usage_error(tmp_path, workers):
    project = Project(tmp_path)
    project.write("test_own.py", "def test_other(): pass")
    project.write("out.json", "last night's")
    result = project.run("--e2e-json=out.json", workers)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "--e2e-json does nothing without --e2e-suite" in f"{result.stdout}{result.stderr}"
    assert (tmp_path / "out.json").read_text() == "last night's"


@pytest.mark.parametrize(
    ("options", "backend"), [((), "eager"), (("--e2e-backend=inductor",), "inductor")]
)
def test_a_compiled_model_keeps_its_backend_unless_the_run_names_one(tmp_path, options, backend):
    project = Project(tmp_path)
    project.write(
        "test_own.py",
        "import torch\n"
        "def test_it(e2e_accuracy):\n"
        "    e2e_accuracy(torch.compile(lambda x: x.T, backend='eager'), torch.randn(3, 7))\n",
    )
    project.run("test_own.py", "--e2e-json=out.json", *options)
    assert [result.case.backend for result in read_run(tmp_path / "out.json").results] == [backend]
