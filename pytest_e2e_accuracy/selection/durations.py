"""How long each case is likely to take, to order a run and to balance shards."""

from __future__ import annotations

import csv
import io
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from pytest_e2e_accuracy.case import KNOWN_DTYPES, MODES, Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.result import Result, Status
from pytest_e2e_accuracy.results_json import MAX_RESULTS_BYTES, parse_results
from pytest_e2e_accuracy.selection.matrix import choose, parse_variant
from pytest_e2e_accuracy.selection.suites import WHOLE_OF_SUITE
from pytest_e2e_accuracy.selection.tables import cells
from pytest_e2e_accuracy.selection.tables.table import Layout, Notify, errors_at, read_table
from pytest_e2e_accuracy.shipped import SHIPPED
from pytest_e2e_accuracy.textfile import MAX_BYTES, read_text, replace_file, require_text
from pytest_e2e_accuracy.variants import obstacle

# Training also compiles a backward graph. Only the ratio matters once any case is recorded.
_USUAL_SECONDS = {"training": 50.0, "inference": 20.0}
_LEAST_SECONDS = 0.1


class _Key(NamedTuple):
    """Without the device and the size, so that every machine makes the same estimate."""

    suite: str
    model: str
    dtype: str
    mode: str
    variant: str

    @classmethod
    def of(cls, case: Case) -> _Key:
        suite = WHOLE_OF_SUITE.get(case.suite, case.suite).casefold()
        return cls(suite, case.model.casefold(), case.dtype, case.mode, case.variant)


_COLUMNS = (*_Key._fields, "seconds")
_LAYOUT = Layout(
    is_header=lambda row: {*_COLUMNS} - {"variant"} <= {*row.as_columns},
    data_words=KNOWN_DTYPES,
    expected=f"expected a results file, or the header {','.join(_COLUMNS)!r}",
)


class _Factors:
    """A factor for any case: the median of the most alike ones that have one, or else 1."""

    def __init__(self, records: Iterable[tuple[Case, float]]) -> None:
        samples: dict[tuple[str, ...], list[float]] = defaultdict(list)
        for case, factor in records:
            for group in _groups(case):
                samples[group].append(factor)
        self._medians = {group: median(values) for group, values in samples.items()}

    def of(self, case: Case) -> float:
        return next((self._medians[g] for g in _groups(case) if g in self._medians), 1.0)


class Durations:
    """A variant is reckoned as a multiple of plain compiling, so that neither skews the other."""

    def __init__(self, records: Iterable[tuple[Case, float]] = ()) -> None:
        records = list(records)
        self._models = _Factors(
            (c, s / _USUAL_SECONDS[c.mode]) for c, s in records if not c.variant
        )
        self._variants = _Factors((c, s / self._if_plain(c)) for c, s in records if c.variant)

    def estimate(self, case: Case) -> float:
        """Seconds: as recorded, or else as for the most alike cases that are."""
        if is_skipped_everywhere(case):
            return _LEAST_SECONDS
        return self._if_plain(case) * self._variants.of(case)

    def _if_plain(self, case: Case) -> float:
        slowness = self._models.of(replace(case, variant="") if case.variant else case)
        return max(slowness * _USUAL_SECONDS[case.mode], _LEAST_SECONDS)


def is_skipped_everywhere(case: Case) -> bool:
    """Its variant cannot apply, whichever device a machine turns out to have."""
    return bool(case.variant) and all(obstacle(replace(case, device=d)) for d in ("cpu", "cuda"))


def load_durations(path: Path | None = None, notify: Notify = lambda notice: None) -> Durations:
    """From a durations CSV or a results file; by default, the shipped ones."""
    if path is None:
        path = SHIPPED / "durations.csv"
        if not path.is_file():
            return Durations()
    text = read_text(path, MAX_RESULTS_BYTES if path.suffix.casefold() == ".json" else MAX_BYTES)
    is_json = text.lstrip().startswith("{")
    return Durations(_from_results(path, text) if is_json else _from_table(path, text, notify))


def write_durations(path: Path, results: Iterable[Result]) -> None:
    """Write each case's first attempt's time, as `load_durations` reads it."""
    rows = sorted(
        [*(getattr(result.case, name) for name in _Key._fields), f"{attempt.seconds:.1f}"]
        for result in results
        if (attempt := result.attempts[0]).status is not Status.SKIPPED
    )
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_COLUMNS, *rows])
    replace_file(path, [text.getvalue()])


def _groups(case: Case) -> list[tuple[str, ...]]:
    """The groups of cases that this one belongs to, the narrowest first."""
    key = _Key.of(case)
    return [key, (key.variant, key.model, key.mode), (key.variant, key.model), (key.variant,)]


def _from_results(path: Path, text: str) -> Iterator[tuple[Case, float]]:
    """Not through `Result`, which would build every key of every case."""
    for number, record in enumerate(parse_results(text, path)["cases"], 1):
        try:
            suite, model, dtype, mode, variant = (str(record[name]) for name in _Key._fields)
            case = Case(suite, model, dtype, mode, variant)
            first = record["attempts"][0]
            seconds = float(first["seconds"])
            if case.mode not in MODES or not 0 <= seconds < math.inf:
                raise ValueError(f"{case.mode} for {seconds} seconds")
            if first["status"] != Status.SKIPPED:
                yield case, seconds
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{path}: case {number} has no duration: {error!r}") from None


def _from_table(path: Path, text: str, notify: Notify) -> Iterator[tuple[Case, float]]:
    for record in read_table(text, path, _LAYOUT, notify)[1]:
        suite, model, dtype, mode, variant, seconds = (record.cells.get(n, "") for n in _COLUMNS)
        with errors_at(path, record.row):
            record.check_width()
            if not model:
                raise InputError("the model's name is missing")
            dtype, mode = choose("dtype", dtype, KNOWN_DTYPES), choose("mode", mode, MODES)
            case = Case(suite, require_text(model), dtype, mode, parse_variant(variant))
            yield case, cells.real_number("seconds", seconds)
