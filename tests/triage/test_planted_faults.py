"""Whole hunts for faults that are planted, and so can be taken out again."""

import ast
import shutil
from pathlib import Path

import pytest
import torch

from tests.triage.cases import case_of

FAULTS = "tests.triage.faults"


def imported(path):
    nodes = list(ast.walk(ast.parse(Path(path).read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


@pytest.fixture(scope="module")
def layer_norm(triage):
    return triage(case_of("normed", "training", imports=(f"{FAULTS}.layer_norm_tail",)))


def test_a_wrong_reduction_is_traced_to_its_kernel_and_module(layer_norm):
    found = layer_norm
    assert (found.repeats, found.failed_runs) == ("always", found.runs)
    assert (found.stage, found.direction) == ("inductor", "backward")
    assert (found.module, found.module_class) == ("norm", "LayerNorm")
    assert "planted fault" in Path(found.kernel_source).read_text()
    assert "aten.native_layer_norm_backward" in found.kernel_operators
    assert found.workaround
    assert "With the workaround, the repro passes." in found.notes


def test_the_kernels_repro_is_made_before_the_searches_that_can_use_up_the_budget(layer_norm):
    log = Path(layer_norm.bug_report).with_name("triage-log.txt").read_text()
    assert log.index("python kernel_repro.py: exit 1") < log.index("'excluded'")
    assert layer_norm.repro != layer_norm.kernel_repro


def test_the_repros_need_only_torch_and_say_what_else(layer_norm):
    for script in (layer_norm.repro, layer_norm.kernel_repro):
        assert imported(script) == {
            "os",
            "sys",
            "tempfile",
            "collections",
            "pathlib",
            "typing",
            "torch",
        }
        assert torch.load(Path(script).with_suffix(".pt"), weights_only=True)["expected"]
    assert f"The repro needs more than torch: {FAULTS}.layer_norm_tail." in layer_norm.notes
    assert FAULTS not in Path(layer_norm.kernel_repro).read_text()


@pytest.mark.thorough
def test_the_kernels_script_passes_once_the_kernel_is_mended(layer_norm, python, tmp_path):
    script = Path(layer_norm.kernel_repro)
    shutil.copy(script.with_suffix(".pt"), tmp_path)
    lines = script.read_text().splitlines()
    (fault,) = (number for number, line in enumerate(lines) if "planted fault" in line)
    last_load = next(line for line in reversed(lines[:fault]) if "loadu(" in line)
    count = last_load.rpartition(", ")[2]
    lines[fault] = lines[fault].replace("0);", count)
    (tmp_path / script.name).write_text("\n".join(lines))
    done = python(tmp_path / script.name)
    assert done.returncode == 0, done.stderr


def test_the_bug_report_has_the_findings_the_script_and_the_environment(layer_norm):
    report = Path(layer_norm.bug_report).read_text()
    assert layer_norm.kernel in report
    assert Path(layer_norm.repro).read_text() in report
    assert "Wrong: " in report
    assert torch.version.git_version in report


@pytest.mark.thorough
def test_a_users_backend_is_bisected_down_to_one_layer_of_many(triage):
    found = triage(case_of("blocks", backend=f"{FAULTS}.backends:swaps"))
    assert (found.stage, found.module) == (f"{FAULTS}.backends:swaps", "layers.9.activation")
    assert "get_submodule('layers.9.activation')" in found.workaround
    log = Path(found.bug_report).with_name("triage-log.txt").read_text()
    assert log.count("'excluded'") <= 12, "of 36 submodules"
    assert Path(found.graph).read_text().count(" = ") == 1
    assert f"The repro needs more than torch: {FAULTS}.backends." in found.notes


@pytest.mark.thorough
def test_an_error_in_the_backend_is_triaged_and_its_message_stays_text(triage):
    found = triage(case_of("blocks", backend=f"{FAULTS}.backends:refuses"))
    assert (found.direction, found.module) == ("forward", "layers.9.activation")
    assert "NotImplementedError: no kernel for" in found.cause
    assert "0x7f12" not in found.cause
    assert found.repro
    prose, fence = [], ""
    for line in Path(found.bug_report).read_text().splitlines():
        if line.startswith(fence or "```"):
            fence = "" if fence else line.rstrip("abcdefghijklmnopqrstuvwxyz")
        elif not fence:
            prose.append(line)
    assert not fence
    assert "\n".join(prose).count("<b>") == "\n".join(prose).count("`<b>") > 0


@pytest.mark.thorough
def test_an_intermittent_failure_is_not_taken_for_cured_by_luck(triage):
    found = triage(case_of("silu", backend=f"{FAULTS}.backends:swaps_every_other_time"))
    assert (found.repeats, found.failed_runs, found.runs) == ("sometimes", 5, 10)
    assert found.module == "2"


def test_a_failure_in_eager_names_the_module_and_line(triage):
    found = triage(case_of("overflows"))
    assert (found.stage, found.module, found.module_class) == ("eager", "1.0", "Masker")
    file, line = found.module_source.rsplit(":", 1)
    assert "masked_fill" in Path(file).read_text().splitlines()[int(line) - 1]
    assert any("compiler is not involved" in note for note in found.notes)
    assert found.repro is None


def test_without_time_nothing_is_claimed(triage):
    found = triage(case_of("overflows"), budget=0)
    assert (found.repeats, found.stage, found.module, found.repro) == (None, None, None, None)
    assert "ran out of time" in found.notes[0]
