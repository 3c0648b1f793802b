"""Node ids on the command line, which pytest can only resolve when they begin with a path."""

from __future__ import annotations

import os
from collections.abc import Sequence

import pytest

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.errors import InputError, nearest


def resolve(
    config: pytest.Config, arguments: Sequence[str], cases: Sequence[Case]
) -> dict[str, list[Case]]:
    """The cases of each argument that names a case or a category. The others are pytest's."""
    known: dict[str, list[Case]] = {}
    for case in cases:
        known[case.id] = [case]
        known.setdefault(case.category, []).append(case)

    named = {}
    for argument in arguments:
        path, separator, model = argument.partition("::")
        # Away from the root folder, pytest prints ids with a relative path in front.
        node_id = os.path.basename(path) + separator + model
        exists = os.path.exists(config.invocation_params.dir / path)
        if node_id in known and (separator or not exists):
            named[argument] = known[node_id]
        elif not (exists or path.endswith(".py") or config.option.pyargs):
            raise InputError(f"no case and no file is called {argument}{_hint(node_id, known)}")
    return named


def _hint(node_id: str, known: dict[str, list[Case]]) -> str:
    of_that_model = [name for name in known if name.endswith(f"::{node_id}")]
    match = of_that_model[0] if of_that_model else nearest(node_id, known)
    return f": did you mean {match}?" if match else ""
