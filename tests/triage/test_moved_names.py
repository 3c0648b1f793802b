"""A torch that lacks a private name stops only the search that needs it."""

import ast
from pathlib import Path

import pytest
import torch._inductor.compile_fx  # noqa: F401  Before any name is taken from it.

import pytest_e2e_accuracy.triage
from pytest_e2e_accuracy.result import Attempt
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.triage import switches
from pytest_e2e_accuracy.triage.experiment import run_experiment
from pytest_e2e_accuracy.triage.journal import Journal
from tests.triage.cases import case_of

FAULTS = "tests.triage.faults"


def test_no_private_module_is_imported_by_a_statement():
    paths = list(Path(pytest_e2e_accuracy.triage.__file__).parent.rglob("*.py"))
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text())))
    names = [
        f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    assert "torch.fx" in names
    assert [name for name in names if name.startswith("torch.") and "._" in name] == []


def test_a_hunt_finds_the_rest_and_says_what_it_lacked(triage):
    backend = f"{FAULTS}.backends:swaps"
    found = triage(case_of("silu", backend=backend, imports=(f"{FAULTS}.moved_names",)))
    assert (found.repeats, found.stage, found.module) == ("always", backend, "2")
    assert found.repro is None
    lacks = {note.partition(":")[0]: note for note in found.notes if " has no torch." in note}
    assert "_pytree.tree_map" in lacks.pop("A repro")
    assert "GraphLowering" in lacks.pop("Not every lowering was tried")
    assert not lacks


@pytest.mark.parametrize(
    ("name", "trial"),
    [
        ("ir.SqueezeView", {"watch": "kernels"}),
        ("graph.GraphLowering.compile_to_module", {"watch": "graphs"}),
        (
            "lowering.make_fallback",
            {"prelude": switches.transformations("lowering", []).turn_off(["aten.abs"]).prelude},
        ),
    ],
)
def test_an_experiment_that_lacks_a_name_shows_nothing(monkeypatch, tmp_path, name, trial):
    monkeypatch.delattr(f"torch._inductor.{name}")
    case = case_of("silu", backend="eager").to_json()
    assert (
        Attempt.from_json(run_experiment(Supervision(), case, trial, str(tmp_path), 1)).status
        == "inconclusive"
    )
    assert name.rpartition(".")[2] in Journal(tmp_path).last("moved")
