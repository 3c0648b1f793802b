"""How often a case fails."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import NormalDist

from pytest_e2e_accuracy.result import Attempt, Status

_Z = NormalDist().inv_cdf(0.975)


def confidence_interval(failures: int, runs: int) -> tuple[float, float]:
    """Wilson's 95% interval, which stays honest for few runs and for rates of 0 and 1."""
    centre = failures + _Z**2 / 2
    spread = _Z * math.sqrt(failures * (runs - failures) / runs + _Z**2 / 4)
    scale = runs + _Z**2
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def rate(failures: int, runs: int) -> str:
    low, high = confidence_interval(failures, runs)
    return f"{failures} of {runs}, {failures / runs:.0%} (95% interval {low:.0%} to {high:.0%})"


def failure_rate(attempts: Sequence[Attempt]) -> str:
    return rate(sum(attempt.status is not Status.PASS for attempt in attempts), len(attempts))


def seed_pattern(attempts: Sequence[Attempt]) -> str:
    """Whether repeats fail by chance or by seed. Only a seed that ran twice can tell."""
    failed: dict[int, list[bool]] = defaultdict(list)
    for attempt in attempts:
        failed[attempt.seed].append(attempt.status is not Status.PASS)
    bad = [seed for seed, runs in failed.items() if any(runs)]
    mixed = [seed for seed in bad if not all(failed[seed])]
    if not bad:
        return "never failed"
    if mixed:
        return f"differs from run to run on one seed ({_seeds(mixed)})"
    if len(bad) == len(failed):
        return f"fails every time ({_seeds(bad)})"
    if any(len(failed[seed]) > 1 for seed in bad):
        return f"fails on some seeds ({_seeds(bad)})"
    return f"failed on {_seeds(bad)}; no failing seed ran twice, so chance is not ruled out"


def _seeds(seeds: list[int]) -> str:
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, sorted(seeds)))}"
