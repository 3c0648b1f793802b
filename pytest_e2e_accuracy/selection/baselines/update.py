"""Records results in a baseline, and leaves the rest of its files as they are."""

from __future__ import annotations

import csv
import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_e2e_accuracy.case import DTYPES
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.result import Outcome, Result, Status
from pytest_e2e_accuracy.selection.baselines.file import GRAPH_BREAKS, VARIANT, BaselineFile
from pytest_e2e_accuracy.selection.baselines.lookup import (
    csv_files,
    file_stems,
    holds_variant,
    is_named_for,
)
from pytest_e2e_accuracy.selection.tables.rows import Row
from pytest_e2e_accuracy.textfile import SavedText, read_saved, replace_file
from pytest_e2e_accuracy.variants import NO_VARIANT


def update_baseline(path: Path, results: Sequence[Result]) -> list[str]:
    """Record the results' statuses, and say what changed. Other lines stay as they are."""
    is_folder = path.is_dir() or (not path.exists() and path.suffix.casefold() != ".csv")
    existing = {file.stem.casefold(): file for file in csv_files(path)}
    changes = []
    skipped = 0
    results_of_file = defaultdict(list)
    for result in results:
        case = result.case
        if result.status is Status.SKIPPED:
            skipped += 1
        elif result.outcome is Outcome.FLAKY:
            changes.append(f"{case.id}: not recorded: it was flaky")
        elif is_folder:
            stems = file_stems(case)
            found = next((existing[stem] for stem in stems if stem in existing), None)
            results_of_file[found or path / f"{stems[1]}.csv"].append(result)
        else:
            results_of_file[path].append(result)
    # Nothing is written until every file is known to take its results.
    contents = {
        file: _updated(file, own, changes, named_for_them=is_folder)
        for file, own in results_of_file.items()
    }
    for file, content in contents.items():
        replace_file(file, [content])
    if skipped:
        changes.append(f"{skipped} skipped: not recorded")
    return changes


def _updated(
    path: Path, results: list[Result], changes: list[str], *, named_for_them: bool
) -> bytes:
    if path.exists():
        file = BaselineFile(path, read_saved(path), changes.append)
    else:
        has_variants = not named_for_them and any(result.case.variant for result in results)
        header = ",".join(["name", *[VARIANT] * has_variants, *DTYPES])
        file = BaselineFile(path, SavedText(f"{header}\n"), lambda notice: None)
    suites = {result.case.suite for result in results}
    suites = {suite for suite in suites if is_named_for(path, suite)} or suites
    results_of_row: dict[tuple[str, str], list[Result]] = defaultdict(list)
    foreign = {}
    for result in results:
        case = result.case
        is_of_variant = named_for_them or holds_variant(file, case)
        if case.suite in suites and is_of_variant and file.status_column(case):
            results_of_row[file.key_of(case)].append(result)
        else:
            foreign[case.category] = f"{path} is for another suite, dtype, mode or variant"
    changes += [f"{category}: not recorded: {why}" for category, why in foreign.items()]
    if not results_of_row:
        raise InputError(f"{path}: none of the results has this baseline's dtype, mode and variant")
    lines = file.saved.text.removesuffix("\n").split("\n")
    for own in results_of_row.values():
        changes += _update_row(file, own, lines)
    try:
        return replace(file.saved, text="\n".join(lines) + "\n").encode()
    except UnicodeEncodeError as error:
        raise InputError(f"cannot write {path}: {error}; save it as UTF-8") from None


def _update_row(file: BaselineFile, results: list[Result], lines: list[str]) -> list[str]:
    """Change or add the row of these results in `lines`, and say what changed."""
    case = results[0].case
    entries = file.entries_of(case)
    row = entries[0].row if entries else Row(0, (), file.header.delimiter)
    old = [row.cell(index) for index in range(len(file.columns))]
    new = old.copy()
    new[file.name_column] = old[file.name_column] or case.model
    if VARIANT in file.columns and not entries:
        new[file.columns.index(VARIANT)] = case.variant or NO_VARIANT
    name = f"{case.model} {case.variant}".strip()
    changes = []
    for column, value in _new_values(file, results).items():
        index = file.columns.index(column)
        new[index] = value
        changes.append(f"{file.path}: {name} {column}: {old[index] or '(none)'} -> {value}")
    if not entries:
        lines.append(_line(new, row))
    elif new != old:
        for entry in entries:
            lines[entry.row.line - 1] = _line(new, entry.row)
    return changes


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
