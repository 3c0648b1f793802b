"""Real runs, through the supervisor, on a device that is not CUDA."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.plugin.project import BROKEN, GOOD, Project

ON_THE_TOY = ("--e2e-import=toy_device", "--e2e-device=toy", "--e2e-json=out.json")
EAGER = (*ON_THE_TOY, "--e2e-variant=eager_device")
ONE_CASE = ("--e2e-suite=models", "--e2e-mode=training", "-n0")


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, small=GOOD)
    project.write("toy_device.py", Path(__file__).with_name("toy_device.py").read_text())
    return project


def attempt_of(project):
    (case,) = project.json()["cases"]
    return case["attempts"][-1]


def test_a_suite_passes_with_its_reference_on_the_cpu(project):
    suite = ("--e2e-suite=huggingface", "-k", "DistilBertForMaskedLM", "--e2e-size=tiny")
    result = project.run(
        *EAGER, *suite, "--e2e-dtype=float32,bfloat16", env={"TOY_MEMORY": "3000000000"}
    )
    result.assert_outcomes(passed=4)
    run = project.json()
    assert {case["attempts"][0]["reference_device"] for case in run["cases"]} == {"cpu"}
    environment = run["environment"]
    assert (environment["device_name"], environment["cards"]) == ("Toy", 1)
    assert environment["variables"]["TOY_MEMORY"] == "3000000000"


def test_a_model_too_large_for_the_card_is_out_of_memory_and_its_neighbour_passes(project):
    hungry = "Model.forward = lambda self, x: x + torch.empty(2**30, device=x.device)[0]"
    Project(project.path, hungry=hungry)
    project.run(*EAGER, *ONE_CASE, env={"TOY_MEMORY": str(2**31)}).assert_outcomes(1, failed=1)
    attempt = project.cases()["hungry"]["attempts"][-1]
    assert attempt["status"] == "OOM"
    assert "UR_RESULT_ERROR_OUT_OF_RESOURCES" in attempt["message"]


def test_a_stage_that_found_the_card_full_is_repeated(project):
    fault = {"TOY_FAULT": "full:tanh", "TOY_MARKER": str(project.path / "marker")}
    project.run(*EAGER, *ONE_CASE, env=fault).assert_outcomes(passed=1)
    assert any(stage["ran_out"] for stage in attempt_of(project)["stages"])


def test_a_case_whose_card_was_lost_runs_again_alone(project):
    fault = {"TOY_FAULT": "lost:tanh", "TOY_MARKER": str(project.path / "marker")}
    project.run(*EAGER, *ONE_CASE, env=fault).assert_outcomes(passed=1)
    assert "when its card was lost" in attempt_of(project)["notes"][-1]


def test_a_card_that_is_full_at_the_start_is_not_retired(project):
    Project(project.path, small=BROKEN)
    result = project.run(*EAGER, *ONE_CASE, env={"TOY_USED": str(2**40)})
    result.stdout.fnmatch_lines(["*toy:0 is full: another program holds it*"])
    assert project.builds("small") or attempt_of(project)["status"] == "OOM"
    assert result.ret == pytest.ExitCode.TESTS_FAILED


def test_ranks_are_skipped_where_gloo_cannot_share_a_card(project):
    project.run(*ON_THE_TOY, *ONE_CASE, "--e2e-variant=ddp", "--e2e-backend=eager")
    attempt = attempt_of(project)
    assert attempt["status"] == "skipped"
    assert "ranks cannot share one toy" in attempt["message"]


def test_what_dynamo_cannot_trace_is_not_compiled_with_its_reason(project):
    project.run(*ON_THE_TOY, *ONE_CASE, "--e2e-backend=eager")
    attempt = attempt_of(project)
    assert attempt["status"] == "not_compiled"
    assert "Dynamo" in attempt["message"]


@pytest.mark.parametrize(
    ("fault", "status", "operator", "module", "direction"),
    [
        pytest.param(
            "wrong:addmm",
            "fail_accuracy",
            "aten.addmm.default",
            "first",
            "forward",
            marks=pytest.mark.thorough,
        ),
        ("wrong:mm", "fail_accuracy", "aten.mm.default", "second", "backward"),
        pytest.param(
            "missing:tanh",
            "eager_fail_to_run",
            "aten.tanh.default",
            "",
            "forward",
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            "crash:addmm",
            "crash",
            "aten.addmm.default",
            "first",
            "forward",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_triage_names_the_first_wrong_operator(project, fault, status, operator, module, direction):
    project.run(*EAGER, *ONE_CASE, "--e2e-triage", env={"TOY_FAULT": fault})
    assert attempt_of(project)["status"] == status
    triage = project.cases()["small"]["triage"]
    assert (triage["kernel"], triage["module"], triage["direction"]) == (
        operator,
        module,
        direction,
    )
    assert triage["cause"] == f"eager_device: {operator}"
    assert not any(note.startswith("Also wrong") for note in triage["notes"])
    assert operator in Path(triage["bug_report"]).read_text()
    # It was seen to fail before it was delivered. With the device mended, it must pass.
    subprocess.run([sys.executable, project.path / triage["repro"]], check=True)
