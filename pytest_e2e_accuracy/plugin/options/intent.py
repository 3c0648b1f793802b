"""Which cases a command line may be after, as far as can be told before it is checked."""

from __future__ import annotations

import hashlib
import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise

from pytest_e2e_accuracy.case import MODES, Case
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.plugin.options.table import Settings
from pytest_e2e_accuracy.reports.csv_folder import Line, is_on_same
from pytest_e2e_accuracy.selection.matrix import parse_dtypes, parse_modes, parse_variants
from pytest_e2e_accuracy.selection.suites import resolve_suite
from pytest_e2e_accuracy.variants import NO_VARIANT


class Intent:
    def __init__(self, settings: Settings, options: Namespace, args: Sequence[str]) -> None:
        self.settings = settings
        self._machine = Case("", "", device=settings.device, backend=settings.backend)
        dtypes = getattr(options, "e2e_dtype", None) or _short_dtype(args) or settings.dtypes
        self._axes: dict[str, Sequence[str]] = {}
        self._limit("suite", self._suites, settings.suite)
        self._limit("dtype", parse_dtypes, dtypes or self._machine.dtype)
        self._limit("mode", parse_modes, settings.modes or ",".join(MODES))
        self._limit("variant", parse_variants, settings.variants or NO_VARIANT)

        given = [str(arg) for arg in getattr(options, "file_or_dir", None) or ()]
        ids = [arg for arg in given if any(f"_{mode}" in arg for mode in MODES)]
        self._categories = {os.path.basename(arg.partition("::")[0]) for arg in ids}
        filters = [getattr(options, name, None) for name in ("keyword", "markexpr", "deselect")]
        filters += [getattr(options, "lf", None), os.path.basename(settings.model_list), ids]
        digest = hashlib.sha256(ascii(filters).encode()).hexdigest()[:8]
        words = {f"shard {settings.shard}": settings.shard, f"filter {digest}": any(filters)}
        self.selection = " ".join(word for word, applies in words.items() if applies)
        """Tells apart the runs that each take a part of a category. Empty for the whole."""

    def may_have_selected(self, line: Line) -> bool:
        case, cells = line
        if self.selection and cells.get("selection", "") not in ("", self.selection):
            return False
        on_axes = all(getattr(case, axis) in values for axis, values in self._axes.items())
        return on_axes or case.category in self._categories

    def may_have_written(self, line: Line) -> bool:
        return self.may_have_selected(line) and is_on_same(line[0], self._machine)

    def _suites(self, text: str) -> list[str]:
        """Suites that conftests add are not known yet, but their folder of CSVs is."""
        has_rows = self.settings.csv and text.isidentifier() and (self.settings.csv / text).is_dir()
        return [text if has_rows else resolve_suite(text).name]

    def _limit(self, axis: str, parse: Callable[[str], Sequence[str]], text: str) -> None:
        with suppress(InputError, OSError):  # A slip may have been meant as anything.
            self._axes[axis] = parse(text)


def _short_dtype(args: Sequence[str]) -> str:
    """`--dtype` is not registered, and so not among the options."""
    words = [word for arg in args for word in str(arg).split("=", 1)]
    return dict(pairwise(words)).get("--dtype", "")
