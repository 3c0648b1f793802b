"""Every sample file in the manual is put to the use that its page describes."""

import json
import re
import shlex

import pytest
import torch
import yaml

from pytest_e2e_accuracy import check
from pytest_e2e_accuracy.checker.hardware.troubles import is_out_of_memory
from pytest_e2e_accuracy.device_kinds import KINDS
from tests.docs.pages import examples
from tests.workflows.runner import INPUTS, WorkflowRun

BLOCK = "import torch\ndef Block(): return torch.nn.Linear(96, 8)\n"
# Output, or a list of names. tests/selection/test_manual.py reads the list in rules.md.
NOT_RUN = ("text",)


def python_with(text):
    return [example for example in examples("python") if text in example.text]


def test_no_sample_is_of_a_kind_that_nothing_here_runs():
    run = examples("sh", "toml", "csv", "ini", "yaml", *NOT_RUN)
    for text in ("def test_", "def build()", "def pytest_e2e_suites", "def build(case)"):
        run += python_with(text)
    run += python_with("def forward(input_") + python_with("assert_accurate(")
    run += python_with("DeviceKind(") + python_with("hand_over(")
    assert [str(example) for example in examples() if example not in run] == []


@pytest.mark.parametrize("example", python_with("def test_"), ids=str)
def test_a_users_own_test(example, reader):
    reader.write("test_mine.py", BLOCK + example.text)
    assert "1 passed" in reader.types("pytest test_mine.py --e2e-backend=eager --e2e-device=cpu")


@pytest.mark.thorough
def test_model_files_and_a_suite_made_of_the_hook_and_the_builder(reader):
    [hook], [builder] = python_with("def pytest_e2e_suites"), python_with("def build(case)")
    reader.write("conftest.py", hook.text)
    reader.write("zoo/builder.py", builder.text)
    reader.write("zoo.txt", re.search(r'case.model != "(\w+)"', builder.text)[1])
    reader.checks_one_case("pytest --e2e-suite=zoo")
    for example in python_with("def build()"):
        reader.write("sample.py", example.text)
        reader.checks_one_case("pytest --e2e-suite=sample.py")


def test_a_script(capsys):
    for example in python_with("assert_accurate("):
        exec(example.text, {})
        assert capsys.readouterr().out == "pass []\n"


def test_a_vendors_kind_of_device(monkeypatch):
    monkeypatch.setitem(KINDS, "acme", None)
    [example] = python_with("DeviceKind(")
    exec(example.text, {})
    assert is_out_of_memory(RuntimeError("error 7: ACME_FULL"))


def test_a_backend_that_hands_over_its_graphs():
    [example] = python_with("hand_over(")
    exec(example.text, names := {})
    result = check(torch.nn.Linear(4, 4), torch.randn(2, 4), backend=names["backend"], device="cpu")
    assert result.status == "pass"
    assert result.attempt.proof.graph_resolution < 1e-4


def test_the_graph_of_a_repro():
    [example] = python_with("def forward(input_")
    exec(example.text, names := {"torch": torch})
    [output] = names["forward"](torch.ones(1, 1, 6, 6)).values()
    assert output.shape == (1, 1, 3, 3)


@pytest.mark.parametrize("example", examples("toml", "csv"), ids=str)
def test_rules_and_baselines(example, reader):
    reader.write(name := f"sample.{example.language}", example.text)
    option = {"toml": "--e2e-rules", "csv": "--e2e-expected"}[example.language]
    reader.collects(f"pytest --e2e-suite=huggingface {option}={name}")


@pytest.mark.parametrize("example", examples("ini"), ids=str)
def test_ini_settings(example, reader):
    reader.write("pytest.ini", example.text)
    reader.checks_one_case("pytest --strict-config")


@pytest.mark.parametrize("example", examples("yaml"), ids=str)
def test_a_call_of_the_reusable_workflow(example, reader):
    [job] = yaml.safe_load(example.text)["jobs"].values()
    inputs = job["with"]
    assert inputs.keys() <= INPUTS.keys()
    assert json.loads(inputs["runs-on"])
    assert WorkflowRun(reader.folder, 1, None, **inputs).plan().outputs["parts"]
    arguments = shlex.join(inputs["arguments"].splitlines())
    reader.collects(f"pytest --e2e-suite=huggingface {arguments}")
