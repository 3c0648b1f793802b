"""Whole hunts for failures under a variant."""

from pathlib import Path

import pytest

from tests.triage.cases import case_of

BACKENDS = "tests.triage.faults.backends"
QUANTISED = """
import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

def build():
    model = nn.Sequential(nn.Linear(8, 8), nn.SiLU())
    quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))
    return model, (torch.randn(3, 8),)
"""


def test_a_fault_that_needs_no_variant_is_hunted_without_it(triage):
    found = triage(case_of("two_silus", backend=f"{BACKENDS}:swaps", variant="dynamic"))
    assert "It also fails without dynamic, which is how it was hunted." in found.notes
    assert (found.stage, found.module) == (f"{BACKENDS}:swaps", "")
    assert "The repro's lines are all in 0." in found.notes
    assert "--e2e-variant" not in Path(found.bug_report).read_text()


@pytest.mark.thorough
def test_a_fault_at_the_second_shape_gets_its_module_and_a_repro(triage, python):
    backend = f"{BACKENDS}:bakes_in_the_batch"
    found = triage(case_of("centred", backend=backend, variant="dynamic"))
    assert "Without dynamic, the case passes." in found.notes
    assert (found.stage, found.direction, found.module) == (backend, "forward", "1")
    assert "def build" not in Path(found.repro).read_text()
    done = python(found.repro)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("Wrong: output")


def test_the_direction_is_that_of_the_rank_that_stopped(triage):
    backend = f"{BACKENDS}:stops_rank_one"
    found = triage(case_of("centred", "training", backend=backend, variant="ddp"))
    assert "Without ddp, the case passes." in found.notes
    assert (found.repeats, found.stage, found.direction) == ("always", backend, "forward")
    assert found.cause == f"{backend}: RuntimeError: lost a bucket"
    assert (found.module, found.repro) == (None, None)
    assert "ddp" in Path(found.bug_report).read_text().partition("## To reproduce")[2]


def test_a_failure_of_export_is_not_put_down_to_a_backend_that_it_never_used(triage):
    found = triage(case_of("counts_calls", backend=f"{BACKENDS}:swaps", variant="export"))
    assert (found.stage, found.cause) == ("export", "export: wrong only under export")
    assert found.notes == ["Under export, triage cannot narrow a failure down."]


@pytest.mark.thorough
def test_a_combination_is_hunted_under_the_part_that_matters(triage):
    backend = f"{BACKENDS}:bakes_in_the_batch"
    found = triage(case_of("centred", "training", backend=backend, variant="dynamic+optimizer"))
    assert found.notes[:3] == [
        "Without dynamic+optimizer, the case passes.",
        "Under optimizer, the case passes.",
        "It also fails under dynamic, which is how it was hunted.",
    ]
    assert (found.stage, found.module) == (backend, "1")


@pytest.mark.thorough
def test_a_backends_own_options_stay_with_it_and_reach_the_repro(triage):
    options = ("precision=low", "torch._dynamo.config.specialize_float=True")
    found = triage(case_of("silu", backend=f"{BACKENDS}:swaps_if_told", options=options))
    assert (found.stage, found.module) == (f"{BACKENDS}:swaps_if_told", "2")
    script = Path(found.repro).read_text()
    assert "options={'precision': 'low'}" in script
    assert "torch._dynamo.config.specialize_float = True" in script


@pytest.mark.thorough
def test_a_model_that_its_own_file_quantises_gets_a_repro(triage, python, tmp_path):
    pytest.importorskip("torchao")
    (tmp_path / "int8.py").write_text(QUANTISED)
    found = triage(case_of("int8", source=tmp_path, backend=f"{BACKENDS}:keeps_weights"))
    assert "def build" not in Path(found.repro).read_text()
    assert any("needs more than torch" in note and "torchao" in note for note in found.notes)
    assert python(found.repro).stderr.splitlines()[-1].startswith("Wrong: output")
