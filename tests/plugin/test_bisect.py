import subprocess
import sys

import pytest

from tests.plugin.project import QUICK, Project

CASE = "models_float32_training::model"
BISECT = (*QUICK, "--e2e-import=compiler", "--e2e-repeat=2", "--e2e-bisect", CASE)
HISTORY = {
    "first": "RACY = False",
    "innocent": "RACY = False  # Tidied.",
    "does not import": "RACY = (",
    "mended": "RACY = False  # Mended.",
    "guilty": "RACY = True",
}


@pytest.mark.thorough
def test_git_bisect_skips_a_broken_commit_and_finds_an_intermittent_fault(tmp_path):
    def git(*args):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        done = subprocess.run(["git", *identity, *args], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done
        return done.stdout.decode()

    project = Project(tmp_path, model="import compiler; wrong = compiler.RACY and attempt % 2 == 0")
    # Were it heeded, this rule would make the guilty commit a good one.
    known = '[[rule]]\nexpect = "failure"\nstatus = "fail_accuracy"\nreason = "known"'
    project.write("models/rules.toml", known)
    git("init")
    for subject, source in {**HISTORY, "last": "RACY = True  # Later."}.items():
        project.write("compiler.py", source)
        git("add", "compiler.py")
        git("commit", "--no-gpg-sign", "-m", subject)
    git("bisect", "start", "HEAD", f"HEAD~{len(HISTORY)}")
    output = git("bisect", "run", sys.executable, "-m", "pytest", *BISECT)

    assert git("log", "-1", "--format=%s", "refs/bisect/bad").strip() == "guilty", output
    verdicts = [line for line in git("bisect", "log").splitlines() if line.startswith("# ")]
    assert any(line.startswith("# skip") and line.endswith("does not import") for line in verdicts)


@pytest.mark.parametrize(
    ("conftest", "code"),
    [
        ("import a_torch_that_is_broken", 125),
        ("def pytest_configure(): import a_torch_that_is_broken", 125),
        ("def pytest_configure(): raise KeyboardInterrupt", 130),
    ],
)
def test_what_stops_pytest_itself_does_not_make_a_commit_bad(tmp_path, conftest, code):
    project = Project(tmp_path, model="")
    project.write("conftest.py", conftest)
    assert project.run(*BISECT).ret == code
