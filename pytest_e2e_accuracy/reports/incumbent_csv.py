"""The result CSVs of PyTorch's benchmark scripts, which users' dashboards read."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_e2e_accuracy.case import DTYPES, MODES, Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.reports import escape, phrases
from pytest_e2e_accuracy.reports.document import grouped
from pytest_e2e_accuracy.reports.files import replace_file
from pytest_e2e_accuracy.result import Attempt, Outcome, Result, Run, Status
from pytest_e2e_accuracy.selection.matrix import choose
from pytest_e2e_accuracy.textfile import column_name, read_rows

# Scripts take the first four by position. Those from `size` on are ours.
_COLUMNS = (
    *("dev", "name", "batch_size", "accuracy", "calls_captured", "unique_graphs", "graph_breaks"),
    *("size", "tolerance", "backend", "seed", "variant", "status", "outcome", "worst_key"),
)
_NEAREST_STATUS = {
    Status.CRASH: "fail_to_run",
    Status.NOT_COMPILED: "fail_to_run",
    Status.INCONCLUSIVE: "fail_accuracy",
    Status.SKIPPED: "pass_due_to_skip",
}
_OUR_STATUS = {
    **{status.value: status for status in Status},
    **{f"eager_{run}_run_fail": Status.EAGER_FAIL_TO_RUN for run in ("1st", "2nd")},
    **{f"eager_{run}_run_OOM": Status.OOM for run in ("1st", "2nd")},
    "pass_due_to_skip": Status.SKIPPED,
    "infra_error": Status.CRASH,
}
_FILE_NAME = re.compile(
    r"(?P<backend>aot_eager|aot_inductor|[^_]+)(?:_(?:no|with)_cudagraphs)?_(?P<suite>.+?)"
    rf"_(?P<dtype>{'|'.join(DTYPES)}|amp)_(?P<mode>{'|'.join(MODES)})_(?P<device>.+)_accuracy"
)


def write_csvs(folder: Path, run: Run) -> None:
    """A lost case has no row, which is how the dashboards know it."""
    results = sorted(run.results, key=lambda result: result.case.id)
    for path, own in grouped(results, lambda result: _path(result.case)).items():
        text = io.StringIO()
        rows = ([escape.spreadsheet_cell(cell) for cell in _row(result)] for result in own)
        csv.writer(text, lineterminator="\n").writerows([_COLUMNS, *rows])
        replace_file(folder / path, [text.getvalue()])


def read_csvs(path: Path) -> Run:
    """One file, or all those under a folder. They hold no keys and no environment."""
    files = sorted(path.rglob("*_accuracy.csv")) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path}: no *_accuracy.csv files in the folder")
    results = []
    file_of_case: dict[str, Path] = {}
    for file in files:
        # The scripts append, so a model that was run again has several rows.
        for case_id, rows in grouped(_read_rows(file), lambda row: row[0].id).items():
            if file_of_case.setdefault(case_id, file) != file:
                raise InputError(f"{case_id} is in both {file_of_case[case_id]} and {file}")
            attempts = tuple(attempt for _, attempt in rows)
            results.append(Result(rows[-1][0], attempts, _outcome(attempts)))
    return Run(tuple(results))


def _device(case: Case) -> str:
    return case.device.partition(":")[0]


def _path(case: Case) -> Path:
    parts = (case.variant, case.suite, case.dtype, case.mode, _device(case))
    variant, suite, dtype, mode, device = (re.sub(r"[^\w.+-]|^\.", "_", part) for part in parts)
    return Path(variant, suite, dtype, f"inductor_{suite}_{dtype}_{mode}_{device}_accuracy.csv")


def _row(result: Result) -> list[str]:
    case, attempt = result.case, result.decisive
    counts = ("calls_captured", "graphs", "graph_breaks")
    settings = phrases.settings_of(result)
    return [
        _device(case),
        case.model,
        str(attempt.batch_size or 0),
        _NEAREST_STATUS.get(attempt.status, attempt.status),
        *(str(attempt.compilation.get(name, 0)) for name in counts),
        *(settings[name] for name in ("size", "tolerance", "backend", "seed")),
        case.variant,
        result.status,
        result.outcome,
        next(iter(result.failing_keys or phrases.failed_attempt_keys(result)), ""),
    ]


def _read_rows(path: Path) -> Iterator[tuple[Case, Attempt]]:
    rows = read_rows(path)
    named = _FILE_NAME.search(path.stem)
    if not named:
        raise InputError(
            f"{path}: the name must give the category, "
            "as in inductor_huggingface_float16_training_cuda_accuracy.csv"
        )
    header: list[str] = []
    for row in rows:
        names = [column_name(cell) for cell in row.cells]
        if {"name", "accuracy"} <= set(names):
            header = names
        elif header:
            cells = dict(zip(header, map(escape.from_spreadsheet_cell, row.cells), strict=False))
            try:
                yield _case_and_attempt(named.groupdict() | {n: c for n, c in cells.items() if c})
            except (InputError, ValueError) as error:
                raise InputError(f"{path}:{row.line}: {error}") from error
        elif _OUR_STATUS.keys() & set(row.cells):
            break
    if not header:
        raise InputError(f"{path}: it must start with the header {','.join(_COLUMNS[:4])}")


def _case_and_attempt(cells: dict[str, str]) -> tuple[Case, Attempt]:
    if "name" not in cells or "accuracy" not in cells:
        raise InputError("a row needs a name and an accuracy")
    status = _OUR_STATUS[choose("status", cells["accuracy"], _OUR_STATUS)]
    exact = _OUR_STATUS.get(cells.get("status", ""))
    if exact and _OUR_STATUS.get(_NEAREST_STATUS.get(exact, "")) is status:
        status = exact
    case = Case(
        cells["suite"],
        cells["name"],
        cells["dtype"],
        cells["mode"],
        variant=cells.get("variant", ""),
        device=cells["device"],
        size=cells.get("size", "full"),  # The scripts know no other.
        backend=cells["backend"],
        seed=int(float(cells.get("seed", "0").replace(",", "."))),
        tolerance=float(cells.get("tolerance", "1").replace(",", ".")),
    )
    return case, Attempt(status, size=case.size, seed=case.seed)


def _outcome(attempts: tuple[Attempt, ...]) -> Outcome:
    *earlier, last = (attempt.status for attempt in attempts)
    if last is not Status.PASS:
        return Outcome.SKIPPED if last is Status.SKIPPED else Outcome.FAILED
    return Outcome.FLAKY if set(earlier) - {Status.PASS, Status.SKIPPED} else Outcome.PASSED
