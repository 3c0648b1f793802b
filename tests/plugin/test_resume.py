"""A resumed run keeps only the results that today's code has earned."""

import json
import shutil
import time
from dataclasses import replace

import pytest

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.plugin.worker.fingerprints import DATA, MODEL, Fingerprints
from pytest_e2e_accuracy.reports.json_file import read_run
from pytest_e2e_accuracy.result import Attempt, Status
from tests.plugin.project import GOOD, WRONG, Project

RESUME = (
    *("--e2e-suite=models", "--e2e-backend=mine:compile", "--e2e-device=cpu", "-n0"),
    *("--e2e-mode=training", "--e2e-json=out.json", "--e2e-resume"),
)
BACKEND = """
    def compile(graph, inputs):
        from lowering import FACTOR

        return lambda *args: [FACTOR * output for output in graph(*args)]
"""


@pytest.fixture(scope="module")
def green(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("green"), a=GOOD, b="from _flag import wrong")
    project.write("models/_flag.py", "wrong = False")
    project.write("mine.py", BACKEND)
    project.write("lowering.py", "FACTOR = 1")
    assert project.run(*RESUME, "--e2e-meta=commit=old").ret == 0
    return project


@pytest.fixture
def moved(green, tmp_path):
    shutil.copytree(green.path, tmp_path, dirs_exist_ok=True)
    return Project(tmp_path)


def statuses(project):
    return [case["status"] for case in project.cases().values()]


def test_only_changed_cases_run_again_and_the_others_keep_their_labels(moved):
    moved.write("models/_flag.py", "wrong = True")
    result = moved.run(*RESUME, "--e2e-meta=commit=new", "-n1")
    result.stdout.fnmatch_lines(["resuming: 1 case must run again, as *changes in _flag: *::b"])
    assert (result.ret, statuses(moved)) == (1, ["pass", "fail_accuracy"])
    run = read_run(moved.path / "out.json")
    assert [run.environment_of(id_)["meta"]["commit"] for id_ in run.selected] == ["old", "new"]


def test_a_weaker_check_does_not_go_on_with_a_full_one(moved):
    data = moved.json()
    for case in data["cases"]:  # As in a file from before there was such a setting.
        del case["end_to_end_only"]
    moved.write("out.json", json.dumps(data))
    result = moved.run(*RESUME, "-oe2e_end_to_end_only=true")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*other settings: end_to_end_only was False, and is True"])


def test_a_change_in_what_the_backend_imports(moved):
    moved.write("lowering.py", "FACTOR = 1.5")
    assert (moved.run(*RESUME).ret, statuses(moved)) == (1, ["fail_accuracy"] * 2)


def test_another_folder_of_the_same_name(moved):
    (moved.path / "other").mkdir()
    Project(moved.path / "other", a=WRONG, b=WRONG)
    result = moved.run(*RESUME, "--e2e-suite=other/models")
    assert (result.ret, statuses(moved)) == (1, ["fail_accuracy"] * 2)


def test_a_result_that_does_not_tell_its_code_runs_again(moved):
    data = moved.json()
    del data["cases"][0]["attempts"][0]["code"]
    moved.write("out.json", json.dumps(data))
    result = moved.run(*RESUME)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["resuming: 1 case *does not tell which code ran: *::a"])


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("models/net.py", [MODEL]),
        ("models/weights.pt", [DATA]),
        ("pack/passes/fuse.py", ["pack"]),
        ("pack/kernels.so", ["pack"]),
        ("pack/_vendor/vendored.py", ["pack"]),
        ("space/part.py", ["space.part"]),
        ("src/hidden.py", ["./../src/hidden.py"]),
        ("models/other.py", []),
        ("models/rules.toml", []),
        ("models/out.json", []),
    ],
)
def test_what_counts_as_a_change_in_a_copy_of_the_checkout(tmp_path, file, keys):
    (tmp_path / "old").mkdir()
    project = Project(tmp_path / "old", net=GOOD)
    loaded = {"pack": "pack/__init__.py", "space.part": "space/part.py", "hidden": "src/hidden.py"}
    loaded["vendored"] = "pack/_vendor/vendored.py"
    for name in (*loaded.values(), "models/weights.pt"):
        project.write(name, "")
    case = Case("models", "net", source=str(project.path / "models"))
    attempt = Attempt(Status.PASS, code={k: str(project.path / v) for k, v in loaded.items()})
    recorded = Fingerprints(project.path).of(case, attempt)
    del recorded["torch"]

    copy = Project(shutil.copytree(project.path, tmp_path / "new"))
    copy.write(file, '{"format": 1}' if file.endswith(".json") else "changed")
    case = replace(case, source=str(copy.path / "models"))
    assert list(Fingerprints(copy.path).changed(case, recorded)) == keys


def test_code_that_was_edited_while_it_ran_vouches_for_nothing(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time", lambda: 0.0)
        during = Fingerprints(tmp_path)
    Project(tmp_path, net=GOOD)
    case = Case("models", "net", source=str(tmp_path / "models"))
    recorded = during.of(case, Attempt(Status.CRASH))
    assert MODEL in Fingerprints(tmp_path).changed(case, recorded)
