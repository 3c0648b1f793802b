"""Whole nights: the reusable workflow's commands, on real models."""

import json
import shutil
import signal
from xml.etree import ElementTree

import pytest

from tests.plugin.project import wait_for
from tests.workflows.runner import WorkflowRun

MODEL = """
import torch

def build():
    return torch.nn.Linear(4, 3), (torch.randn(2, 4),)
"""
BROKEN = """
def build():
    raise RuntimeError("no weights\\n::error::printed by a model")
"""
SUITE = "my models $(touch pwned)"
CATEGORY = "my_models_touch_pwned__float32_inference"


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """A run whose matrix has finished, with its jobs."""
    folder = tmp_path_factory.mktemp("night")
    (models := folder / "repository" / SUITE).mkdir(parents=True)
    for name, source in {"a_good": MODEL, "b_broken": BROKEN, "c_known": BROKEN}.items():
        (models / f"{name}.py").write_text(source)
    (models.parent / "known failures.csv").write_text("name,float32\nc_known,model_fail_to_load\n")
    (models.parent / "setup.sh").write_text("echo torch is ready")
    run = WorkflowRun(
        folder,
        run_id=2,
        repository=models.parent,
        device="cpu",
        suites=SUITE,
        dtypes="float32",
        modes="inference",
        shards=2,
        setup="setup.sh",
        baseline="known failures.csv",
        arguments="--e2e-backend=aot_eager\n\n--e2e-meta=note=two words\n-n1\n",
    )
    assert run.plan().failed_steps == []
    return run, run.check()


@pytest.fixture
def run(checked, tmp_path):
    """A copy of that run, for a test to tamper with before it reports."""
    original, _ = checked
    copy = WorkflowRun(tmp_path, original.run_id, original.repository)
    copy.context = original.context
    shutil.copytree(original.artifacts, copy.artifacts)
    return copy


def annotations(log):
    """The error commands that GitHub would act on."""
    found, resume = [], None
    for line in map(str.strip, log.splitlines()):
        if resume:
            resume = None if line == resume else resume
        elif line.startswith("::stop-commands::"):
            resume = f"::{line.rpartition('::')[2]}::"
        elif line.startswith("::error"):
            found.append(line)
    return found


def test_only_the_job_with_a_new_failure_is_red(checked):
    _, (first, second) = checked
    assert first.failed_steps == [], first.log
    assert second.failed_steps == ["Check the models"], second.log
    assert "torch is ready" in first.log
    assert "printed by a model" in second.log
    assert annotations(second.log) == []


def test_a_first_night_reports_everything(run):
    job = run.report()
    assert job.failed_steps == [], job.log
    assert "no previous run" in job.summary
    assert "broken" in job.summary
    [annotation] = annotations(job.log)
    assert "b_broken" in annotation

    report = run.artifacts / "cpu.report"
    results = json.loads((report / "results.json").read_text())
    assert {case["model"]: case["outcome"] for case in results["cases"]} == {
        "a_good": "passed",
        "b_broken": "failed",
        "c_known": "expected_failure",
    }
    assert results["environment"]["meta"] == {"note": "two words", "commit": "commit2"}
    assert len(ElementTree.parse(report / "junit.xml").findall(".//testcase")) == 3
    assert "b_broken" in (report / "report.html").read_text()
    assert len(list(report.glob("csv/*/float32/*_accuracy.csv"))) == 1
    assert list(report.glob(f"e2e-artifacts/{CATEGORY}/b_broken/**/log.txt"))


def test_a_regression_since_the_previous_night_is_annotated(run):
    run.report()
    results = json.loads((run.artifacts / "cpu.results" / "results.json").read_text())
    cases = {case["model"]: case for case in results["cases"]}
    cases["b_broken"] = cases["a_good"] | {"model": "b_broken", "id": f"{CATEGORY}::b_broken"}
    (previous := run.artifacts.with_name("1") / "cpu.results").mkdir(parents=True)
    (previous / "results.json").write_text(json.dumps(results | {"cases": [*cases.values()]}))

    job = run.report()
    assert job.failed_steps == ["Compare with the previous run"], job.log
    assert "regression" in job.summary.lower()
    [annotation] = annotations(job.log)
    assert "b_broken" in annotation


def test_a_job_that_uploaded_nothing_makes_the_night_red(run):
    [part] = run.artifacts.glob("cpu.part.*_2of2")
    shutil.rmtree(part)
    job = run.report()
    assert job.failed_steps[:2] == ["Require results from every job", "Merge"], job.log
    assert "2of2` uploaded no results" in job.summary
    assert (run.artifacts / "cpu.report" / "report.html").is_file()


def test_so_does_a_whole_dtype_that_is_missing(run):
    run.context = run.context | {"inputs.dtypes": "float32,float16"}
    run.plan()
    job = run.report()
    assert job.failed_steps == ["Require results from every job"], job.log
    assert sum("float16" in line for line in annotations(job.log)) == 2


def test_a_variants_job_that_reaches_its_time_limit_stops_pytest_and_keeps_its_results(tmp_path):
    (models := tmp_path / "repository" / "models").mkdir(parents=True)
    hanging = tmp_path / "hanging"
    (models / "a_good.py").write_text(MODEL)
    (models / "b_hangs.py").write_text(
        f"import time\ndef build():\n    open({str(hanging)!r}, 'w')\n    time.sleep(900)"
    )

    def time_out(step, shell):
        if step.get("id") == "cases":
            wait_for(lambda: hanging.exists() or shell.poll() is not None)
            shell.send_signal(signal.SIGINT)

    inputs = {"device": "cpu", "suites": "models", "dtypes": "float32", "modes": "inference"}
    inputs |= {"variants": "dynamic", "arguments": "--e2e-backend=eager\n-n0"}
    run = WorkflowRun(tmp_path, 1, models.parent, **inputs)
    run.during = time_out
    run.plan()
    [job] = run.check()
    assert job.failed_steps == ["Check the models"], job.log
    assert "KeyboardInterrupt" in job.log or "Interrupted" in job.log
    assert annotations(f"{job.log}::error::heard again") == ["::error::heard again"]

    assert run.report().failed_steps == ["Merge"]
    results = json.loads((run.artifacts / "cpu.results" / "results.json").read_text())
    assert [(case["id"], case["status"]) for case in results["cases"]] == [
        ("models_float32_inference_dynamic::a_good", "pass")
    ]
    assert "models_float32_inference_dynamic::b_hangs" in results["selected"]


@pytest.mark.thorough
def test_an_empty_shard_fails_only_if_it_is_the_first(checked, tmp_path):
    inputs = {"device": "cpu", "suites": SUITE, "dtypes": "float32", "modes": "inference"}
    inputs |= {"shards": 2, "arguments": "--e2e-backend=eager\n-n0\n-kno_such_model"}
    run = WorkflowRun(tmp_path, 1, checked[0].repository, **inputs)
    run.plan()
    assert [job.failed_steps for job in run.check()] == [["Check the models"], []]


def test_a_night_on_which_no_job_starts_is_red(checked, tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(next(checked[0].artifacts.glob("cpu.part.*")), repository / "e2e-parts")
    (repository / "setup.sh").write_text("false\necho too late")
    inputs = {"device": "xpu", "dtypes": "float16", "modes": "training", "setup": "setup.sh"}
    run = WorkflowRun(tmp_path, 1, repository, **inputs)
    run.plan()
    assert [job.failed_steps for job in run.check()] == [["Set up torch"]]
    assert not run.artifacts.exists(), "files left by an earlier night were uploaded"
    job = run.report()
    assert job.failed_steps[0] == "Require results from every job"
    assert "huggingface_float16_training_1of1` uploaded no results" in job.summary
