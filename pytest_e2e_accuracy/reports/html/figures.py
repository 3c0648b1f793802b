"""Figures as the page shows them. They are rounded here, once, and the scripts only print them."""

from __future__ import annotations

import math
import re
import sys

from pytest_e2e_accuracy.reports import phrases
from pytest_e2e_accuracy.result import Finding, Verdict


def error(value: float | None) -> str | None:
    if value is None:
        return None
    if math.isnan(value):
        return "NaN"
    return re.sub(r"(?<=e[+-])0", "", phrases.figure(value)) if value else "0"


def multiple(finding: Finding) -> str:
    """The error as a multiple of the limit, in the headline's digits."""
    ratio = finding.ratio
    if finding.verdict is not Verdict.FAIL and (finding.error is None or not finding.allowed):
        return ""
    if not math.isfinite(ratio):
        return "NaN" if math.isnan((finding.error or 0) / (finding.allowed or 1)) else "∞"
    return phrases.multiple(ratio).removesuffix("x") if ratio > 1 else f"{ratio:.2f}"


def severity(finding: Finding) -> float:
    """The unrounded multiple, as a finite number to sort by."""
    if math.isfinite(finding.ratio):
        return finding.ratio
    return sys.float_info.max if finding.verdict is Verdict.FAIL else 0.0
