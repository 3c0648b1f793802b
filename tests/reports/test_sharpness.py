"""What a pass is worth: how sharp it was, and whether checks were turned off."""

from dataclasses import replace
from pathlib import Path

import pytest

from pytest_e2e_accuracy.reports.incumbent_csv import read_csvs
from pytest_e2e_accuracy.reports.text import describe
from pytest_e2e_accuracy.result import Proof, Verdict
from tests.reports.samples import KERNEL, NO_GRAPHS, WHOLE, attempt, key, placed, result, run

FAULT = "Smallest fault that would have shown"
GRAPHS_ONLY = Proof(graph_resolution=1e-9, gap="mine hands over no kernels")
WEAK = {"end_to_end_only": True}


def passes(*proofs):
    loss = key("loss", resolution=0.13)
    return [result(f"M{n}", attempt(loss, proof=proof)) for n, proof in enumerate(proofs)]


@pytest.mark.parametrize(
    ("proof", "lines"),
    [
        (
            replace(WHOLE, kernel_calls=1000, kernels_judged=999),
            [
                "99% of 1000 kernel calls judged.",
                f"{FAULT}: 1.0e-09 in a graph, 1.6e-02 in a kernel, 1.3e-01 end to end.",
            ],
        ),
        (
            GRAPHS_ONLY,
            [
                f"{FAULT}: 1.0e-09 in a graph, 1.3e-01 end to end.",
                "Not all was proved: mine hands over no kernels.",
            ],
        ),
        (
            NO_GRAPHS,
            [
                f"{FAULT}: 1.3e-01 end to end.",
                "Only the end-to-end check was made: aot_eager hands over no graphs.",
            ],
        ),
        (None, []),
    ],
)
def test_one_pass(proof, lines):
    assert [line.strip() for line in describe(*passes(proof)).splitlines()[2:-2]] == lines


def test_unchecked_keys_count_as_blind():
    blind = [key(name, verdict=Verdict.UNCHECKED, resolution=None) for name in "ab"]
    assert "none end to end." in describe(result("A", attempt(key("c"), *blind, proof=WHOLE)))


def test_the_summary_speaks_of_the_passes_alone(command):
    others = (replace(WHOLE, kernel_resolution=size, kernels_judged=80) for size in (1e-3, 0.5))
    results = passes(WHOLE, *others, NO_GRAPHS, NO_GRAPHS, GRAPHS_ONLY, None)
    failure = result("F", replace(placed(), proof=replace(WHOLE, places=(KERNEL,))))
    assert command("report r.json", r=run(*results, failure)).rows("Sharpness of the run's 7") == [
        f"84% of 300 kernel calls judged. {FAULT} (median): "
        "1.0e-09 in a graph, 1.6e-02 in a kernel, 1.3e-01 end to end.",
        "3 had only the end-to-end check, and 1 had a gap in the checks of graphs and kernels. "
        "Commonest reason (2): aot_eager hands over no graphs.",
    ]


def test_results_without_proofs_say_nothing_of_them(command):
    out = command("report r.json", r=run(*passes(None))).out
    assert "backend inductor, seed 0\n\nEnvironment" in out


def test_turning_checks_off_is_recorded(command):
    saved = run(result("A"), result("B", case=WEAK))
    command("report r.json --csv out --junit r.xml", r=saved)
    assert (
        command("report r.json")
        .rows("2 cases")[0]
        .endswith("seed 0, checks all and end-to-end only")
    )
    assert [r.case.end_to_end_only for r in read_csvs(Path("out")).results] == [False, True]
    assert Path("r.xml").read_text().count('name="checks" value="end-to-end only"') == 1
    assert "seed 0, end-to-end only." in describe(saved.results[1])


def test_compare_warns_of_it_and_history_keeps_it_apart(command):
    old = run(result("A", placed(KERNEL)), started="2026-03-01")
    new = run(result("A", case=WEAK), started="2026-03-02")
    done = command("compare old.json new.json", old=old, new=new)
    assert "checks differs in 1 case: all in old.json, end-to-end only in new.json" in done.out
    rates = command("history .").rows("Rates")[1:]
    assert [row.split("::")[1].split(" of ")[0] for row in rates] == [
        "A, checks all 1",
        "A, checks end-to-end only 0",
    ]
