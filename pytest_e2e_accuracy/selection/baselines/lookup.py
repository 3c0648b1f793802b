"""A baseline, which is one CSV file or a folder of them: which file speaks of a case."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from pytest_e2e_accuracy.case import MODES, Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.selection.baselines.file import VARIANT, BaselineFile
from pytest_e2e_accuracy.selection.baselines.scope import dtypes_in_stem
from pytest_e2e_accuracy.selection.tables.table import Notify
from pytest_e2e_accuracy.textfile import read_saved
from pytest_e2e_accuracy.variants import NAME_PATTERN, combined, obstacle, parts

# PyTorch's file names shorten these.
_OTHER_NAMES = {"timm_models": "timm", "eager": "dynamo_eager"}
_VARIANT_IN_NAME = re.compile(rf"(?<![a-z])(?<!no_){NAME_PATTERN}(?![a-z])")


class Folder:
    """Finds a case's file by its name."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._of_stem: dict[str, list[tuple[set[str], Path]]] = defaultdict(list)
        for file in files:
            for stem, dtypes in dtypes_in_stem(file.stem.casefold()):
                if twin := next((f for own, f in self._of_stem[stem] if own == dtypes), None):
                    raise InputError(f"{twin} and {file} are for the same cases: keep one")
                self._of_stem[stem].append((dtypes, file))

    def own_file(self, case: Case) -> Path | None:
        for stem in file_stems(case):
            fitting = [(len(d), file) for d, file in self._of_stem.get(stem, ()) if case.dtype in d]
            if fitting:
                return min(fitting)[1]
        return None

    def inductors_files(self, case: Case) -> set[Path]:
        """Those for the case's suite, mode and variant, on any device and in any dtype."""
        return {
            file
            for stem, files in self._of_stem.items()
            for word in stem.split("_")
            if stem in file_stems(replace(case, backend="inductor", device=word))
            if stem not in file_stems(replace(case, backend="", device=word))
            for _, file in files
        }


class Baseline:
    def __init__(self, path: Path, suite: str, notify: Notify, backend: str = "") -> None:
        self._path = path
        is_folder = path.is_dir()
        paths = _files_of_suite(path, suite) if is_folder else [path]
        self._folder = Folder(paths) if is_folder else None
        other_names = None if is_folder else (suite, backend)
        self._files = {p: BaselineFile(p, read_saved(p), notify, other_names) for p in paths}
        if not paths:
            notify(f"{path}: no baseline for this suite, such as inductor_{suite}_training.csv")

    def file_for(self, case: Case) -> BaselineFile | None:
        """A backend with no file of its own is held to Inductor's. Variants never share one."""
        if folder := self._folder:
            path = folder.own_file(case) or folder.own_file(replace(case, backend="inductor"))
        else:
            path = self._path if holds_variant(self._files[self._path], case) else None
        return self._files[path] if path and self._files[path].speaks_of(case) else None

    def gaps(self, cases: Iterable[Case]) -> list[str]:
        """A notice if there are cases to run of which the baseline says nothing."""
        silent = [case.category for case in cases if not (obstacle(case) or self.file_for(case))]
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
    return any(f"_{stem}".endswith(endings) for stem, _ in dtypes_in_stem(file.stem.casefold()))


def holds_variant(file: BaselineFile, case: Case) -> bool:
    """For a file given by itself: its `variant` column decides, or else its name."""
    if VARIANT in file.columns:
        return True
    # The suite may be a user's folder with a name such as `export`.
    stem = re.sub(rf"(.*){re.escape(case.suite.casefold())}(?=_)", r"\1", file.path.stem.casefold())
    return case.variant in map(combined, map(parts, _VARIANT_IN_NAME.findall(stem) or [""]))


def backend_in_name(case: Case) -> str:
    return case.backend.replace(":", "_").casefold()


def file_stems(case: Case) -> list[str]:
    """The names that the case's file may have, the most specific first."""
    device, backend = case.device.partition(":")[0], backend_in_name(case)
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
