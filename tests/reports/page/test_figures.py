"""The keys of an open case: their order, their figures, and how many show."""

import math

import pytest

from pytest_e2e_accuracy.result import Finding, Verdict
from tests.reports.page.reader import CATEGORY, Page
from tests.reports.page.runs import LONG_KEY, NEAR_TIES, NOISY
from tests.reports.samples import attempt, key, result, run


def open_keys(page: Page, *keys: Finding) -> list[list[str]]:
    page.load(run(result("A", attempt(*keys))), f"{CATEGORY}::A")
    return page.rows(".keys tbody tr")


def test_the_headlines_worst_key_leads_the_table_and_the_plot(page: Page) -> None:
    rows = open_keys(page, *NEAR_TIES)
    assert f"worst {LONG_KEY} " in page.find(".verdict").text
    assert [row[1] for row in rows] == attempt(*NEAR_TIES).failing_keys
    assert page.find(".readout b").text == rows[0][1] == LONG_KEY


def test_a_resting_mouse_does_not_take_the_plot_off_the_worst_key(page: Page) -> None:
    page.load(run(*(result(model, attempt(*NEAR_TIES)) for model in "AB")))
    page.open("A")
    page.find(".keys tbody tr:nth-child(3)").click()
    assert page.find(".readout b").text != LONG_KEY
    page.browser.execute_script("location.hash = arguments[0]", f"case={CATEGORY}::B")
    page.wait_for("B float16")
    page.wait_until(lambda: page.each(".keys tbody tr:hover"))
    assert page.find(".readout b").text == LONG_KEY


def test_the_map_sorts_near_ties_too(page: Page) -> None:
    page.load(run(*(result(f"M{n}", attempt(key("out", 0.4 + n * 1e-7))) for n in range(3))))
    assert page.each("#grid tbody th") == ["M2", "M1", "M0"]


@pytest.mark.parametrize(
    ("failing", "shown", "hidden"),
    [
        (18, 18, "8 more keys hidden: 7 unchecked, 1 passing."),
        (40, 8, "40 more keys hidden: 32 failing, 7 unchecked, 1 passing."),
    ],
)
def test_failing_keys_show_or_are_said_to_be_hidden(
    page: Page, failing: int, shown: int, hidden: str
) -> None:
    failures = [key(f"layer.{n}.grad", 0.4) for n in range(failing)]
    assert len(open_keys(page, key("logits"), *NOISY, *failures)) == shown
    assert page.find(".rest").text.startswith(hidden)
    page.find(".rest button").click()
    assert len(page.each(".keys tbody tr")) == failing + 8
    assert page.each(".rest") == []


def test_keys_are_filtered_by_verdict_and_no_match_is_said(page: Page) -> None:
    open_keys(page, key("logits"), *NOISY)
    page.find(".controls input").send_keys("unchecked")
    assert page.each(".keys tbody tr", "node.className") == ["unchecked"] * 7
    page.find(".controls input").send_keys(" logits")
    assert page.each("#detail .notice") == ["No key matches."]


@pytest.mark.parametrize(
    ("error", "allowed", "written", "multiple"),
    [
        (0.25, 2.5 * 2**-19, "2.5e-1", "52429"),
        (0.12496, 0.1, "1.2e-1", "1.2"),
        (0.05549, 1e-3, "5.5e-2", "55"),
        (300.0, 1e-6, "3.0e+2", "3e+08"),
    ],
)
def test_a_figure_is_rounded_once_and_reads_the_same_everywhere(
    page: Page, error: float, allowed: float, written: str, multiple: str
) -> None:
    (row,) = open_keys(page, key("out", error, allowed=allowed))
    assert (row[2], row[5]) == (written, multiple)
    assert f"compiled {written}," in page.find(".readout").text
    assert page.find(".verdict").text.endswith(f"({multiple}x)")
    assert page.find("#grid a").text == f"✕ {multiple}"


def test_resolution_is_explained(page: Page) -> None:
    open_keys(page, key("logits"))
    assert "resolution is the smallest error" in page.find("#detail").text


def test_figures_that_are_not_finite(page: Page) -> None:
    rows = open_keys(
        page,
        key("nan", math.nan, verdict=Verdict.FAIL),
        key("inf", math.inf),
        key("missing", None, eager_error=None, allowed=None, resolution=None),
        key("both", math.inf, eager_error=math.inf, allowed=math.inf, verdict=Verdict.UNCHECKED),
        key("exact", 0.0, eager_error=0.0, allowed=0.0),
    )
    none = "\N{EN DASH}"
    assert [row[1:6] for row in rows] == [
        ["nan", "NaN", "1.0e-3", "4.0e-3", "NaN"],
        ["inf", "inf", "1.0e-3", "4.0e-3", "∞"],
        ["missing", none, none, none, "∞"],
        ["both", "inf", "inf", "inf", "NaN"],
        ["exact", "0", "0", "0", ""],
    ]
    assert page.find("#grid a").text == "✕ NaN*"
    (failures,) = page.each(".plot path.fail", "node.getAttribute('d')")
    assert failures.count("M") == 3
    assert page.box(".plot path.fail")["height"] < 15
