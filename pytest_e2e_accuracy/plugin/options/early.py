"""Looks at the options before anything can go wrong with them, to clear the last run's reports."""

from __future__ import annotations

import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import pytest

from pytest_e2e_accuracy.errors import NEEDS_WSL

# With any of these pytest runs nothing.
DRY_RUNS = (
    "collectonly",
    "setuponly",
    "setupplan",
    "showfixtures",
    "show_fixtures_per_test",
    "markers",
    "cacheshow",
)
_LOOKED = pytest.StashKey[bool]()


def refuse_windows() -> None:
    """Before any import of ours would end in a traceback."""
    if sys.platform == "win32":
        raise pytest.UsageError(f"pytest-e2e-accuracy: {NEEDS_WSL}")


def clear_old_reports(config: pytest.Config, options: Namespace, args: Sequence[str]) -> None:
    config.stash[_LOOKED] = True
    # A worker has its controller's command line, and does not yet know that it is a worker.
    if "PYTEST_XDIST_WORKER" in os.environ:
        return
    with suppress(TypeError, ValueError, pytest.UsageError):  # A bad setting is told of later.
        if not any(str(arg).startswith("--e2e-") for arg in args) and not config.getini(
            "e2e_suite"
        ):
            return

    refuse_windows()
    from pytest_e2e_accuracy.plugin.controller.old_reports import OldReports

    OldReports.of(config).clear(options, args)


def clear_if_parsing_fails(config: pytest.Config, parser: pytest.Parser) -> None:
    """After a bad value for a plugin's option, pytest calls no hook, but only its cleanups."""

    def clear() -> None:
        if _LOOKED in config.stash or config.args:
            return
        with suppress(ValueError, pytest.UsageError):
            added = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
            args = [*added, *map(str, config.invocation_params.args)]
            clear_old_reports(config, _what_parses(parser, args), args)

    config.add_cleanup(clear)


def _what_parses(parser: pytest.Parser, args: list[str]) -> Namespace:
    options = parser.parse_known_args([])
    for arg, following in pairwise([*args, "-"]):
        if arg.startswith("-"):
            with suppress(pytest.UsageError):
                value = [] if following.startswith("-") else [following]
                parser.parse_known_args([arg, *value], options)
    return options
