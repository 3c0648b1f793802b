"""A folder of result CSVs, which shards, selections and backends may share, even at once."""

from __future__ import annotations

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pytest_e2e_accuracy.case import MODES, Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.reports import escape, phrases
from pytest_e2e_accuracy.reports.incumbent_csv import COLUMNS, Cells, cells_of, read_cells
from pytest_e2e_accuracy.result import RunResults
from pytest_e2e_accuracy.textfile import cannot_write, replace_file
from pytest_e2e_accuracy.variants import NO_BACKEND, backend_of

Line = tuple[Case, Cells]
"""A row, with as much of its case as the row and the file's place tell."""


def write_csvs(folder: Path, run: RunResults, selection: str = "") -> None:
    """Other cases keep their rows. A lost case has none, which is how the dashboards know it."""
    cases = [result.case for result in run.results]
    devices = {case.device for case in cases} or {str(run.environment.get("device", "auto"))}
    backends = {case.backend for case in cases} or {""}
    lost = [
        replace(phrases.case_of(case_id), device=device, backend=backend)
        for case_id in run.lost
        for device in devices
        for backend in backends
    ]
    lines = [(r.case, {**cells_of(r), "selection": selection}) for r in run.results]
    with opened(folder) as files:
        files.remove([*cases, *lost])
        files.add(lines)


@contextmanager
def opened(folder: Path) -> Iterator[CsvFolder]:
    """Nobody else changes the files meanwhile, and what has changed is saved at the end."""
    try:
        with _locked(folder):
            yield (files := CsvFolder(folder))
            files.save()
    except OSError as error:
        raise cannot_write(folder, error) from error


class CsvFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lines: dict[Path, list[Line]] = {}
        self._changed: set[Path] = set()

    def take(self, is_wanted: Callable[[Line], bool], spared: Iterable[Path]) -> list[Line]:
        """Remove rows from every file that can be read, and return them."""
        real = {path: os.path.realpath(path) for path in self._files("*/*", "*/*/*")}
        left_alone, taken = {*map(str, spared)}, []
        for path in (path for path in real if real[path] not in left_alone):
            with suppress(InputError):  # Whoever needs that file hears of it.
                taken += self._take(path, is_wanted)
        return taken

    def remove(self, cases: Iterable[Case]) -> None:
        """The device `auto` and an empty backend stand for any."""
        of_id = defaultdict(list)
        for case in cases:
            of_id[_safe_id(case)].append(case)

        def is_wanted(line: Line) -> bool:
            return any(is_on_same(line[0], case) for case in of_id.get(_safe_id(line[0]), ()))

        kinds = {_safe(same[0].category): same[0] for same in of_id.values()}
        for path in self._files(*{str(csv_path(kind).parent) for kind in kinds.values()}):
            if _safe(self._kind_of(path).category) in kinds:
                if not self._of(path):
                    self._changed.add(path)
                self._take(path, is_wanted)

    def add(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self._of(path := self._file_for(line[0])).append(line)
            self._changed.add(path)

    def put_back(self, lines: Iterable[Line]) -> None:
        """Unless another run has written the case meanwhile."""
        for line in lines:
            if all(other != line[0] for other, _ in self._of(self._file_for(line[0]))):
                self.add([line])

    def save(self) -> None:
        # Rows that move are written before their old file changes.
        for path in sorted(self._changed, key=lambda path: (not self._of(path), path.exists())):
            rows = sorted((cells for _, cells in self._of(path)), key=lambda cells: cells["name"])
            if rows:
                replace_file(path, [_text(rows)])
            else:
                path.unlink(missing_ok=True)

    def _file_for(self, case: Case) -> Path:
        """The scripts allow one row for a model, so each backend has a file.

        The name without a backend is Inductor's, or else that of the first to come.
        """
        backend = backend_of(case)
        plain, own = (self._folder / csv_path(case, name) for name in ("", backend))
        if backend == "inductor":
            for other in self._take(plain, lambda line: line[0].backend != backend):
                self._of(moved := self._folder / csv_path(case, other[0].backend)).append(other)
                self._changed.add(moved)
            return plain
        is_taken = any(backend_of(other) != backend for other, _ in self._of(plain))
        return own if is_taken or self._of(own) else plain

    def _files(self, *folders: str) -> list[Path]:
        """Ours under these patterns, whether saved yet or not."""
        found = {path for name in folders for path in self._folder.glob(f"{name}/*_accuracy.csv")}
        return sorted(path for path in {*found, *self._lines} if self._kind_of(path).mode)

    def _kind_of(self, path: Path) -> Case:
        """What a file's place tells. The mode is empty if its name is not one of ours."""
        *variant, suite, dtype, name = path.relative_to(self._folder).parts
        start = re.escape(f"inductor_{suite}_{dtype}")
        named = re.match(rf"{start}_({'|'.join(MODES)})_([^_]+)_", name)
        mode, device = named.groups() if named else ("", "")
        return Case(suite, "", dtype, mode, "".join(variant), device=device)

    def _take(self, path: Path, is_wanted: Callable[[Line], bool]) -> list[Line]:
        taken = [line for line in self._of(path) if is_wanted(line)]
        if taken:
            self._lines[path] = [line for line in self._of(path) if not is_wanted(line)]
            self._changed.add(path)
        return taken

    def _of(self, path: Path) -> list[Line]:
        if path not in self._lines:
            try:
                rows = read_cells(path) if path.is_file() else []
            except InputError as error:
                raise InputError(f"{error}: mend or remove it, so that rows can be added") from None
            self._lines[path] = [(self._case_of(path, cells), cells) for cells in rows]
        return self._lines[path]

    def _case_of(self, path: Path, cells: Cells) -> Case:
        kind = self._kind_of(path)
        device, backend = cells.get("dev") or kind.device, cells.get("backend") or "inductor"
        return replace(kind, model=cells["name"], device=device, backend=backend)


def is_on_same(written: Case, case: Case) -> bool:
    """Whether a row is for the case's device and backend, where those are known."""
    same_backend = not case.backend or written.backend in (case.backend, NO_BACKEND)
    return same_backend and _device(case) in ("auto", _device(written))


def csv_path(case: Case, backend: str = "") -> Path:
    """Relative to the folder.

    Intel's scripts take any `*_xpu_accuracy.csv` for plain compilation, wherever it is, so what
    sets a file apart follows the device.
    """
    variant, suite, dtype = map(_safe, (case.variant, case.suite, case.dtype))
    words = ("inductor", suite, dtype, case.mode, _device(case), variant, backend, "accuracy")
    return Path(variant, suite, dtype, "_".join(map(_safe, filter(None, words))) + ".csv")


def _device(case: Case) -> str:
    return case.device.partition(":")[0].strip().casefold()


def _safe(name: str) -> str:
    return re.sub(r"[^\w.+-]|^\.", "_", name)


def _safe_id(case: Case) -> tuple[str, str]:
    return _safe(case.category), escape.one_line(case.model)


def _text(rows: list[Cells]) -> str:
    columns = list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)]))
    table = [columns, *([row.get(name, "") for name in columns] for row in rows)]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(escape.spreadsheet_cell, r) for r in table)
    return text.getvalue()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    marker = folder / ".lock"
    with ExitStack() as held:
        with suppress(OSError, ImportError):  # Then runs must not finish at the same moment.
            import fcntl

            while True:
                file = held.enter_context(marker.open("a"))
                held.callback(_remove_if_same, marker, file.fileno())
                fcntl.flock(file, fcntl.LOCK_EX)
                if _is_same(marker, file.fileno()):  # The last holder removes its marker.
                    break
                held.close()
        yield


def _is_same(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _remove_if_same(path: Path, descriptor: int) -> None:
    if _is_same(path, descriptor):
        path.unlink()
