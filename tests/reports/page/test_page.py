"""The page, in a real browser."""

import math

from selenium.webdriver.common.action_chains import ActionChains
from selenium.webdriver.common.keys import Keys

from pytest_e2e_accuracy.case import DTYPES, MODES
from pytest_e2e_accuracy.result import Outcome, Status, Triage, Verdict
from tests.reports.page.reader import CATEGORY
from tests.reports.samples import ENVIRONMENT, HOSTILE, attempt, failing, flaky, key, result, run

ALBERT_KEYS = (
    key("logits", 0.0),
    key("embed.grad", 0.4),
    key("noisy.grad", verdict=Verdict.UNCHECKED),
    key("kink.grad", second_look=True),
    key("nan.grad", math.inf),
)
TRIAGE = Triage(stage="inductor", module="encoder.norm", cause="a masked reduction")
RUN = run(
    result("Albert", attempt(*ALBERT_KEYS), triage=TRIAGE),
    result("Albert", case={"mode": "inference"}),
    flaky("Bert"),
    failing("Deberta", outcome=Outcome.EXPECTED_FAILURE, reason="known"),
    result("Gone", attempt(status=Status.SKIPPED)),
    result("T5", attempt(status=Status.CRASH, message="SIGSEGV", output_tail="last words")),
    lost=["huggingface_amp_bf16_training::Bert"],
    case_environments={f"{CATEGORY}::T5": ENVIRONMENT | {"os": "Ubuntu 24.04"}},
)


def test_the_heat_map_needs_no_colour_and_can_be_filtered(page):
    page.load(RUN)
    assert page.rows("#grid tbody tr") == [
        ["Albert", "✕ ∞*", "", "✓ 0.03"],
        ["T5", "✕ crash", "", ""],
        ["Bert", "↻ 0.03", "? lost", ""],
        ["Deberta", "≈ 100", "", ""],
        ["Gone", "\N{EN DASH} skip", "", ""],
    ]
    assert page.find("#settings").text.startswith("size tiny, tolerance 1")
    assert "Triage: a masked reduction (1 case)" in page.each("#detail h3")

    page.find("#outcomes .failed").click()
    assert page.each("#grid tbody th") == ["Albert", "T5"]
    page.find("#outcomes .failed").click()
    page.choose("#mode", "training")
    assert page.find("#shown").text == "6 of 7 cases shown."
    page.find("#search").send_keys("DENSE.bias")
    assert page.each("#grid tbody th") == ["Bert"]


def test_a_case_plots_every_key_against_eager_and_the_limit(page):
    page.load(RUN)
    text = page.open("Albert")
    command = RUN.results[0].case.reproduce_command()
    for expected in ("encoder.norm", "cleared on a second look", "1 key unchecked", command):
        assert expected in text
    assert page.each(".keys tbody td:nth-child(2)")[:3] == ["nan.grad", "embed.grad", "noisy.grad"]

    def marks(series):
        (path,) = page.each(f".plot path.{series}", "node.getAttribute('d')")
        return path.count("M")

    assert [marks(name) for name in ("eager", "pass", "fail", "unchecked")] == [5, 2, 2, 1]
    limit, failures, eager = (page.find(f".plot path.{n}").rect for n in ("limit", "fail", "eager"))
    assert failures["y"] + failures["height"] < limit["y"] < eager["y"]

    page.choose(".controls select", "model order")
    page.find(".controls input").send_keys("n")
    assert page.each(".keys tbody tr", "node.className") == ["unchecked", "pass", "fail"]

    unchecked = page.find(".plot path.unchecked")
    ActionChains(page.browser, duration=0).move_to_element(unchecked).perform()
    assert page.find(".readout b").text == "noisy.grad"


def test_attempts_the_keyboard_and_links_to_a_case(page):
    page.load(RUN)
    text = page.open("T5")
    assert "last words" in text
    assert "Ubuntu 24.04" in text
    page.browser.switch_to.active_element.send_keys(Keys.ARROW_DOWN)
    page.wait_for("Flaky: passed on attempt 2")
    page.browser.refresh()
    page.wait_for("Flaky: passed on attempt 2")
    assert "worst dense.bias.grad" in page.find(".verdict").text
    page.find(".attempts button:last-child").click()
    assert page.find(".verdict").text == "pass"


def test_variants_have_rows_of_their_own_and_their_skips_must_be_asked_for(page):
    skip = result("A", attempt(status=Status.SKIPPED), case={"variant": "export"})
    wrong = failing("A", case={"variant": "eager_device"})
    page.load(run(result("A"), wrong, skip, lost=[f"{CATEGORY}_ddp::A"]))
    assert page.each(
        "#grid tbody tr", "[...node.cells].map(cell => cell.innerText.split(/\\s+/))"
    ) == [
        [["A", "eager_device"], ["✕", "100"]],
        [["A", "ddp"], ["?", "lost"]],
        [["A"], ["✓", "0.03"]],
    ]
    page.find("#grid a.failed").click()
    page.wait_for("A float16 training eager_device on cuda")
    assert page.each(".keys th")[2:4] == ["cuda eager", "cpu eager"]
    assert "compiled" not in page.find("#detail").text
    page.choose("#variant", "export")
    assert page.each("#grid a", "node.className") == ["skipped"]


def test_names_stay_text(page):
    found = Triage(module=HOSTILE, cause=HOSTILE)
    failure = failing(HOSTILE, HOSTILE, triage=found, reason=HOSTILE)
    page.load(run(failure, environment={"meta": {HOSTILE: HOSTILE}}, started=HOSTILE))
    assert page.each("#grid tbody th") == [HOSTILE]
    assert page.each("img") == []
    page.open("<")
    assert page.each(".keys td:nth-child(2)") == [HOSTILE]
    assert page.each("img") == []


def test_a_large_run_stays_small_and_draws_keys_only_on_request(page):
    many_keys = attempt(*(key(f"layer.{n}.weight.grad", 1e-5 * n) for n in range(1500)))
    results = [
        result(f"M{number}", case={"dtype": dtype, "mode": mode})
        for number in range(500)
        for dtype in DTYPES
        for mode in MODES
    ]
    page.load(run(result("Wide", many_keys), *results))
    assert page.path.stat().st_size < 1_000_000
    assert len(page.each("#grid a")) == 5001
    page.open("Wide")
    assert len(page.each(".keys tbody tr")) < 20
    page.find("#detail .more").click()
    assert len(page.each(".keys tbody tr")) == 1500
