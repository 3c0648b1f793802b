"""A case as a pytest item."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError

if TYPE_CHECKING:
    from pytest_e2e_accuracy.plugin.worker.execution import Execution

EXECUTION: pytest.StashKey[Execution] = pytest.StashKey()


class CaseFailure(Exception):
    """A red case, which may be rerun."""


class FinalFailure(CaseFailure):
    """One that `--reruns` must leave alone."""


class CaseItem(pytest.Item):
    def __init__(self, *, case: Case, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.case = case

    def runtest(self) -> None:
        self.config.stash[EXECUTION].run(self)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, CaseFailure | InputError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        # pytest's `skip` mark insists on a line number.
        return self.path / self.case.category, 0, f"{self.case.model} ({self.case.category})"
