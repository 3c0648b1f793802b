"""A run that ends before its first case leaves none of an earlier run's reports."""

import csv
import shutil
import signal

import pytest

from tests.plugin.project import GOOD, OUTPUTS, QUICKEST, Project

NIGHT = (*QUICKEST, *OUTPUTS, "--e2e-html=out.html", "--e2e-csv=csv", "-n0")
REPORTS = {"out.json", "out.xml", "out.html"}
KILLS = "import os; os.kill(os.getpid(), 9)"


@pytest.fixture(scope="module")
def green(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("green"), a=GOOD, b=GOOD)
    assert project.run(*NIGHT).ret == 0
    assert left(project) == {*REPORTS, "a", "b"}
    return project


@pytest.fixture
def project(green, tmp_path):
    shutil.copytree(green.path, tmp_path, dirs_exist_ok=True)
    return Project(tmp_path)


def rows(project):
    files = sorted(project.path.glob("csv/**/*.csv"))
    return [row for file in files for row in csv.DictReader(file.read_text().splitlines())]


def left(project):
    """The reports, and the models that have a row."""
    names = {row["name"] for row in rows(project)}
    return names | {name for name in REPORTS if (project.path / name).exists()}


@pytest.mark.parametrize(
    "mistake",
    [
        "--e2e-tolerance=0",
        "--dtype=bf16",
        "--e2e-suite=mdoels",
        "--e2e-shard=3/2",
        "--e2e-rules=absent.toml",
        "--e2e-resum",
        "--reruns=many",
        "--e2e-seed",
        "-k (",
        "--e2e-backend=eagre",
        "--e2e-device=nowhere -n1",
    ],
)
def test_a_usage_error(project, green, mistake):
    result = project.run(*NIGHT, *mistake.split())
    assert (result.ret, left(project)) == (pytest.ExitCode.USAGE_ERROR, set())
    assert project.json("out.json.stale") == green.json()
    result.stderr.fnmatch_lines(["note: the earlier results are now in *out.json.stale"])


@pytest.mark.parametrize(("conftest", "code"), [(KILLS, -signal.SIGKILL), ("import absent", 4)])
def test_a_conftest_that_ends_a_run_set_up_in_the_ini_file(project, conftest, code):
    project.write("conftest.py", conftest)
    settings = "suite=./models backend=eager json=out.json html=out.html csv=csv"
    lines = ["[pytest]", "addopts=--junitxml=out.xml", *(f"e2e_{s}" for s in settings.split())]
    project.write("pytest.ini", "\n".join(lines))
    assert (project.run().ret, left(project)) == (code, set())


def test_a_run_of_the_fixture_alone(project):
    project.write("conftest.py", KILLS)
    project.run(*OUTPUTS, "--e2e-html=out.html")
    assert left(project) == {"a", "b"}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("--collect-only", {*REPORTS, "a", "b"}),
        ("--help", {*REPORTS, "a", "b"}),
        ("--e2e-resume", {"out.json"}),
        ("--e2e-durations=out.json", {"out.json"}),
        ("--dtype float16", {"a", "b"}),
        ("--e2e-backend=aot_eager", {"a", "b"}),
        ("--e2e-html models/a.py", {"out.html"}),
    ],
)
def test_inputs_and_what_the_run_would_not_have_written_stay(project, options, kept):
    project.run(*NIGHT, "--e2e-tolerance=0", *options.split())
    assert left(project) == kept
    assert (project.path / "models/a.py").exists()


def test_shards_selections_and_backends_share_a_folder_of_csvs(project):
    def table():
        return [(row["name"], row["backend"], row["seed"]) for row in rows(project)]

    assert project.run(*NIGHT, "--e2e-shard=1/2", "--e2e-seed=1").ret == 0
    assert table() == [("a", "eager", "1"), ("b", "eager", "0")]
    assert not (project.path / "out.json.stale").exists()
    assert project.run(*NIGHT, "--e2e-shard=2/2", "--e2e-seed=1").ret == 0
    assert project.run(*NIGHT, "-k", "b", "--e2e-backend=aot_eager").ret == 0
    assert table() == [("a", "eager", "1"), ("b", "eager", "1"), ("b", "aot_eager", "0")]

    project.write("conftest.py", KILLS)
    project.run(*NIGHT, "--e2e-shard=2/2")
    assert table() == [("a", "eager", "1"), ("b", "aot_eager", "0")]
