"""One check as a notebook shows it: its text and a plot, with no script, which some would drop."""

from __future__ import annotations

import math
import xml.etree.ElementTree as ET

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.reports import escape, phrases
from pytest_e2e_accuracy.reports.text import describe_attempt
from pytest_e2e_accuracy.result import Attempt, Verdict

_WIDTH, _HEIGHT, _LEFT, _EDGE = 720, 240, 48, 24
_COLOURS = {Verdict.PASS: "#2a7ab9", Verdict.FAIL: "#d62728", Verdict.UNCHECKED: "#d98c00"}
_GREY = "#888"


def as_html(case: Case, attempt: Attempt) -> str:
    page = ET.Element("div")
    ET.SubElement(page, "pre").text = describe_attempt(case, attempt)
    if attempt.findings:
        page.append(_plot(attempt, *phrases.run_names(case)))
    return ET.tostring(page, encoding="unicode", method="html")


def _plot(attempt: Attempt, judged: str, eager: str) -> ET.Element:
    """Each key's errors, in model order, on a logarithmic scale."""
    figures = (e for f in attempt.findings for e in (f.error, f.eager_error, f.allowed))
    powers = [math.log10(error) for error in figures if error and math.isfinite(error)] or [0.0]
    low, high = math.floor(min(powers)) - 1, math.ceil(max(powers))
    step = (_WIDTH - _LEFT) / len(attempt.findings)
    svg = ET.Element("svg", width=str(_WIDTH), height=str(_HEIGHT), role="img")

    def y(error: float) -> float:
        power = min(max(math.log10(error), low), high) if error > 0 else low
        return _EDGE + (_HEIGHT - 2 * _EDGE) * (high - power) / (high - low)

    def draw(tag: str, text: str = "", parent: ET.Element = svg, **values: float | str) -> None:
        shown = {k: v if isinstance(v, str) else f"{v:.1f}" for k, v in values.items()}
        ET.SubElement(parent, tag, shown).text = text

    legend = f"Error relative to float64. Dot: {judged}. Ring: {eager}. Line: limit."
    draw("text", legend, x=_LEFT, y=12, fill=_GREY)
    for power in range(high, low - 1, -1 - (high - low) // 8):
        draw("text", f"1e{power}", x=0, y=y(10.0**power) + 4, fill=_GREY)
    for number, finding in enumerate(attempt.findings):
        key, x = ET.SubElement(svg, "g"), _LEFT + (number + 0.5) * step
        draw("title", escape.one_line(f"{finding.key}: {finding.verdict}"), key)
        radius = 4 if finding.verdict is Verdict.FAIL else min(max(step / 2.4, 1.3), 3.4)
        if finding.allowed is not None:
            limit = y(finding.allowed)
            draw(
                "line", "", key, x1=x - step / 2, x2=x + step / 2, y1=limit, y2=limit, stroke=_GREY
            )
        if finding.eager_error is not None:
            draw(
                "circle",
                "",
                key,
                cx=x,
                cy=y(finding.eager_error),
                r=radius,
                fill="none",
                stroke=_GREY,
            )
        if finding.error is not None:
            draw(
                "circle",
                "",
                key,
                cx=x,
                cy=y(finding.error),
                r=radius,
                fill=_COLOURS[finding.verdict],
            )
    return svg
