"""Uses the page in a real browser, as its reader would."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from selenium import webdriver
from selenium.webdriver.common.action_chains import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.remote.webelement import WebElement
from selenium.webdriver.support.ui import Select, WebDriverWait

from pytest_e2e_accuracy.reports.html import write_html
from pytest_e2e_accuracy.result import RunResults

CATEGORY = "huggingface_float16_training"
DESKTOP, PHONE = 1500, 400
PATIENCE = 60


class Page:
    def __init__(self, browser: webdriver.Chrome, path: Path) -> None:
        self.browser, self.path = browser, path

    def load(self, saved: RunResults, case_id: str = "") -> None:
        """With an id, by a link to that case."""
        write_html(self.path, saved)
        fragment = f"#{urlencode({'case': case_id})}" if case_id else ""
        self.browser.get(self.path.as_uri() + fragment)
        self.wait_for("Summary")

    def resize(self, width: int) -> None:
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def find(self, selector: str) -> WebElement:
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def each(self, selector: str, expression: str = "node.textContent") -> list[Any]:
        script = f"return [...document.querySelectorAll(arguments[0])].map(node => {expression})"
        return self.browser.execute_script(script, selector)

    def box(self, selector: str) -> dict[str, float]:
        """Where it is in the window."""
        return self.each(selector, "node.getBoundingClientRect().toJSON()")[0]

    def rows(self, selector: str) -> list[list[str]]:
        return self.each(selector, "[...node.cells].map(cell => cell.textContent)")

    def summary(self) -> dict[str, list[str]]:
        """By title, each section's lines and rows."""
        lines = (
            "[...node.querySelectorAll('li, tbody tr')].map(line => "
            "line.cells ? [...line.cells].map(c => c.textContent).join(' | ') : line.textContent)"
        )
        return dict(self.each("#detail section", f"[node.firstChild.textContent, {lines}]"))

    def wait_until(self, condition: Callable[[], object]) -> None:
        WebDriverWait(self.browser, PATIENCE, 0.05).until(lambda _: condition())

    def wait_for(self, text: str) -> None:
        self.wait_until(lambda: text in self.each("#detail")[0])

    def wait_for_paint(self) -> None:
        script = "requestAnimationFrame(() => requestAnimationFrame(arguments[0]))"
        self.browser.execute_async_script(script)

    def open(self, model: str) -> str:
        self.find(f'#grid a[title^="{CATEGORY}::{model}"]').click()
        self.wait_until(lambda: self.each("#detail h2")[0].startswith(model))
        return self.each("#detail")[0]

    def search(self, words: str) -> None:
        self.find("#search").send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.DELETE, words)

    def choose(self, selector: str, option: str) -> None:
        Select(self.find(selector)).select_by_visible_text(option)

    def press(self, key: str) -> None:
        """Wherever the focus is."""
        ActionChains(self.browser).send_keys(key).perform()

    def tap(self, selector: str, aside: int = 0) -> None:
        """A finger, unlike a mouse, does not move there first."""
        script = "arguments[0].scrollIntoView({block: 'center'})"
        self.browser.execute_script(script, self.find(selector))
        self.wait_for_paint()
        box = self.box(selector)
        point = {"x": box["x"] + box["width"] / 2 + aside, "y": box["y"] + box["height"] / 2}
        for kind, points in (("touchStart", [point]), ("touchEnd", [])):
            touch = {"type": kind, "touchPoints": points}
            self.browser.execute_cdp_cmd("Input.dispatchTouchEvent", touch)
