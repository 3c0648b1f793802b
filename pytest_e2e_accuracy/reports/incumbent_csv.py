"""The result CSVs of PyTorch's benchmark scripts, which users' dashboards read."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from pytest_e2e_accuracy.case import KNOWN_DTYPES, MODES, Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.reports import escape, phrases, places
from pytest_e2e_accuracy.reports.document import grouped
from pytest_e2e_accuracy.result import Attempt, Outcome, Result, RunResults, Status
from pytest_e2e_accuracy.selection.matrix import parse_variant
from pytest_e2e_accuracy.selection.tables import cells
from pytest_e2e_accuracy.selection.tables.table import Layout, Notify, errors_at, read_table
from pytest_e2e_accuracy.textfile import read_text, require_text
from pytest_e2e_accuracy.variants import NAME_PATTERN

Cells = dict[str, str]
"""A row, by column."""

# Scripts take the first four by position, and the others by name.
COLUMNS = (
    *("dev", "name", "batch_size", "accuracy", "calls_captured", "unique_graphs", "graph_breaks"),
    *("size", "tolerance", "backend", "seed", "variant", "status", "outcome", "worst_key"),
    *("fallbacks_to_eager", "selection", "checks", "place"),
)
# With and without the columns that came later, since runs of two versions may share a folder.
_OUR_HEADERS = (",".join(COLUMNS), ",".join(COLUMNS[: COLUMNS.index("checks")]))
_NEAREST_STATUS = {
    Status.CRASH: "fail_to_run",
    Status.NOT_COMPILED: "fail_to_run",
    Status.INCONCLUSIVE: "fail_accuracy",
    Status.SKIPPED: "pass_due_to_skip",
}
_OUTCOMES = {
    Status.PASS: (Outcome.PASSED, Outcome.FLAKY, Outcome.NEWLY_PASSING),
    Status.SKIPPED: (Outcome.SKIPPED,),
}
_LAYOUT = Layout(
    is_header=lambda row: {"name", "accuracy"} <= {*row.as_columns},
    data_words=cells.STATUS_WORDS,
    expected=f"it must start with the header {','.join(COLUMNS[:4])}",
)
_CATEGORY = (
    rf"(?P<suite>.+?)_(?P<dtype>{'|'.join(KNOWN_DTYPES)}|amp)_(?P<mode>{'|'.join(MODES)})"
    r"_(?P<device>.+)_accuracy"
)
_OUR_FILE_NAME = re.compile(rf"(?P<backend>inductor)_{_CATEGORY}", re.IGNORECASE)
# PyTorch's runs name their variant after the backend, as in inductor_with_cudagraphs_...
_THEIR_FILE_NAME = re.compile(
    r"(?P<backend>aot_eager|aot_inductor|[^_]+)(?:_no_cudagraphs)?"
    rf"(?:_(?:with_)?(?P<variant>{NAME_PATTERN}))?"
    rf"_{_CATEGORY}",
    re.IGNORECASE,
)


def cells_of(result: Result) -> Cells:
    case, attempt = result.case, result.decisive
    counts = ("calls_captured", "graph_breaks", "fallbacks_to_eager")
    settings = phrases.settings_of(result)
    return {
        "dev": case.device.partition(":")[0],
        "name": case.model,
        "batch_size": str(attempt.batch_size or 0),
        "accuracy": _NEAREST_STATUS.get(attempt.status, attempt.status.value),
        "unique_graphs": str(attempt.compilation.get("graphs", 0)),
        **{name: str(attempt.compilation.get(name, 0)) for name in counts},
        **{name: settings[name] for name in ("size", "tolerance", "backend", "seed")},
        "checks": settings.get("checks", ""),
        "variant": case.variant,
        "status": result.status.value,
        "outcome": result.outcome.value,
        "worst_key": next(iter(result.failing_keys or phrases.failed_attempt_keys(result)), ""),
        "place": places.in_brief(result.places or phrases.failed_attempt_places(result)),
    }


def read_cells(path: Path) -> list[Cells]:
    """A file's rows as they stand, to be written again."""
    text = read_text(path)
    lines = text.strip().split("\n")
    if len(lines) == 1 and not {*re.split(r"\W", text.casefold())} & cells.STATUS_WORDS:
        return []
    rows = list(csv.DictReader(lines)) if lines[0] in _OUR_HEADERS else []
    # Only what others have saved goes through the lenient reader, which tidies names.
    if len(rows) != len(lines) - 1 or not rows or not all(map(_is_as_written, rows)):
        rows = []
        for record in read_table(text, path, _LAYOUT, lambda notice: None)[1]:
            with errors_at(path, record.row):
                record.check_width()
                _status_of(record.cells)
            rows.append(record.cells)
    return [{name: escape.from_spreadsheet_cell(c) for name, c in row.items()} for row in rows]


def _is_as_written(row: Cells) -> bool:
    is_whole = None not in (*row, *row.values())
    return is_whole and bool(row["name"]) and row["accuracy"].casefold() in cells.STATUS_WORDS


def holds_results(path: Path) -> bool:
    """As opposed to a baseline: the name of a result CSV gives its category."""
    files = path.rglob("*_accuracy.csv") if path.is_dir() else [path]
    return any(_THEIR_FILE_NAME.search(file.stem) for file in files)


def read_csvs(path: Path, notify: Notify = lambda notice: None) -> RunResults:
    """One file, or all those under a folder. They hold no keys and no environment."""
    files = sorted(path.rglob("*_accuracy.csv")) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path}: no *_accuracy.csv files in the folder")
    results = []
    file_of_case: dict[str, Path] = {}
    for file in files:
        # The scripts append, so a model that was run again has several rows.
        for case_id, rows in grouped(_read_rows(file, notify), lambda row: row.case.id).items():
            if file_of_case.setdefault(case_id, file) != file:
                raise InputError(
                    f"{case_id} is in both {file_of_case[case_id]} and {file}: "
                    "give the files of one device and backend"
                )
            results.append(_joined(rows))
    return RunResults(tuple(results))


def _read_rows(path: Path, notify: Notify) -> Iterator[Result]:
    header, records = read_table(read_text(path), path, _LAYOUT, notify)
    ours = _OUR_FILE_NAME.search(path.stem) if "variant" in header.as_columns else None
    named = ours or _THEIR_FILE_NAME.search(path.stem)
    if not named:
        raise InputError(
            f"{path}: the name must give the category, "
            "as in inductor_huggingface_float16_training_cuda_accuracy.csv"
        )
    for record in records:
        given = {name: escape.from_spreadsheet_cell(c) for name, c in record.cells.items() if c}
        with errors_at(path, record.row):
            yield _result(named.groupdict("") | given)


def _status_of(row: Cells) -> Status:
    if not (row.get("name") and row.get("accuracy")):
        raise InputError("a row needs a name and an accuracy")
    return cells.status(row["accuracy"])


def _result(values: Cells) -> Result:
    status = _status_of(values)
    exact = cells.status(values.get("status", status))
    if _NEAREST_STATUS.get(exact) == status:
        status = exact
    variant, backend = parse_variant(values.get("variant", "")), values["backend"]
    if backend == "aot_inductor" and not variant:  # The scripts count it as a backend.
        variant, backend = backend, "inductor"
    case = Case(
        values["suite"],
        require_text(values["name"]),
        values["dtype"].casefold(),
        values["mode"].casefold(),
        variant=variant,
        device=values["device"],
        size=values.get("size", "full").casefold(),  # The scripts know no other.
        backend=backend,
        seed=_seed(values.get("seed", "0")),
        tolerance=cells.real_number("tolerance", values.get("tolerance", "1")),
        end_to_end_only=values.get("checks", "").casefold() == phrases.END_TO_END_ONLY,
    )
    # Our own column counts only where it fits the status, which someone may have edited.
    usual, *others = _OUTCOMES.get(status, (Outcome.FAILED, Outcome.EXPECTED_FAILURE))
    outcome = next((o for o in others if o == values.get("outcome", "").casefold()), usual)
    return Result(case, (Attempt(status, size=case.size, seed=case.seed),), outcome)


def _seed(cell: str) -> int:
    size = cells.whole_number("seed", cell.removeprefix("-"))
    return -size if cell.startswith("-") else size


def _joined(rows: list[Result]) -> Result:
    """A row that is there twice tells nothing new."""
    attempts = tuple(attempt for attempt, _ in groupby(row.decisive for row in rows))
    failed_before = any(row.outcome is Outcome.FAILED for row in rows[:-1])
    last = rows[-1]
    flaky = failed_before and last.outcome is Outcome.PASSED
    return Result(last.case, attempts, Outcome.FLAKY if flaky else last.outcome)
