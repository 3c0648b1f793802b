"""The memory that cases were measured to take: in this run, in earlier ones, or by us."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from pytest_e2e_accuracy.case import DTYPES, SIZES, Case
from pytest_e2e_accuracy.result import PROOF_STAGES, Attempt, Result, Stage, Status
from pytest_e2e_accuracy.shipped import SHIPPED
from pytest_e2e_accuracy.supervision import GIB

SHIPPED_PEAKS = SHIPPED / "peaks.csv"
CASE_COLUMNS = ("builder", "model", "dtype", "mode", "size")
"""The file's other columns are in MiB."""
_SHARED_BY_DRIVERS = 3 * GIB // 4
"""Libraries' pages count towards each process's peak, but are there only once."""
_SAME_WIDTH = {
    "bfloat16": "float16",
    "float16": "bfloat16",
    "amp_bf16": "amp_fp16",
    "amp_fp16": "amp_bf16",
}
Measured = Mapping[str, int]
"""Bytes on the `host`, the most on the `card`, and what each stage added there."""


def interpreter_bytes(on_card: bool) -> int:
    """What a check's estimate leaves out: Python and torch, with a compiler or a driver."""
    return 5 * GIB // 4 if on_card else GIB


def ran_to_the_end(status: str) -> bool:
    return status in (Status.PASS, Status.FAIL_ACCURACY, Status.INCONCLUSIVE)


def peaks_of(attempt: Attempt) -> dict[str, int]:
    peaks = dict(attempt.peak_memory)
    for stage in attempt.stages:
        if stage.granted:
            peaks[stage.name] = max(need_of(stage), peaks.get(stage.name, 0))
    if any(stage.name in PROOF_STAGES for stage in attempt.stages):
        peaks["card"] = least_card(attempt.stages)
    return peaks


def need_of(stage: Stage) -> int:
    """One that ran out needs more than it got. Its repeat may not, as its kernels are tuned."""
    return stage.granted * 9 // 8 if stage.ran_out else stage.peak


def least_card(stages: Iterable[Stage]) -> int:
    """A case goes without its proof before it is made smaller."""
    return max(stage.kept + stage.peak for stage in stages if stage.name not in PROOF_STAGES)


def recorded_peaks(results: Iterable[Result]) -> dict[str, dict[str, int]]:
    """An earlier run's peaks, for `Limits.recorded_peaks`."""
    return {
        _key(result.case, attempt.size): peaks_of(attempt)
        for result in results
        for attempt in result.attempts
        if _is_telling(result.case, attempt)
    }


class Peaks:
    def __init__(self, recorded: Mapping[str, Measured]) -> None:
        self._recorded = dict(recorded)

    def learn(self, case: Case, attempt: Attempt) -> None:
        if _is_telling(case, attempt):
            self._recorded[_key(case, attempt.size)] = peaks_of(attempt)

    def of(self, case: Case) -> dict[str, Any]:
        """By size, this case's own peaks, or else those in the most alike dtype."""
        found: dict[str, Any] = {}
        dtypes = dict.fromkeys((case.dtype, _SAME_WIDTH.get(case.dtype, case.dtype), *DTYPES))
        for size in SIZES:
            for dtype in dtypes:
                if size not in found and (peaks := self._find(replace(case, dtype=dtype), size)):
                    found[size] = {"dtype": dtype, "peaks": _for_the_check(case, peaks)}
        return found

    def _find(self, case: Case, size: str) -> Measured | None:
        # Earlier releases recorded no stages, and their peaks are of another way to use the card.
        recorded = self._recorded.get(_key(case, size), {})
        if "build" in recorded or case.device == "cpu":
            return recorded
        is_as_shipped = not (case.variant or case.batch_size or case.attention)
        key = (case.builder.rpartition(".")[2], case.model, case.dtype, case.mode, size)
        return _shipped().get(key) if is_as_shipped else None


def _for_the_check(case: Case, peaks: Measured) -> dict[str, int]:
    peaks = dict(peaks)
    on_card = case.device != "cpu"
    host = peaks.pop("host", 0) - interpreter_bytes(on_card) - _SHARED_BY_DRIVERS * on_card
    # A variant may run in several processes, and the host's peak is only that of the largest.
    return peaks if case.variant else {**peaks, "host": max(host, 0)}


def _is_telling(case: Case, attempt: Attempt) -> bool:
    """Only a finished check has true peaks, and a reference on the CPU moves them."""
    moved = attempt.reference_device == "cpu" != case.device and not case.variant
    return ran_to_the_end(attempt.status) and bool(attempt.findings) and not moved


@cache
def _shipped() -> dict[tuple[str, ...], Measured]:
    with SHIPPED_PEAKS.open(newline="", encoding="utf-8") as file:
        return {
            tuple(row.pop(name) for name in CASE_COLUMNS): {
                name: int(mebibytes) * 2**20 for name, mebibytes in row.items() if mebibytes
            }
            for row in csv.DictReader(file)
        }


def _key(case: Case, size: str) -> str:
    return f"{case.id} {size} {case.device.partition(':')[0]} {case.batch_size}"
