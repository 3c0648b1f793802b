"""A machine that cannot compile says so once, and the doctor says so beforehand."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.plugin.project import GOOD, Project, clean_environ


def doctor(folder, *arguments, **variables):
    command = [Path(sysconfig.get_path("scripts"), "e2e-accuracy"), "doctor", *arguments]
    environ = clean_environ() | variables
    done = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done.returncode, pytest.LineMatcher(done.stdout.splitlines())


@pytest.fixture
def old_compiler(tmp_path):
    """Builds a small library, and so gets past the probe, but nothing of Inductor's."""
    path = tmp_path / "old-g++"
    refusal = "echo 'error: unknown option -std' >&2; exit 1"
    path.write_text(f'#!/bin/sh\ncase "$*" in *-std=*) {refusal};; esac\nexec g++ "$@"\n')
    path.chmod(0o755)
    return str(path)


@pytest.mark.thorough
def test_the_doctor_finds_a_sound_machine_fit(tmp_path):
    code, lines = doctor(tmp_path, "--device=cpu")
    topics = ("memory", "disk", "torch", "transformers", "device", "backend", "toolchain", "kernel")
    lines.fnmatch_lines([*(f"ok *{topic} *" for topic in topics), "This machine can run a night."])
    assert code == 0


def test_the_doctor_names_every_lack_with_its_remedy(tmp_path):
    shutil.copy(Path(__file__).with_name("toy_device.py"), tmp_path)
    arguments = ("--import=toy_device", "--device=toy", "--backend=inducter")
    code, lines = doctor(tmp_path, *arguments, TOY_USED=str(2**40))
    lines.fnmatch_lines(["LACK *device *toy:0 is full: end*", "LACK *backend *did you mean*"])
    assert code == 1
    code, lines = doctor(tmp_path, "--device=cpu", CXX="no-such-c++")
    lines.fnmatch_lines(["LACK *toolchain *'no-such-c++' was not found: install g++*"])
    assert code == 1


def test_the_doctor_compiles_a_real_kernel(tmp_path, old_compiler):
    code, lines = doctor(tmp_path, "--device=cpu", CXX=old_compiler)
    lines.fnmatch_lines(["ok *toolchain *", "LACK *kernel *", "*unknown option -std*"])
    assert code == 1


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_run_whose_compiler_builds_no_kernel_stops_once(tmp_path, old_compiler, workers):
    project = Project(tmp_path, **{f"model{n}": GOOD for n in range(8)})
    arguments = ("--e2e-suite=models", "--e2e-device=cpu", "--e2e-json=out.json", f"-n{workers}")
    result = project.run(*arguments, env={"CXX": old_compiler})
    result.stdout.fnmatch_lines(["*Inductor cannot compile even one line here*"])
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert 1 <= len(project.json()["cases"]) <= max(1, int(workers))


def test_windows_gets_a_usage_error_that_names_wsl(tmp_path):
    project = Project(tmp_path, small=GOOD)
    project.write("windows.py", "import sys; sys.platform, sys.modules['fcntl'] = 'win32', None")
    result = project.run("-p", "windows", "--e2e-suite=models", env={"PYTHONPATH": str(tmp_path)})
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["ERROR: *use WSL"])
