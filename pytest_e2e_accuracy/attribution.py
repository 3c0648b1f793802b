"""Tells an exception of ours from one that the model or the compiler raised."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

PACKAGE = f"{Path(__file__).parent}{os.sep}"
OUR_ERROR = "internal error of pytest-e2e-accuracy, not of the model or the compiler"
LOST_CARD = "the card was lost"
_BUILDERS = f"{PACKAGE}suites{os.sep}"
_HANDOVERS: list[tuple[str, range]] = []


def runs_their_code(function: Function) -> Function:
    """Marks a function that does little but call the model, the compiler or one of their operators.

    By its lines, and not by a wrapper, which Dynamo would trace.
    """
    code = function.__code__
    last = max(line or 0 for _, _, line in code.co_lines())
    _HANDOVERS.append((code.co_filename, range(code.co_firstlineno, last + 1)))
    return function


def is_ours(error: BaseException) -> bool:
    """Whether our innermost frame was at work of its own."""
    steps = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, line) for frame, line in steps]
    ours = [place for place in places if place[0].startswith(PACKAGE)]
    if not ours or ours[-1][0].startswith(_BUILDERS):
        return False
    return not any(ours[-1][0] == file and ours[-1][1] in lines for file, lines in _HANDOVERS)
