"""Finds random numbers that come twice. Replayed to the other runs, they would look right."""

from __future__ import annotations

import math
from collections.abc import Iterable

from pytest_e2e_accuracy.checker.randomness.tape import Draw

_SAMPLE = 4096
_BITS_BEYOND_CHANCE = 48


def has_repeats(calls: Iterable[Iterable[Draw]]) -> bool:
    samples = [sample for draws in calls for draw in draws if (sample := _sample(draw))]
    return len(set(samples)) < len(samples)


def _sample(draw: Draw) -> bytes:
    """Empty where chance could well repeat it."""
    if (drawn := draw.values if draw.mask is None else draw.mask) is None or drawn.is_complex():
        return b""
    sample = drawn.detach().flatten()[:_SAMPLE].cpu().double()
    counts = sample.unique(return_counts=True)[1]
    orders = math.lgamma(len(sample) + 1) - float(counts.double().add(1).lgamma().sum())
    return sample.numpy().tobytes() if orders > _BITS_BEYOND_CHANCE * math.log(2) else b""
