import json
import os
import re
import subprocess
import sys

import msgspec
import pytest
import yaml

from pytest_e2e_accuracy.case import MODES
from tests.workflows.runner import ACCURACY, INPUTS, ROOT, WORKFLOWS, WorkflowRun


@pytest.mark.parametrize("path", sorted(WORKFLOWS.glob("*.yml")), ids=lambda path: path.name)
def test_permissions_are_read_only_and_shell_lines_hold_no_expression(path):
    workflow = yaml.safe_load(path.read_text())
    for job in workflow["jobs"].values():
        assert set((workflow["permissions"] | job.get("permissions", {})).values()) == {"read"}
        assert not any("${{" in step.get("run", "") for step in job.get("steps", ()))


def test_the_report_does_not_wait_for_a_green_matrix():
    assert "!cancelled()" in ACCURACY["jobs"]["report"]["if"]
    assert ACCURACY["jobs"]["check"]["strategy"]["fail-fast"] is False


@pytest.mark.skipif(sys.version_info < (3, 11), reason="those two jobs run on Python 3.12")
@pytest.mark.parametrize("module", ["plan_matrix", "pytest_e2e_accuracy.cli"])
def test_planning_and_reporting_need_no_other_package(module, tmp_path):
    """The first job installs nothing, and the last one only msgspec."""
    if module.endswith("cli"):
        (tmp_path / "msgspec").symlink_to(msgspec.__path__[0])
    command = [sys.executable, "-S", "-c", f"import {module}"]
    variables = {"PYTHONPATH": f"{ROOT}:{ROOT}/.github/scripts:{tmp_path}"}
    process = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_the_manual_lists_every_input():
    table = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs" / "ci.md").read_text(), re.MULTILINE)
    assert table == list(INPUTS)


def test_this_repositorys_nightly_plans_the_whole_matrix(tmp_path):
    inputs = yaml.safe_load((WORKFLOWS / "nightly.yml").read_text())["jobs"]["cpu"]["with"]
    assert (ROOT / inputs["setup"]).is_file()
    outputs = WorkflowRun(tmp_path, 1, None, **inputs).plan().outputs
    jobs = json.loads(outputs["matrix"])["include"]
    assert len({(job["dtype"], job["mode"], job["shard"]) for job in jobs}) == 5 * 2 * 2
    assert outputs["parts"].split() == [job["part"] for job in jobs]


def test_a_pull_request_plans_two_short_jobs(tmp_path):
    jobs = yaml.safe_load((WORKFLOWS / "pull-request.yml").read_text())["jobs"]
    parts = WorkflowRun(tmp_path, 1, None, **jobs["quick"]["with"]).plan().outputs["parts"]
    assert parts.split() == [f"huggingface_quick_bfloat16_{mode}_1of1" for mode in MODES]


def test_each_secret_reaches_only_its_own_step(tmp_path):
    (repository := tmp_path / "repository").mkdir()
    (repository / "setup.sh").write_text('echo "setup has $SETUP_TOKEN/${HF_TOKEN-}."')
    told = "print(f\"cases have {os.getenv('SETUP_TOKEN')}/{os.getenv('HF_TOKEN')}.\", flush=True)"
    (repository / "pytest.py").write_text(f"import os; {told}")
    inputs = {"device": "cpu", "dtypes": "float32", "modes": "training", "setup": "setup.sh"}
    run = WorkflowRun(tmp_path, 1, repository, **inputs)
    run.context |= {"secrets.HF_TOKEN": "hub", "secrets.SETUP_TOKEN": "index"}
    run.plan()
    (job,) = run.check()
    assert "setup has index/" in job.log
    assert "cases have None/hub." in job.log
    assert "/hub." not in job.log.partition("cases have")[0]


def test_a_variant_gets_jobs_only_where_it_applies(tmp_path):
    def parts(variants):
        inputs = {"device": "cpu", "dtypes": "float16", "variants": variants}
        return WorkflowRun(tmp_path, 1, None, **inputs).plan().outputs["parts"].split()

    assert parts("none, DDP") == [
        "huggingface_float16_training_1of1",
        "huggingface_float16_inference_1of1",
        "huggingface_float16_training_ddp_1of1",
    ]
    every = " ".join(parts("all"))
    assert "inference_export" in every
    assert "cudagraphs" not in every


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"device": ""}, "must name a device"),
        ({"device": "auto"}, "must name a device"),
        ({"suites": " , "}, "'suites' is empty"),
        ({"suites": "a/b,a.b"}, "differ only in punctuation"),
        ({"dtypes": "fp16"}, "did you mean 'float16'"),
        ({"shards": 0}, "whole number from 1"),
        ({"shards": 26}, "260 jobs"),
        ({"variants": "dpp"}, "did you mean 'ddp'"),
        ({"variants": "none,ddp", "modes": "inference"}, "ddp applies only to training"),
        ({"variants": "cudagraphs"}, "only to a cuda device"),
        ({"timeout-minutes": 600}, "from 1 to 350"),
        ({"job-timeout-minutes": 60}, "must be over 'timeout-minutes'"),
        ({"timeout-minutes": 0.5}, "from 1 to 350"),
    ],
)
def test_inputs_that_would_check_less_than_meant_stop_the_plan(tmp_path, inputs, message):
    job = WorkflowRun(tmp_path, 1, None, **{"device": "xpu", **inputs}).plan()
    assert job.failed_steps == ["Plan the matrix"]
    assert message in job.log


def test_the_previous_run_is_the_latest_earlier_one_of_this_branch():
    def artifact(run_id, branch="main", repository=1, expired=False):
        run = {"head_branch": branch, "repository_id": 1, "head_repository_id": repository}
        return {"expired": expired, "workflow_run": {"id": run_id, **run}}

    artifacts = [artifact(3), artifact(5), artifact(9), artifact(10), artifact(8, "topic")]
    artifacts += [artifact(7, repository=2), artifact(6, expired=True)]
    output = subprocess.check_output(
        [sys.executable, ROOT / ".github" / "scripts" / "previous_run.py"],
        input=json.dumps({"artifacts": artifacts}),
        env=os.environ | {"GITHUB_RUN_ID": "9", "GITHUB_REF_NAME": "main", "GITHUB_BASE_REF": ""},
        text=True,
    )
    assert output == "run=5\n"
