"""Tells a kernel's result whose terms cancel from one that rounding has really swamped.

Both are smaller than their rounding error. But a fault in the terms of the first would still show.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from pytest_e2e_accuracy.checker.model.tensors import with_same_strides
from pytest_e2e_accuracy.checker.proof.draws import Draws
from pytest_e2e_accuracy.checker.proof.evaluation import InFloat64
from pytest_e2e_accuracy.checker.proof.final_graph import Piece
from pytest_e2e_accuracy.checker.proof.small_terms import is_rounded, leading_to_integers
from pytest_e2e_accuracy.checker.proof.wide import Wide
from pytest_e2e_accuracy.checker.verdict.criterion import SWAMPED
from pytest_e2e_accuracy.result import Finding, Verdict

_FAULT = 2.0**-5


def cleared_by_their_terms(
    findings: Mapping[fx.Node, Finding],
    piece: Piece,
    given: Mapping[fx.Node, Any],
    draws: Draws,
    wide: Wide,
) -> dict[fx.Node, Finding]:
    """The swamped results that would be beyond their bound, were each input a little off."""
    swamped = {node: finding for node, finding in findings.items() if finding.note == SWAMPED}
    if not swamped or leading_to_integers(piece):
        return {}
    generator = torch.Generator(wide.device).manual_seed(0)

    def off(memory: Tensor) -> Tensor:
        values: Tensor = wide.of(memory)
        signs = torch.empty_like(values).bernoulli_(0.5, generator=generator) * 2 - 1
        return values.addcmul(values, signs, value=_FAULT)

    faulty = {n: with_same_strides(v, off) if is_rounded(v) else v for n, v in given.items()}
    exact, moved = (InFloat64(draws, wide).run(piece, inputs) for inputs in (given, faulty))
    cleared = {}
    for node, finding in swamped.items():
        size, shift = float(exact[node].norm()), float(torch.dist(moved[node], exact[node]))
        if 0 < (bound := (finding.allowed or 0) * size) < shift < float("inf"):
            resolution = _FAULT * bound / shift
            cleared[node] = replace(finding, verdict=Verdict.PASS, resolution=resolution, note="")
    return cleared
