"""The rule for a tensor whose samples of rounding are at hand, and its bound as plain data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_e2e_accuracy.checker.verdict.comparison import UNSEEN_TIES, compare
from pytest_e2e_accuracy.checker.verdict.criterion import Criterion, Evidence
from pytest_e2e_accuracy.checker.verdict.measure import INFINITE, Target, as_matrix
from pytest_e2e_accuracy.result import Finding

Limits = dict[str, Any]
"""What a script needs to apply the rule without this package. `value` is NaN where unjudged."""


def finding_of(
    value: Tensor, reference: Tensor, samples: Sequence[Tensor], criterion: Criterion
) -> Finding:
    """`samples` are right but for rounding. The first stands for eager."""
    outcome = compare("", "", value, samples[0].to(value.dtype), reference, criterion)
    if isinstance(outcome, Finding):
        return outcome
    for sample in samples:
        outcome.add_sample(sample)
    return outcome.finding()


def limits_of(reference: Tensor, samples: Sequence[Tensor], criterion: Criterion) -> Limits | None:
    """None where nothing can be judged."""
    if not reference.numel() or any(sample.shape != reference.shape for sample in samples):
        return None
    reference, samples = reference.detach().cpu(), [sample.detach().cpu() for sample in samples]
    is_discrete = not (reference.is_floating_point() or reference.is_complex())
    if is_discrete:
        unjudged: Tensor | None = as_matrix(torch.stack([s != reference for s in samples]).any(0))
        wrong_values = int(UNSEEN_TIES * int(unjudged.sum())) + 0.5  # type: ignore[union-attr]
        bound = INFINITE._replace(tensor=math.sqrt(wrong_values))
    else:
        target = Target(reference)
        size, *errors = target.distances([None, *samples])
        finite = [error for error in errors if error != INFINITE]
        if size == INFINITE or not finite:
            return None
        evidence = Evidence("", "", size, compiled=size, eager=errors[0], samples=finite)
        unjudged, bound = target.fill, criterion.rounding_bound(evidence)
    value = as_matrix(reference).to(torch.float64, copy=True)
    value = value if unjudged is None else value.masked_fill(unjudged, math.nan)
    return {"value": value, "shape": reference.shape, "bound": list(bound), "counts": is_discrete}


def with_margin(limits: Limits, seen_ratio: float) -> Limits:
    """Between rounding and the error that was seen, so that neither is a close call."""
    factor = math.sqrt(min(seen_ratio, 100.0))
    return {**limits, "bound": [limit * factor for limit in limits["bound"]]}
