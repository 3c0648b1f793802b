import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_e2e_accuracy.reports.json_file import write_run
from pytest_e2e_accuracy.selection.durations import load_durations
from tests.reports.samples import attempt, failing, result, run


def test_the_installed_program_makes_every_report_without_torch_or_pytest(tmp_path):
    shutil.copy(Path(__file__).with_name("format_1.json"), tmp_path / "r.json")
    program = Path(sys.executable).with_name("e2e-accuracy")
    options = ["--html=r.html", "--junit=r.xml", "--csv=csv", "--markdown"]
    done = subprocess.run(
        [program, "report", "r.json", *options],
        cwd=tmp_path,
        env={"PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pytest_e2e_accuracy.cli" in imported
    assert not imported & {"torch", "transformers", "pytest"}
    assert {path.name for path in tmp_path.iterdir()} == {"r.json", "r.html", "r.xml", "csv"}
    assert done.stdout.startswith("## ")


def test_update_baseline(command):
    Path("b.csv").write_text("name,float16\n# why\nB,fail_accuracy\nA,pass\n")
    saved = run(failing("A"), result("B"), lost=["huggingface_float16_training::C"])
    done = command("update-baseline b.csv r.json", r=saved)
    assert done.code == 0
    assert Path("b.csv").read_text() == "name,float16\n# why\nB,pass\nA,fail_accuracy\n"
    assert "A float16: pass -> fail_accuracy" in done.out
    assert "::C: not recorded" in done.out


def test_durations(command):
    slow = result("A", attempt(seconds=123.0))
    assert command("durations r.json -o new/d.csv", r=run(slow)).code == 0
    assert load_durations(Path("new/d.csv")).estimate(slow.case) == pytest.approx(123)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("report absent.json", "absent.json: cannot be read"),
        ("compare r.json cut.json", "cut.json is cut short"),
        ("merge r.json cut.json -o all.json", "cut.json is cut short"),
        ("history r.json", "not a folder"),
        ("report r.json --html r.json", "would overwrite the results"),
        ("report r.json --html r.json/page.html", "cannot write r.json/page.html"),
        ("report r.json --junit .", "cannot write ."),
        ("report r.json --html x --junit x", "a file of its own"),
        ("report r.json --strict-junit", "goes with --junit"),
        ("durations r.json -o r.json", "would overwrite the results"),
        ("durations r.json -o .", "cannot write ."),
        ("durations empty.json -o d.csv", "no finished case"),
    ],
)
def test_bad_input_exits_2_with_one_line(command, line, message):
    Path("cut.json").write_text('{"format": 1, "cases": [')
    done = command(line, r=run(result("A")), empty=run())
    assert (done.code, done.out) == (2, "")
    (error,) = done.err.splitlines()
    assert message in error


LONG = "x" * 300


@pytest.mark.parametrize(
    "line",
    [
        "report r.json > /dev/full",
        "report r.json >&-",
        "compare r.json r.json --markdown > /dev/full",
        "merge r.json -o all.json > /dev/full",
        "history . > /dev/full",
        "update-baseline b.csv r.json > /dev/full",
        "--help > /dev/full",
        "merge r.json -o /dev/full",
        "report r.json --csv r.json",
        "report r.json --html loop/page.html",
        "durations r.json -o loop/d.csv",
        "update-baseline r.json/base r.json",
        pytest.param(f"update-baseline {LONG} r.json", id="long baseline"),
        pytest.param(f"report r.json --csv {LONG}", id="long folder"),
    ],
)
def test_a_failed_write_exits_2_with_one_line(tmp_path, line):
    write_run(tmp_path / "r.json", run(result("A"), started="2026-03-01"))
    (tmp_path / "loop").symlink_to("loop")
    program = Path(sys.executable).with_name("e2e-accuracy")
    done = subprocess.run(
        ["bash", "-c", f'"$0" {line}', program], cwd=tmp_path, capture_output=True, text=True
    )
    (error,) = done.stderr.splitlines()
    assert (done.returncode, error.startswith("e2e-accuracy: cannot ")) == (2, True)
