"""What earlier runs on this machine took, in time and memory, kept in pytest's cache."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pytest

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.isolation.scheduling.peaks import ran_to_the_end, recorded_peaks
from pytest_e2e_accuracy.plugin.options.run_spec import RunSpec
from pytest_e2e_accuracy.result import Result, Status

_SECONDS = "e2e-accuracy/seconds"
_PEAKS = "e2e-accuracy/peaks"


class History:
    def __init__(self, config: pytest.Config, spec: RunSpec) -> None:
        self._cache: pytest.Cache | None = getattr(config, "cache", None)
        self._spec = spec
        self._seconds = {k: v for k, v in self._read(_SECONDS).items() if _is_amount(v)}
        self.peaks = {
            key: peaks
            for key, peaks in self._read(_PEAKS).items()
            if isinstance(peaks, dict) and all(map(_is_amount, peaks.values()))
        }

    def estimate(self, case_id: str) -> float:
        case = self._spec.cases[case_id]
        return self._seconds.get(_key(case)) or self._spec.durations.estimate(case)

    def save(self, results: Iterable[Result]) -> None:
        results = list(results)
        if not (self._cache and results):
            return
        seconds = {
            _key(self._spec.cases[result.case.id]): float(first.seconds)
            for result in results
            if ran_to_the_end((first := result.attempts[0]).status)
            or first.status is Status.TIMEOUT
        }
        # Read again: another run may have finished meanwhile.
        with suppress(OSError, pytest.PytestCacheWarning):  # The latter under `-W error`.
            self._cache.set(_SECONDS, {**self._read(_SECONDS), **seconds})
            self._cache.set(_PEAKS, {**self._read(_PEAKS), **recorded_peaks(results)})

    def _read(self, name: str) -> dict[str, Any]:
        value = self._cache.get(name, {}) if self._cache else {}
        return value if isinstance(value, dict) else {}


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < 2**63


def _key(case: Case) -> str:
    return " ".join((case.id, case.device, case.size, case.backend))
