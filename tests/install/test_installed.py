"""The package as users get it: built, installed beside their torch, and run far from here."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
NAME, PACKAGE = "pytest-e2e-accuracy", "pytest_e2e_accuracy"
PASSES = "huggingface_float32_inference::AlbertForMaskedLM"
HAS_A_RULE = "huggingface_amp_bf16_inference::DebertaForMaskedLM"


def run(*words, cwd=None):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(words, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def needed_by(name, extras, seen):
    """The installed distributions that `name` needs, directly or not."""
    for requirement in map(Requirement, metadata.requires(name) or ()):
        marker, key = requirement.marker, (requirement.name, *requirement.extras)
        wanted = not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if wanted and key not in seen:
            seen.add(key)
            yield metadata.distribution(requirement.name)
            yield from needed_by(requirement.name, requirement.extras, seen)


def environment_with_torch(folder):
    """A virtual environment with links to our declared dependencies, and to no test tool."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    seen = set()
    builder = [metadata.distribution("hatchling"), *needed_by("hatchling", (), seen)]
    for distribution in [*needed_by(NAME, (), seen), *builder]:
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    return packages


def source_files(*folders):
    listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard", *folders]
    names = run("git", *listing, cwd=ROOT).split("\0")
    return {Path(name) for name in names if (ROOT / name).is_file()}


def wheel(folder):
    """With no target named, `build` makes the sdist, and the wheel from that."""
    run(sys.executable, "-m", "build", "--no-isolation", f"--outdir={folder}", ROOT)
    [path] = folder.glob("*.whl")
    return path


def git_url(folder):
    """A repository of the working tree, so that changes count before they are committed."""
    for file in source_files():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, folder / file)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "--message=all")):
        run("git", *author, *words, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize(
    ("source", "backend"),
    [(wheel, "inductor"), pytest.param(git_url, "eager", marks=pytest.mark.thorough)],
)
def test_it_installs_beside_torch_and_does_its_job(tmp_path, source, backend):
    packages = environment_with_torch(tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    pip = (sys.executable, "-m", "pip", f"--python={programs / 'python'}", "install")
    report = tmp_path / "pip.json"
    run(*pip, "--no-index", "--no-build-isolation", f"--report={report}", source(tmp_path / "from"))
    assert [each["metadata"]["name"] for each in json.loads(report.read_text())["install"]] == [
        NAME
    ]

    installed = {path.relative_to(packages) for path in (packages / PACKAGE).rglob("*")}
    shipped = source_files(PACKAGE) | {PACKAGE / file for file in source_files("model_lists")}
    assert shipped - installed == set()

    (empty := tmp_path / "an empty folder").mkdir()
    options = [f"--e2e-backend={backend}", "--e2e-device=cpu", "-n1", PASSES, HAS_A_RULE]
    options += ["--e2e-suite=huggingface", "--e2e-json=run.json", "--e2e-html=run.html"]
    run(programs / "python", "-m", "pytest", *options, cwd=empty)
    cases = json.loads((empty / "run.json").read_text())["cases"]
    assert {case["id"]: (case["size"], case["outcome"]) for case in cases} == {
        PASSES: ("tiny", "passed"),
        HAS_A_RULE: ("tiny", "expected_failure"),
    }

    run(programs / "e2e-accuracy", "report", "run.json", "--html=again.html", cwd=empty)
    for page in ("run.html", "again.html"):
        assert "1 passed, 1 expected failure" in (empty / page).read_text()


@pytest.mark.parametrize(
    "version", ["2.11.0a0+git1234abc", "2.13.0+xpu", "2.16.0.dev20270301+cu130", "3.0.0"]
)
def test_pip_has_no_reason_to_replace_a_users_own_torch(version):
    [torch] = [each for each in map(Requirement, metadata.requires(NAME)) if each.name == "torch"]
    assert version in torch.specifier
