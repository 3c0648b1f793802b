"""Figures as the page shows them. They are rounded here, once, and the scripts only print them."""

from __future__ import annotations

import math
import re
import sys

from pytest_e2e_accuracy.reports import phrases, sharpness
from pytest_e2e_accuracy.result import Attempt, Finding, Status, Verdict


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


def sharpness_of(attempt: Attempt) -> str:
    """For a pass's cell: the share of kernel calls judged, and the smallest fault to show."""
    if attempt.status is not Status.PASS or not (proof := attempt.proof):
        return ""
    if proof.kernels_judged and proof.kernel_resolution is not None:
        label = sharpness.share_judged([proof]) + "†" * bool(proof.gap)
        size: float | None = max(proof.kernel_resolution, proof.graph_resolution or 0)
    else:
        label, size = "e2e", sharpness.end_to_end(attempt)
    return f"{label} {error(size)}" if size is not None and math.isfinite(size) else label


def severity(finding: Finding) -> float:
    """The unrounded multiple, as a finite number to sort by."""
    if math.isfinite(finding.ratio):
        return finding.ratio
    return sys.float_info.max if finding.verdict is Verdict.FAIL else 0.0
