"""How long each case is likely to take, to order a run and to balance shards."""

from __future__ import annotations

import csv
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import NamedTuple

from pytest_e2e_accuracy.case import DTYPES, MODES, Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.result import Result, Status
from pytest_e2e_accuracy.selection.matrix import choose
from pytest_e2e_accuracy.shipped import SHIPPED
from pytest_e2e_accuracy.textfile import MAX_BYTES, Row, column_name, read_text, split_rows

MAX_RESULTS_BYTES = 2**31

# Training also compiles a backward graph. Only the ratio matters once any case is recorded.
_USUAL_SECONDS = {"training": 50.0, "inference": 20.0}


class _Key(NamedTuple):
    """Without the device and the size, so that every machine makes the same estimate."""

    suite: str
    model: str
    dtype: str
    mode: str
    variant: str

    @classmethod
    def of(cls, case: Case) -> _Key:
        return cls(
            case.suite.casefold(), case.model.casefold(), case.dtype, case.mode, case.variant
        )


_COLUMNS = (*_Key._fields, "seconds")


class Durations:
    def __init__(self, records: Iterable[tuple[Case, float]] = ()) -> None:
        samples: dict[tuple[str, ...], list[float]] = defaultdict(list)
        for case, seconds in records:
            for group in _groups(case):
                samples[group].append(seconds / _USUAL_SECONDS[case.mode])
        self._slowness = {group: median(values) for group, values in samples.items()}

    def estimate(self, case: Case) -> float:
        """Seconds: as recorded, or else as for the most alike cases that are."""
        known = (self._slowness[group] for group in _groups(case) if group in self._slowness)
        return next(known, 1.0) * _USUAL_SECONDS[case.mode]


def load_durations(path: Path | None = None) -> Durations:
    """From a durations CSV or a results file; by default, the shipped ones."""
    if path is None:
        path = SHIPPED / "durations.csv"
        if not path.is_file():
            return Durations()
    text = read_text(path, MAX_RESULTS_BYTES if Path(path).suffix == ".json" else MAX_BYTES)
    is_json = text.lstrip().startswith("{")
    return Durations(_from_results(path, text) if is_json else _from_table(path, text))


def write_durations(path: Path, results: Iterable[Result]) -> None:
    """Write each case's first attempt's time, as `load_durations` reads it."""
    rows = sorted(
        [*(getattr(result.case, name) for name in _Key._fields), f"{attempt.seconds:.1f}"]
        for result in results
        if (attempt := result.attempts[0]).status is not Status.SKIPPED
    )
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([_COLUMNS, *rows])


def _groups(case: Case) -> list[tuple[str, ...]]:
    """The groups of cases that this one belongs to, the narrowest first."""
    key = _Key.of(case)
    return [key, (key.model, key.mode), (key.model,), ()]


def _from_results(path: Path, text: str) -> list[tuple[Case, float]]:
    try:
        return [
            _record({**case, "seconds": case["attempts"][0]["seconds"]})
            for case in json.loads(text)["cases"]
            if case["status"] != Status.SKIPPED
        ]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: cut short, or not JSON: {error}") from None
    except (LookupError, TypeError, InputError) as error:
        raise InputError(f"{path}: not a results file with durations: {error!r}") from None


def _from_table(path: Path, text: str) -> Iterator[tuple[Case, float]]:
    header: Row | None = None
    for row in split_rows(text, path):
        if {*_COLUMNS} - {"variant"} <= {column_name(cell) for cell in row.cells}:
            header = row
        elif header:
            if len(row.cells) > len(header.cells):
                raise InputError(f"{path}:{row.line}: more cells than the header has")
            try:
                yield _record({column_name(n): row.cell(i) for i, n in enumerate(header.cells)})
            except InputError as error:
                raise InputError(f"{path}:{row.line}: {error}") from None
        elif len(row.cells) >= len(_COLUMNS) - 1:
            break
    if header is None:
        raise InputError(f"{path}: expected a results file, or the header {','.join(_COLUMNS)!r}")


def _record(fields: Mapping[str, object]) -> tuple[Case, float]:
    suite, model, dtype, mode, variant, text = (str(fields.get(name, "")) for name in _COLUMNS)
    try:
        seconds = float(text.replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise InputError(f"{text!r} is not a number of seconds")
    dtype, mode = choose("dtype", dtype, DTYPES), choose("mode", mode, MODES)
    return Case(suite, model, dtype, mode, variant.casefold()), seconds
