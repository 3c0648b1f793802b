"""Records results in a baseline, and leaves the rest of its files as they are."""

from __future__ import annotations

import csv
import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_e2e_accuracy.case import DTYPES, Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.result import Outcome, Result, Status
from pytest_e2e_accuracy.selection.baselines.file import GRAPH_BREAKS, VARIANT, BaselineFile
from pytest_e2e_accuracy.selection.baselines.lookup import (
    Folder,
    backend_in_name,
    csv_files,
    file_stems,
    holds_variant,
    is_named_for,
)
from pytest_e2e_accuracy.selection.baselines.scope import value_on
from pytest_e2e_accuracy.selection.tables.rows import Row
from pytest_e2e_accuracy.textfile import SavedText, read_saved, replace_file
from pytest_e2e_accuracy.variants import NO_VARIANT


def update_baseline(path: Path, results: Sequence[Result]) -> list[str]:
    """Record the results' statuses, and say what changed. Other lines stay as they are."""
    is_folder = path.is_dir() or (not path.exists() and path.suffix.casefold() != ".csv")
    changes = []
    skipped = 0
    recordable = []
    for result in results:
        if result.status is Status.SKIPPED:
            skipped += 1
        elif result.outcome is Outcome.FLAKY:
            changes.append(f"{result.case.id}: not recorded: it was flaky")
        else:
            recordable.append(result)
    existing = csv_files(path)
    copies = _copies(existing, [result.case for result in recordable])
    changes += [f"{copy}: starts as a copy of {source.name}" for copy, source in copies.items()]
    folder = Folder([*existing, *copies])
    results_of_file = defaultdict(list)
    for result in recordable:
        in_folder = folder.own_file(result.case) or path / f"{file_stems(result.case)[1]}.csv"
        results_of_file[in_folder if is_folder else path].append(result)
    # Nothing is written until every file is known to take its results.
    contents = {copy: read_saved(source).encode() for copy, source in copies.items()}
    for file, own in results_of_file.items():
        contents[file] = _updated(file, copies.get(file, file), own, changes, in_folder=is_folder)
    for file, content in contents.items():
        replace_file(file, [content])
    if skipped:
        changes.append(f"{skipped} skipped: not recorded")
    return changes


def _copies(existing: list[Path], cases: list[Case]) -> dict[Path, Path]:
    """A backend's first file hides Inductor's, so each of those gets a copy under its name."""
    folder = Folder(existing)
    copies = {}
    for case in dict.fromkeys(replace(case, model="") for case in cases):
        if case.backend != "inductor" and not folder.own_file(case):
            for source in sorted(folder.inductors_files(case)):
                name = source.name.casefold().replace("inductor", backend_in_name(case), 1)
                copies[source.with_name(name)] = source
    taken = {file.name.casefold() for file in existing}
    return {copy: source for copy, source in copies.items() if copy.name not in taken}


def _updated(
    path: Path, source: Path, results: list[Result], changes: list[str], *, in_folder: bool
) -> bytes:
    names = {name for result in results for name in (result.case.suite, result.case.backend)}
    other_names = None if in_folder else sorted(names, key=len, reverse=True)
    if source.exists():
        file = BaselineFile(path, read_saved(source), changes.append, other_names)
    else:
        has_variants = not in_folder and any(result.case.variant for result in results)
        has_modes = not in_folder and len({result.case.mode for result in results}) > 1
        dtypes = dict.fromkeys((*DTYPES, *(result.case.dtype for result in results)))
        header = ",".join(["name", *["mode"] * has_modes, *[VARIANT] * has_variants, *dtypes])
        file = BaselineFile(path, SavedText(f"{header}\n"), lambda notice: None, other_names)
    suites = {result.case.suite for result in results}
    suites = {suite for suite in suites if is_named_for(path, suite)} or suites
    results_of_row: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    foreign = {}
    for result in results:
        case = result.case
        is_of_variant = in_folder or holds_variant(file, case)
        if case.suite in suites and is_of_variant and file.status_column(case):
            results_of_row[_row_key(file, case)].append(result)
        else:
            foreign[case.category] = f"{path} is for another suite, dtype, mode, device or variant"
    changes += [f"{category}: not recorded: {why}" for category, why in foreign.items()]
    if not results_of_row:
        raise InputError(
            f"{path}: none of the results has this baseline's dtype, mode, device and variant"
        )
    lines = file.saved.text.removesuffix("\n").split("\n")
    for own in results_of_row.values():
        changes += _update_row(file, own, lines)
    saved = replace(file.saved, text="\n".join(lines) + "\n")
    # A row for several kinds of case may now contradict a row for one of them.
    BaselineFile(path, saved, lambda notice: None, other_names)
    try:
        return saved.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"cannot write {path}: {error}; save it as UTF-8") from None


def _row_key(file: BaselineFile, case: Case) -> tuple[str, ...]:
    """Equal for the cases that share a row."""
    if entries := file.entries_of(case):
        return (str(entries[0].row.line),)
    return (*file.key_of(case), *_kind_cells(file, case).values())


def _kind_cells(file: BaselineFile, case: Case) -> dict[str, str]:
    return {column: value_on(axis, case) for axis, column in file.column_of_axis.items()}


def _update_row(file: BaselineFile, results: list[Result], lines: list[str]) -> list[str]:
    """Change or add the row of these results in `lines`, and say what changed."""
    case = results[0].case
    rows = [entry.row for entry in file.entries_of(case)]
    values, kind = _new_values(file, results), _kind_cells(file, case)

    def line(row: Row, new: dict[str, str]) -> str:
        return _line([new.get(name, row.cell(n)) for n, name in enumerate(file.columns)], row)

    if not rows:
        place = {file.columns[file.name_column]: case.model, VARIANT: case.variant or NO_VARIANT}
        lines.append(line(Row(0, (), file.header.delimiter), place | kind | values))
    elif values:
        for row in rows:
            lines[row.line - 1] = line(row, values)
    name = " ".join(filter(None, (case.model, *kind.values(), case.variant)))
    old = dict(zip(file.columns, rows[0].cells if rows else (), strict=False))
    return [
        f"{file.path}: {name} {column}: {old.get(column) or '(none)'} -> {value}"
        for column, value in values.items()
    ]


def _new_values(file: BaselineFile, results: list[Result]) -> dict[str, str]:
    """The cells of the results' row that must change, by column."""
    entry = next(iter(file.entries_of(results[0].case)), None)
    first_of_column: dict[str, Result] = {}
    for result in results:
        first = first_of_column.setdefault(file.status_column(result.case) or "", result)
        if result.status is not first.status:
            raise InputError(
                f"{file.path}: one cell cannot hold both {first.status} ({first.case.id}) and "
                f"{result.status} ({result.case.id}); use a folder of baselines, with a column "
                "for each dtype"
            )
    values = {
        column: first.status.value
        for column, first in first_of_column.items()
        if not entry
        or not entry.row.cell(file.columns.index(column))
        or entry.statuses[column] is not first.status
    }
    counts = [result.decisive.compilation.get(GRAPH_BREAKS) for result in results]
    breaks = max((count for count in counts if count is not None), default=None)
    recorded = entry.graph_breaks if entry else None
    if GRAPH_BREAKS in file.columns and breaks not in (None, recorded):
        values[GRAPH_BREAKS] = str(breaks)
    return values


def _line(cells: list[str], like: Row) -> str:
    text = io.StringIO()
    # The reader takes any of these for a delimiter or a comment, whichever the file uses.
    needs_quotes = any(set(cell) & set(",;|#") for cell in cells)
    csv.writer(
        text,
        delimiter=like.delimiter,
        lineterminator="",
        quoting=csv.QUOTE_ALL if needs_quotes else csv.QUOTE_MINIMAL,
    ).writerow(cells)
    return f"{text.getvalue()}  {like.comment}" if like.comment else text.getvalue()
