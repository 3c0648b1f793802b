"""Each kind of case, from its button to its cell and its pane."""

from dataclasses import replace

import pytest

from pytest_e2e_accuracy.reports.merge import merge
from tests.reports.page.reader import CATEGORY, Page
from tests.reports.page.runs import NIGHT
from tests.reports.samples import (
    ENVIRONMENT,
    HOSTILE,
    KERNEL,
    NO_GRAPHS,
    WHOLE,
    attempt,
    failing,
    key,
    placed,
    result,
    run,
)


@pytest.mark.parametrize(
    ("outcome", "cell", "badge", "said"),
    [
        ("lost", "? lost", "? lost", "It was selected, and never finished."),
        ("flaky", "↻ 0.03", "↻ flaky", "worst dense.bias.grad (10x)"),
        ("newly_passing", "↑ 0.03", "↑ newly passing", "Rule or baseline: was broken"),
        ("expected_failure", "≈ 100", "≈ expected failure", "upstream softmax bug"),
        ("skipped", "\N{EN DASH} skip", "\N{EN DASH} skipped", "no ranks"),
    ],
)
def test_an_outcome(page: Page, outcome: str, cell: str, badge: str, said: str) -> None:
    page.load(NIGHT)
    page.find(f"#outcomes .{outcome}").click()
    assert set(page.each("#grid a")) == {cell}
    page.find("#grid a").click()
    page.wait_for(said)
    assert page.find(".badge").text == badge


def test_a_failure_with_places_and_no_key(page: Page) -> None:
    page.load(run(result("A", placed(KERNEL, replace(KERNEL, module=HOSTILE))), result("B")))
    page.search("fused_sum_3")
    assert page.each("#grid a") == ["✕ 7.5"]
    page.open("A")
    first, second = page.each(".places li")
    assert first.endswith("in blocks.2.norm (sum, mul): error 3.0e-02, allowed 4.0e-03, 7.5x")
    assert HOSTILE in second
    assert page.each("img") == []


def test_each_pass_says_how_sharp_it_was(page: Page) -> None:
    proofs = {"A": WHOLE, "B": replace(WHOLE, gap="one graph draws"), "C": NO_GRAPHS, "D": None}
    page.load(run(*(result(m, attempt(key("loss"), proof=p)) for m, p in proofs.items())))
    assert page.each("#grid a small") == ["92% 1.6e-2", "92%† 1.6e-2", "e2e 4.0e-3"]
    assert page.each("#grid a", "node.title")[2].endswith("aot_eager hands over no graphs.")
    assert page.summary()["Sharpness of the run's 4 passes"][0].startswith("92% of 200 kernel")
    assert "1.0e-09 in a graph, 1.6e-02 in a kernel, 4.0e-03 end to end" in page.open("A")


def test_a_triaged_case_is_linked_from_its_cause(page: Page) -> None:
    page.load(NIGHT)
    page.find("#detail li:nth-child(2) a").click()
    page.wait_for("Electra float16 training")
    facts = dict(page.each("#detail dt", "[node.textContent, node.nextSibling.textContent]"))
    assert (facts["module"], facts["kernel"]) == ("encoder.norm", "not found")
    assert facts["repro"] == "electra.py"


def test_a_link_to_a_combined_variant_survives_a_reload(page: Page) -> None:
    page.load(run(result("A"), failing("A", case={"variant": "ddp+dynamic"})))
    page.find("#detail td a").click()
    page.browser.refresh()
    page.wait_for("A float16 training ddp+dynamic")
    assert page.each("#grid [aria-current]") == ["✕ 100"]


def test_a_merged_run_shows_its_losses_and_each_cases_own_machine(page: Page) -> None:
    ids = tuple(f"{CATEGORY}::{model}" for model in "ABC")
    other = ENVIRONMENT | {"os": "Debian 13"}
    first = run(result("A"), shard=(1, 3), all_shards=ids)
    second = run(failing("B"), shard=(2, 3), all_shards=ids, environment=other)
    page.load(merge({"1.json": first, "2.json": second}))
    assert page.find("#tally").text == "3 cases: 1 passed, 1 failed, 1 lost, 1 lost shard"
    summary = page.summary()
    assert summary["Lost: selected, and never finished"] == [
        f"missing shard 3/3 of {CATEGORY}",
        f"{CATEGORY}: C",
    ]
    assert summary["Another environment ran 1 case"] == [
        f"{CATEGORY}: B",
        "os | Ubuntu 22.04 | Debian 13",
    ]
    assert "Debian 13" in page.open("B")
    assert "Debian 13" not in page.open("A")
