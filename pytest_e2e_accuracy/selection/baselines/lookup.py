"""A baseline, which is one CSV file or a folder of them: which file speaks of a case."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from pytest_e2e_accuracy.case import MODES, Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.selection.baselines.file import VARIANT, BaselineFile
from pytest_e2e_accuracy.selection.tables.table import Notify
from pytest_e2e_accuracy.textfile import read_saved
from pytest_e2e_accuracy.variants import NAME_PATTERN, combined, obstacle, parts

# PyTorch's file names shorten these.
_OTHER_NAMES = {"timm_models": "timm", "eager": "dynamo_eager"}
_VARIANT_IN_NAME = re.compile(rf"(?<![a-z])(?<!no_){NAME_PATTERN}(?![a-z])")


class Baseline:
    def __init__(self, path: Path, suite: str, notify: Notify) -> None:
        self._path = path
        self._is_folder = path.is_dir()
        paths = _files_of_suite(path, suite) if self._is_folder else [path]
        self._files = {p.stem.casefold(): BaselineFile(p, read_saved(p), notify) for p in paths}
        if not paths:
            notify(f"{path}: no baseline for this suite, such as inductor_{suite}_training.csv")

    def file_for(self, case: Case) -> BaselineFile | None:
        """A backend with no file of its own is held to Inductor's. Variants never share one."""
        if not self._is_folder:
            (file,) = self._files.values()
            return file if holds_variant(file, case) else None
        stems = [*file_stems(case), *file_stems(replace(case, backend="inductor"))]
        return next((self._files[stem] for stem in stems if stem in self._files), None)

    def gaps(self, cases: Iterable[Case]) -> list[str]:
        """A notice if there are cases to run of which the baseline says nothing."""
        silent = [
            case.category
            for case in cases
            if not obstacle(case) and not ((f := self.file_for(case)) and f.status_column(case))
        ]
        more = f" and {len(silent) - 3} more" if len(silent) > 3 else ""
        notice = f"{self._path}: no baseline for {', '.join(silent[:3])}{more}"
        return [notice] if silent and self._files else []


def csv_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.[cC][sS][vV]"))


def _files_of_suite(folder: Path, suite: str) -> list[Path]:
    files = csv_files(folder)
    if not files:
        raise InputError(f"{folder}: no .csv files in the folder of baselines")
    return [file for file in files if is_named_for(file, suite)]


def is_named_for(file: Path, suite: str) -> bool:
    names = (suite.casefold(), _OTHER_NAMES.get(suite, suite.casefold()))
    endings = tuple(f"_{name}_{mode}" for name in names for mode in MODES)
    return f"_{file.stem.casefold()}".endswith(endings)


def holds_variant(file: BaselineFile, case: Case) -> bool:
    """For a file given by itself: its `variant` column decides, or else its name."""
    if VARIANT in file.columns:
        return True
    # The suite may be a user's folder with a name such as `export`.
    stem = re.sub(rf"(.*){re.escape(case.suite.casefold())}(?=_)", r"\1", file.path.stem.casefold())
    return case.variant in map(combined, map(parts, _VARIANT_IN_NAME.findall(stem) or [""]))


def file_stems(case: Case) -> list[str]:
    """The names that the case's file may have, the most specific first."""
    device = case.device.partition(":")[0]
    backend = case.backend.replace(":", "_")
    prefixes = (f"{device}_{backend}", backend, _OTHER_NAMES.get(backend, backend), "")
    return [
        "_".join(filter(None, (*start, suite, case.mode))).casefold()
        for suite in (case.suite, _OTHER_NAMES.get(case.suite, case.suite))
        # PyTorch has both dynamic_inductor_... and cpu_inductor_freezing_...
        for start in (
            *((case.variant, prefix) for prefix in prefixes),
            *((prefix, case.variant) for prefix in prefixes),
        )
    ]
