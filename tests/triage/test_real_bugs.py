"""Bugs that torch really has. Whole hunts under Inductor are dear, and left to the benchmark."""

from dataclasses import asdict, replace
from pathlib import Path

import pytest

from pytest_e2e_accuracy.reports.json_file import read_run
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.triage import switches
from pytest_e2e_accuracy.triage.experiment import Trial, run_experiment
from pytest_e2e_accuracy.triage.journal import Journal


@pytest.fixture
def experiment(tmp_path_factory):
    def run(case, trial):
        folder = tmp_path_factory.mktemp("experiment")
        attempt = run_experiment(Supervision(), case.to_json(), asdict(trial), str(folder), call=1)
        return attempt["status"], Journal(folder)

    return run


WRONG_KEYS = {
    ("attn_softmax_axis", "inference"): {"output"},
    ("avgpool_ceil_grad", "training"): {"input.0.grad", "stem.weight.grad", "stem.bias.grad"},
    ("buffer_read_after_update_grad", "training"): {
        "input.0.grad",
        "embed.weight.grad",
        "embed.bias.grad",
    },
    ("crash_tiled_tail_store", "inference"): {"output"},
    ("func_grad_custom_backward", "inference"): {"output"},
    ("stale_buffer_copy", "inference"): {"memory.backup"},
}


@pytest.mark.thorough
def test_one_pytest_run_catches_all_six_and_survives_the_crash(bug, python, tmp_path):
    (source,) = {bug(name, mode).source for name, mode in WRONG_KEYS}
    ids = [f"compiler_bugs_float32_{mode}::{name}" for name, mode in WRONG_KEYS]
    options = [f"--e2e-suite={source}", "--e2e-device=cpu", f"--e2e-json={tmp_path / 'r.json'}"]
    done = python("-m", "pytest", "-n1", *options, *ids)
    assert done.returncode == 1, done.stdout
    results = read_run(tmp_path / "r.json").results
    crashed = {result.case.model for result in results if result.status == "crash"}
    assert crashed <= {"crash_tiled_tail_store"}
    assert {(r.case.model, r.case.mode): set(r.failing_keys) for r in results} == {
        case: set() if case[0] in crashed else keys for case, keys in WRONG_KEYS.items()
    }


def test_a_wrong_pattern_spoils_the_graph_and_can_be_turned_off_by_name(bug, experiment):
    case = bug("attn_softmax_axis", "inference")
    assert experiment(case, Trial(watch="graphs"))[0] == "fail_accuracy"
    status, journal = experiment(case, Trial(watch="kernels"))
    assert (status, journal.all("fault")) == ("fail_accuracy", [])
    patterns = []
    for _ in range(4):  # A twin takes over from the first.
        trial = switches.transformations("pattern", patterns).turn_off(patterns)
        status, journal = experiment(case, replace(trial, watch="uses"))
        if status == "pass":
            break
        patterns += [name for name in journal.all("pattern") if "sfdp" in name]
    assert status == "pass"
    assert patterns[0] == "_sfdp_pattern_1"


def test_a_kernel_that_writes_past_its_buffer_is_caught_before_it_can_crash(
    bug, experiment, python
):
    _, journal = experiment(bug("crash_tiled_tail_store", "inference"), Trial(watch="kernels"))
    (fault,) = journal.all("fault")
    assert (fault["symptom"], fault["modules"][0]) == ("overran", "mixer")
    done = python(fault["script"])
    assert done.returncode == 1
    assert f"wrote past the end of {fault['buffer']}" in done.stderr


@pytest.mark.thorough
def test_the_layer_with_the_wrong_gradients_is_not_blamed(bug, triage):
    found = triage(bug("buffer_read_after_update_grad", "training"))
    assert (found.stage, found.direction, found.module) == ("aot_autograd", "backward", "scaler")
    assert found.module_class == "RunningScale"
    file, line = found.module_source.rsplit(":", 1)
    assert "def forward" in Path(file).read_text().splitlines()[int(line) - 1]
    assert "lerp_" in Path(found.graph).read_text()
    assert found.repro


@pytest.mark.thorough
def test_a_dynamo_bug_gets_a_repro_with_the_users_source(bug, triage, python):
    found = triage(bug("func_grad_custom_backward", "inference"))
    assert (found.stage, found.module) == ("dynamo", "force")
    script = Path(found.repro).read_text()
    assert "class CappedSpring" in script
    assert "sys.path" not in script
    # As if the bug were mended: the guilty function is left to eager.
    fix = "RestoringForce.forward = torch.compiler.disable(RestoringForce.forward)"
    mended = script.replace("class Repro:", f"{fix}\nclass Repro:")
    Path(found.repro).write_text(mended)
    assert python(found.repro).returncode == 0
