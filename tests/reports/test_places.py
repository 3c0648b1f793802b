"""A failure in a graph or a kernel, with and without failing keys, in each report."""

import csv
import json
import math
import xml.etree.ElementTree as ET
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_e2e_accuracy.api import CheckResult
from pytest_e2e_accuracy.reports.json_file import read_run, write_run
from pytest_e2e_accuracy.reports.text import describe
from pytest_e2e_accuracy.result import Outcome, Place
from tests.reports.samples import (
    GRAPH,
    HOSTILE,
    KERNEL,
    WHOLE,
    attempt,
    failing,
    key,
    placed,
    result,
    run,
)

NAME = "backward kernel triton_red_fused_sum_3 in blocks.2.norm"
BRIEF = f"{NAME} (sum, mul; 7.5x)"
FULL = f"{NAME} (sum, mul): error 3.0e-02, allowed 4.0e-03, 7.5x"


@pytest.mark.parametrize(
    ("failure", "said"),
    [
        (placed(KERNEL), BRIEF),
        (placed(KERNEL, keys=["w.grad"]), f"1 of 2 keys, worst w.grad (100x); {BRIEF}"),
        (placed(KERNEL, GRAPH, GRAPH), f"{BRIEF} and 2 more places"),
        (placed(GRAPH), "forward graph in attention (softmax; 5000000x)"),
        (placed(Place("graph", "forward")), "forward graph (NaN or infinity)"),
    ],
)
def test_the_headline(failure, said):
    headline = describe(result("A", failure)).splitlines()[0]
    assert headline == f"A float16 training on cuda: fail_accuracy, {said}"


def test_the_text_lists_the_first_places_and_guesses_no_direction_from_the_keys():
    text = describe(result("A", placed(GRAPH, *[KERNEL] * 11, keys=["w.grad"])))
    assert text.count(f"    {FULL}\n") == 9
    assert "    and 2 more\n" in text
    assert "backward pass" not in text


def test_triage_is_advised_only_where_it_has_a_key_to_follow():
    assert "--e2e-triage" in describe(result("A", placed(KERNEL, keys=["w.grad"])))
    assert "--e2e-triage" not in describe(result("A", placed(KERNEL)))


def test_a_csv_without_the_column_keeps_its_rows(command):
    command("report r.json --csv out", r=run(result(" A  1")))
    (path,) = Path("out").rglob("*.csv")
    path.write_text(path.read_text().replace(",checks,place\n", "\n").replace(",,\n", "\n"))
    command("report r.json --csv out", r=run(result("B", placed(KERNEL))))
    rows = csv.DictReader(path.read_text().splitlines())
    assert [(row["name"], row["place"]) for row in rows] == [(" A  1", ""), ("B", BRIEF)]


def test_the_summary_the_annotation_and_the_csv(command):
    saved = run(result("A", placed(KERNEL)), result("B", placed(KERNEL), attempt(key("loss"))))
    done = command("report r.json", r=saved)
    assert done.rows("Failed in")[1] == f"A tiny fail_accuracy {BRIEF}"
    assert done.rows("Flaky")[1].endswith(f"attempt 1: fail_accuracy, {BRIEF}")
    done = command("report r.json --csv out --github-annotations")
    (error,) = (line for line in (done.out + done.err).splitlines() if line.startswith("::error"))
    assert FULL in error
    rows = csv.DictReader(next(Path("out").rglob("*.csv")).read_text().splitlines())
    assert [(row["worst_key"], row["place"]) for row in rows] == [("", BRIEF)] * 2


def test_junit(command):
    alone, both = result("A", placed(KERNEL)), result("B", placed(KERNEL, keys=["w.grad"]))
    flaky = result("C", placed(KERNEL), attempt(key("loss")))
    command("report r.json --junit r.xml", r=run(alone, both, flaky))
    tree = ET.parse("r.xml")
    assert [failure.get("message") for failure in tree.iter("failure")] == [
        f"fail_accuracy: {BRIEF}",
        f"w.grad (100x): fail_accuracy, worst of 1 failing in 2 keys; {BRIEF}",
    ]
    names = [each.get("name") for each in tree.iter("property") if each.get("value") == FULL]
    assert names == ["place", "place", "flaky_place"]


def test_a_modules_name_stays_text(command):
    failure = result("A", placed(replace(KERNEL, module=HOSTILE)))
    done = command("report r.json --junit r.xml --csv out", r=run(failure))
    assert "\x1b" not in done.out
    assert "<img src=x" in ET.parse("r.xml").find(".//property[@name='place']").get("value")
    assert len(next(Path("out").rglob("*.csv")).read_text().splitlines()) == 2
    assert "<img" not in CheckResult(failure.case, failure.decisive)._repr_html_()


def test_a_checks_result_has_its_places():
    checked = CheckResult(result("A").case, placed(KERNEL))
    assert (bool(checked), checked.failing_keys, checked.places) == (False, [], (KERNEL,))
    assert FULL in checked._repr_html_()


def test_a_proof_comes_back_from_strict_json(tmp_path):
    places = (KERNEL, replace(GRAPH, error=None), replace(GRAPH, error=math.inf))
    proof = replace(WHOLE, graph_resolution=math.inf, places=places, gap="a gap")
    saved = run(result("A", replace(placed(), proof=proof), case={"end_to_end_only": True}))
    write_run(path := tmp_path / "r.json", saved)
    assert read_run(path) == saved
    (case,) = json.loads(path.read_text(), parse_constant=pytest.fail)["cases"]
    assert case["places"] == case["attempts"][0]["proof"]["places"]
    assert case["places"][0]["operators"] == ["sum", "mul"]


def test_regressions_without_keys_are_grouped_by_place(command):
    renamed = replace(KERNEL, kernel="triton_red_fused_sum_9")
    new = run(result("A", placed(KERNEL)), result("B", placed(renamed)))
    done = command("compare old.json new.json", old=run(result("A"), result("B")), new=new)
    assert done.code == 1
    assert done.rows("Regressions by")[1:] == ["no key: backward kernel in blocks.2.norm 2 A, B"]


@pytest.mark.parametrize(
    ("before", "now", "code"),
    [
        (failing("A", "w.grad").decisive, placed(KERNEL, keys=["w.grad"]), 0),
        (failing("A", "w.grad").decisive, placed(KERNEL), 1),
        (placed(KERNEL), placed(replace(KERNEL, kernel="renamed")), 0),
        (placed(KERNEL), placed(GRAPH), 1),
    ],
)
def test_whether_a_failure_is_still_the_one_that_was_expected(command, before, now, code):
    old = run(result("A", before, outcome=Outcome.EXPECTED_FAILURE))
    assert command("compare old.json new.json", old=old, new=run(result("A", now))).code == code
