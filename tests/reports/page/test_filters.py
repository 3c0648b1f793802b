"""The search and the filters narrow the whole page."""

from dataclasses import replace

import pytest

from pytest_e2e_accuracy.reports import environments, phrases
from pytest_e2e_accuracy.reports.overview import overview
from pytest_e2e_accuracy.result import RunResults
from tests.reports.page.reader import CATEGORY, PHONE, Page
from tests.reports.page.runs import NIGHT


def terminal_summary(run: RunResults) -> dict[str, list[str]]:
    sections = [*overview(run)[1:], *environments.machine_sections(run)]
    return {s.title: [*s.lines, *map(" | ".join, s.rows)] for s in sections}


def test_the_summary_is_the_terminals(page: Page) -> None:
    page.load(NIGHT)
    assert list(page.summary().items()) == list(terminal_summary(NIGHT).items())


@pytest.mark.parametrize("word", ["albert", "bert", "float16_training"])
def test_a_narrowed_summary_is_that_of_a_run_of_those_cases(page: Page, word: str) -> None:
    whole = replace(NIGHT, lost_shards=(), case_environments={})
    part = replace(
        whole,
        results=tuple(result for result in whole.results if word in result.case.id.lower()),
        selected=tuple(id_ for id_ in whole.selected if word in id_.lower()),
    )
    page.load(whole)
    page.search(word)
    assert page.summary() == terminal_summary(part)
    assert page.find("#tally").text == phrases.tally(part).replace(" cases", " of 15 cases")


def test_a_shared_cause_gives_the_findings_of_a_case_that_is_left(page: Page) -> None:
    page.load(NIGHT)
    page.search("electra")
    summary = page.summary()
    assert "repro: electra.py" in summary["Triage: a masked sum (1 case)"]
    # Nobody knows whether the missing shard had a match.
    assert summary["Lost: selected, and never finished"] == ["missing shard 2/2 of huggingface"]
    assert not any("Another environment" in title for title in summary)


def test_a_button_counts_what_it_would_show(page: Page) -> None:
    page.load(NIGHT)
    page.choose("#mode", "training")
    page.search("bert")
    counts = page.each("#outcomes button:not([data-empty])")
    assert counts == ["✕ failed 1", "↻ flaky 1", "≈ expected failure 1", "\N{EN DASH} skipped 1"]
    assert page.find("#outcomes .passed").text == "✓ passed 0"
    page.find("#outcomes .flaky").click()
    assert page.each("#outcomes button:not([data-empty])") == counts
    assert page.find("#tally").text == "1 of 15 cases: 1 flaky"
    assert page.summary()["Variants"] == ["none | 1 case: 1 flaky"]


def test_words_that_the_page_shows_find_their_cases(page: Page) -> None:
    models_of = {
        "failed": ["Albert", "Electra", "T5"],
        "lost": ["Whisper", "XLNet"],
        "flaky": ["Bert"],
        "newly passing": ["Llama"],
        "expected failure": ["Deberta"],
        "failed albert": ["Albert"],
        "unchecked": ["GPT2"],
        "noisy.6.grad": ["GPT2"],
        "second look": ["GPT2"],
        "kink.grad": ["GPT2"],
        "Upstream softmax": ["Deberta"],
        "too large": ["Opt"],
        "no ranks": ["Albertddp"],
        "halved": ["Albert", "Bert"],
        "encoder.norm": ["Albert", "Electra"],
        "backward pass": ["Albert"],
        "last words": ["T5"],
        "ubuntu 24.04": ["T5"],
        "52429": ["Albert"],
    }
    page.load(NIGHT)
    found = {}
    for words in models_of:
        page.search(words)
        found[words] = sorted(page.each("#grid tbody th"))
    assert found == models_of


def test_no_match_is_said_and_can_be_undone(page: Page) -> None:
    page.resize(PHONE)
    page.load(NIGHT)
    before = page.box("#search"), page.find("#tally").text, page.summary(), page.rows("#grid tr")
    page.choose("#mode", "inference")
    page.find("#outcomes .passed").click()
    page.search("nothing like it")
    assert page.find("#map .notice").text.startswith("No case matches.")
    assert page.box("#search") == before[0]
    page.find("#map .notice button").click()
    assert (page.find("#tally").text, page.summary(), page.rows("#grid tr")) == before[1:]
    assert page.each(".notice") == []


def test_an_open_case_stays_only_while_it_matches(page: Page) -> None:
    page.load(NIGHT, f"{CATEGORY}::T5")
    page.find("#outcomes .failed").click()
    assert page.find("#detail h2").text.startswith("T5")
    page.search("electra")
    assert page.find("#detail h2").text == "Summary of 1 matching case"
    assert page.each("[aria-current]") == []
    page.browser.back()
    page.wait_for("leave this case out")
    page.find("#detail .notice button").click()
    assert page.each(".notice") == []
    assert page.each("#grid [aria-current]") == ["✕ crash"]
