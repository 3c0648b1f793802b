"""Links to a case, and the arrow keys."""

from collections.abc import Callable

import pytest
from selenium.webdriver.common.keys import Keys

from tests.reports.page.reader import CATEGORY, Page
from tests.reports.page.runs import NIGHT
from tests.reports.samples import HOSTILE, run


def arrive_by_link(page: Page) -> None:
    page.load(NIGHT, f"{CATEGORY}::Albert")


def arrive_by_reload(page: Page) -> None:
    page.load(NIGHT)
    page.open("Albert")
    page.browser.refresh()


def arrive_from_the_summary(page: Page) -> None:
    page.load(NIGHT)
    page.find("#detail td a").click()


def arrive_by_going_back(page: Page) -> None:
    page.load(NIGHT)
    page.open("Albert")
    page.open("GPT2")
    page.browser.back()


def arrive_and_press_a_button(page: Page) -> None:
    page.load(NIGHT)
    page.open("Albert")
    page.find("#detail .more").click()


@pytest.mark.parametrize(
    "arrive",
    [
        arrive_by_link,
        arrive_by_reload,
        arrive_from_the_summary,
        arrive_by_going_back,
        arrive_and_press_a_button,
    ],
)
def test_arrow_keys_move_on_from_the_open_case(page: Page, arrive: Callable[[Page], None]) -> None:
    arrive(page)
    page.wait_for("Albert float16 training")
    page.press(Keys.ARROW_DOWN)
    page.wait_for("Electra float16 training")
    page.press(Keys.ARROW_UP + Keys.ARROW_UP + Keys.ARROW_RIGHT)
    page.wait_for("Albert float16 inference")
    assert page.each("[aria-current]", "node.href") == [page.browser.current_url]


def test_fields_and_the_plot_keep_their_own_arrow_keys(page: Page) -> None:
    arrive_by_link(page)
    address = page.browser.current_url
    page.find(".plot").send_keys(Keys.ARROW_RIGHT)
    assert page.find(".readout b").text == "layer.15.grad"
    for field in ("#search", "#order", ".controls input"):
        page.find(field).send_keys(Keys.ARROW_RIGHT)
    assert page.browser.current_url == address


def test_a_link_to_a_skipped_variant_gives_it_a_row_to_move_from(page: Page) -> None:
    page.load(NIGHT, f"{CATEGORY}_ddp::Albert")
    assert page.each("#grid [aria-current]", "node.className") == ["skipped"]
    page.press(Keys.ARROW_DOWN)
    page.wait_for("Opt float16 training")


def test_a_link_to_an_unknown_case_says_so_and_offers_the_models_others(page: Page) -> None:
    page.load(NIGHT, "huggingface_float32_training::T5")
    assert "has no case huggingface_float32_training::T5." in page.find("#detail .notice").text
    page.find("#detail > ul a").click()
    page.wait_for("last words")
    assert page.each(".notice") == []


def test_an_unknown_name_stays_text(page: Page) -> None:
    page.load(run(), HOSTILE)
    assert page.each(".notice") == ["Nothing ran.", f"This report has no case {HOSTILE}."]
    assert page.each("img") == []
