"""Failures that come with places. The experiments' outcomes are made by hand."""

from dataclasses import replace
from pathlib import Path

import pytest

from pytest_e2e_accuracy.isolation.job import Ending
from pytest_e2e_accuracy.reports.phrases import triage_facts
from pytest_e2e_accuracy.result import Triage
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.triage.from_places import filled_in
from pytest_e2e_accuracy.triage.hunt import hunt
from pytest_e2e_accuracy.triage.journal import Journal
from pytest_e2e_accuracy.triage.lab import Lab
from tests.reports.samples import GRAPH, KERNEL, attempt, key, placed
from tests.triage.cases import case_of

NORM = {"path": KERNEL.module, "kind": "LayerNorm", "source": "norm.py:7"}


@pytest.fixture
def hunted(tmp_path, monkeypatch):
    """Gives the findings, and the case of each experiment. Every one of those ends in `outcome`."""

    def run(failure, outcome=None, **settings):
        cases = []

        def job(lab, function, arguments):
            cases.append(arguments["case"])
            Journal(Path(arguments["folder"])).add("modules", [NORM])
            return Ending(returned=True, value=outcome.to_json())

        monkeypatch.setattr(Lab, "job", job)
        return hunt(case_of("net", **settings), failure, Supervision(evidence=tmp_path), 600), cases

    return run


def test_a_kernel_that_fails_no_key_is_reported_without_experiments(hunted):
    found, experiments = hunted(placed(KERNEL, GRAPH))
    assert (experiments, found.repeats) == ([], None)
    assert (found.stage, found.direction, found.module) == ("inductor", "backward", KERNEL.module)
    assert (found.kernel, found.kernel_operators) == (KERNEL.kernel, ["sum", "mul"])
    assert found.cause == "inductor: backward kernel of mul, sum"
    assert "no experiment can follow" in found.notes[0]
    report = Path(found.bug_report).read_text()
    assert KERNEL.kernel in report
    assert "--e2e-end-to-end-only" not in report


def test_a_graph_that_fails_no_key_names_its_operators(hunted):
    facts = dict(triage_facts(hunted(placed(replace(GRAPH, module="")))[0]))
    assert (facts["stage"], facts["operators"]) == ("graph, forward", "softmax")
    assert facts["module"] == facts["kernel"] == "not found"


def test_a_hunt_runs_end_to_end_only_and_takes_what_it_lacks_from_the_place(hunted):
    failure = placed(KERNEL, keys=["w.grad"])
    # Under this variant the hunt looks for no kernel or module.
    found, experiments = hunted(failure, attempt(key("w.grad", 0.4)), variant="export")
    assert {case["end_to_end_only"] for case in experiments} == {True}
    assert (found.kernel, found.module, found.module_class) == (
        KERNEL.kernel,
        KERNEL.module,
        "LayerNorm",
    )
    assert "--e2e-end-to-end-only" not in Path(found.bug_report).read_text()


def test_a_failure_that_does_not_come_back_keeps_its_place(hunted):
    found, _ = hunted(placed(KERNEL, keys=["w.grad"]), attempt(key("w.grad")))
    assert (found.repeats, found.kernel, found.module) == (
        "not again",
        KERNEL.kernel,
        KERNEL.module,
    )


def test_what_the_hunt_found_stands():
    found = Triage(kernel="another", module="")
    assert filled_in(found, [KERNEL], [NORM]) == found
