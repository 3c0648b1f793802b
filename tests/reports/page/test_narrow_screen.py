"""The page on a phone, and in a window that changes size."""

from pytest_e2e_accuracy.case import DTYPES, MODES
from pytest_e2e_accuracy.result import Verdict
from tests.reports.page.reader import CATEGORY, DESKTOP, PHONE, Page
from tests.reports.page.runs import LONG_KEY, NIGHT
from tests.reports.samples import attempt, key, result, run

SCROLLS_SIDEWAYS = "node.scrollWidth > node.clientWidth"


def test_a_keys_name_is_readable_and_its_figures_stay_under_their_headings(page: Page) -> None:
    page.resize(PHONE)
    page.load(NIGHT, f"{CATEGORY}::Albert")
    assert page.each(".keys td:nth-child(2)")[0] == LONG_KEY
    name = page.box(".keys td:nth-child(2)")
    assert name["width"] > 300
    assert name["height"] < 45
    for column in range(3, 8):
        heading, figure = (page.box(f".keys {tag}:nth-child({column})") for tag in ("th", "td"))
        assert heading["right"] == figure["right"]
    assert not any(page.each("html, #detail, .keys td", SCROLLS_SIDEWAYS))


def test_the_summary_fits(page: Page) -> None:
    page.resize(PHONE)
    page.load(NIGHT)
    assert not any(page.each("html, #detail", SCROLLS_SIDEWAYS))
    assert max(page.each("#detail td", "node.offsetHeight")) < 60


def test_a_tapped_case_comes_into_view_and_a_wide_map_keeps_its_names(page: Page) -> None:
    page.resize(PHONE)
    places = [{"dtype": dtype, "mode": mode} for dtype in DTYPES for mode in MODES]
    page.load(run(*(result(f"M{n}", case=place) for n in range(30) for place in places)))
    page.tap("#grid tbody td:last-child a")
    page.wait_for("M0 amp_fp16 inference")
    assert 0 <= page.box("#detail h2")["top"] < page.box(".plot")["bottom"] < 900
    assert page.box("#grid tbody th")["left"] >= 0


def test_a_tap_near_a_mark_picks_its_key_among_hundreds(page: Page) -> None:
    keys = [key(f"layer.{n}.grad", 0.9 if n == 100 else 1e-4) for n in range(600)]
    keys[400] = key("layer.400.grad", 0.1, verdict=Verdict.UNCHECKED)
    page.resize(PHONE)
    page.load(run(result("Wide", attempt(*keys))), f"{CATEGORY}::Wide")
    assert page.find(".readout b").text == "layer.100.grad"
    page.tap(".plot path.unchecked", aside=5)
    page.wait_until(lambda: page.find(".readout b").text == "layer.400.grad")
    page.tap(".keys tr.fail")
    page.wait_until(lambda: page.find(".readout b").text == "layer.100.grad")


def test_the_plot_is_redrawn_at_a_new_width_and_keeps_its_key(page: Page) -> None:
    page.load(NIGHT, f"{CATEGORY}::Albert")
    page.tap(".plot path.pass")
    for width in (PHONE, DESKTOP):
        page.resize(width)
        page.wait_until(lambda: page.each(".plot", "node.getScreenCTM().a.toFixed(3)") == ["1.000"])
        plot, cursor, mark = map(page.box, (".plot", ".cursor", ".plot path.pass"))
        assert plot["right"] - page.box(".plot path.limit")["right"] < 12
        assert mark["left"] < cursor["left"] < mark["right"]
        assert page.find(".readout b").text == "logits"
