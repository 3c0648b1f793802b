"""Signals, and going on afterwards."""

import json
import os
import signal
import xml.etree.ElementTree as ET
from dataclasses import replace

import psutil
import pytest

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.client.second_tries import attempt_of
from pytest_e2e_accuracy.isolation.job import Circumstances, Ending
from pytest_e2e_accuracy.result import Outcome, Result
from tests.plugin.project import GOOD, OUTPUTS, TRAINING, WRONG, Project, finish, is_alive, wait_for

HANGS_AT_FIRST = "if attempt == 1: time.sleep(600)"
CSV = "csv/models/float32/inductor_models_float32_training_cpu_accuracy.csv"
HANGS_UP = """
    import signal

    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Our own run may be under nohup.

    def pytest_xdist_newgateway():
        signal.raise_signal(signal.SIGHUP)
"""


def stop_during_the_last_case(folder, stop):
    project = Project(folder, a=WRONG, b=GOOD, c=HANGS_AT_FIRST)
    project.write("out.xml", "<testsuite name='of an earlier run'/>")
    project.write(CSV, "of an earlier run")
    process = project.start(*TRAINING, *OUTPUTS, "--e2e-csv=csv", "-n1")
    try:
        wait_for(lambda: project.builds("c") or process.poll() is not None)
        family = psutil.Process(process.pid).children(recursive=True)
        stop(process.pid)
    finally:
        result = finish(process)
    wait_for(lambda: not any(map(is_alive, family)), seconds=60)
    assert {model: case["status"] for model, case in project.cases().items()} == {
        "a": "fail_accuracy",
        "b": "pass",
    }
    assert len(project.json()["selected"]) == 3
    return project, result


@pytest.mark.parametrize(
    "stop",
    [lambda pid: os.killpg(pid, signal.SIGINT), lambda pid: os.kill(pid, signal.SIGTERM)],
    ids=["ctrl-c", "sigterm"],
)
def test_an_interrupted_run_reports_what_had_finished(tmp_path, stop):
    project, result = stop_during_the_last_case(tmp_path, stop)
    assert result.ret == pytest.ExitCode.INTERRUPTED
    assert project.junit() == [("a", "failure"), ("b", "passed"), ("c", "error")]
    assert next(ET.parse(tmp_path / "out.xml").iter("error")).get("type") == "lost"
    assert "fail_accuracy" in (tmp_path / CSV).read_text()
    assert not result.errlines


def test_a_run_stopped_during_its_probe_leaves_every_case_lost(tmp_path):
    project = Project(tmp_path, a=GOOD)
    project.write("out.xml", "<testsuite><testcase name='of an earlier run'/></testsuite>")
    with project.start(*TRAINING, *OUTPUTS, env={"PYTHONUNBUFFERED": "1"}) as process:
        assert "test session starts" in process.stdout.readline()
        process.terminate()
        assert finish(process).ret == pytest.ExitCode.INTERRUPTED
    assert project.junit() == [("a", "error")]
    assert project.json()["selected"] == ["models_float32_training::a"]


def test_a_hang_up_while_the_workers_start_leaves_every_case_lost(tmp_path):
    project = Project(tmp_path, a=GOOD)
    project.write("out.xml", "<testsuite><testcase name='of an earlier run'/></testsuite>")
    project.write("conftest.py", HANGS_UP)
    assert project.run(*TRAINING, *OUTPUTS).ret == pytest.ExitCode.INTERRUPTED
    assert project.junit() == [("a", "error")]


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    project, _ = stop_during_the_last_case(folder, lambda pid: os.kill(pid, signal.SIGKILL))
    assert not (folder / "out.xml").exists()
    assert not (folder / CSV).exists()
    return project


def resume(project, name, *args, edit=lambda data: None):
    data = project.json()
    edit(data)
    project.write(name, saved := json.dumps(data))
    result = project.run(*TRAINING, "--e2e-resume", f"--e2e-json={name}", *args)
    if result.ret == pytest.ExitCode.USAGE_ERROR:
        assert (project.path / name).read_text() == saved
    return result


def test_resume_runs_only_the_rest_and_keeps_the_earlier_failure_red(killed):
    def add_a_victim_of_a_full_disk(data):
        case = replace(Case.from_json(data["cases"][0]), model="d")
        attempt = attempt_of(case, Ending(error="No space left on device"), Circumstances())
        data["cases"].append(Result(case, (attempt,), Outcome.FAILED).to_json())

    Project(killed.path, d=GOOD)
    result = resume(killed, "resumed.json", "--junitxml=out.xml", edit=add_a_victim_of_a_full_disk)
    result.assert_outcomes(passed=2)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert [len(killed.builds(model)) for model in "abcd"] == [1, 1, 2, 1]
    assert killed.junit() == [("a", "failure"), *((model, "passed") for model in "bcd")]
    assert list(killed.cases("resumed.json")) == list("abcd")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--e2e-seed=1", "seed was 0, and is 1"),
        ("--e2e-tolerance=2", "tolerance was 1.0, and is 2.0"),
        ("--e2e-repeat=2", "repeat was None, and is 2"),
        ("--e2e-size=tiny", "size was 'auto', and is 'tiny'"),
        ("--dtype=float16", "is not a case of this run"),
        ("--e2e-shard=1/2", "another shard"),
    ],
)
def test_resume_refuses_other_settings(killed, option, message):
    result = resume(killed, "other.json", option)
    result.stderr.fnmatch_lines([f"ERROR: cannot resume other.json: *{message}"])


def test_resume_refuses_another_environment(killed):
    def older(data):
        data["environment"]["torch"]["version"] = "2.0"

    result = resume(killed, "older.json", edit=older)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["ERROR: cannot resume *torch.version was '2.0'*"])
