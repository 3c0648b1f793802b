"""The hooks that other plugins and conftest files can implement."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_e2e_accuracy.selection.suites import Suite


def pytest_e2e_suites(config: pytest.Config) -> Iterable[Suite] | None:
    """Return more suites for `--e2e-suite` to name.

    This runs in pytest's own process, before `pytest_configure`, and should not import torch:
    a suite names its builder as an import string, which each case's child process resolves.
    """
