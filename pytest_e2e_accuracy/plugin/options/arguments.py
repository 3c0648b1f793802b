"""What has to be done to the command line before pytest parses it for the last time."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

FOREIGN_DTYPE = pytest.StashKey[str]()
"""The value of a `--dtype` that another plugin or a conftest defines."""
UNJUDGED = 125
"""To `git bisect run`: this commit cannot be judged."""


def adopt_dtype(config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Read `--dtype` as `--e2e-dtype` unless someone else defines it.

    It is never registered, because that would break any conftest that defines it later.
    """
    places = [index for index, arg in enumerate(args) if _is(arg, "--dtype")]
    if not places:
        return
    _, unknown = parser.parse_known_and_unknown_args(args)
    if any(_is(arg, "--dtype") for arg in unknown):
        for index in places:
            args[index] = args[index].replace("--dtype", "--e2e-dtype", 1)
    else:
        last = places[-1]
        config.stash[FOREIGN_DTYPE] = args[last].partition("=")[2] or _following(args, last)


def complete_bisect(args: list[str]) -> None:
    """Give a bare `--e2e-bisect` its default, so that it does not swallow a node id."""
    for index, arg in enumerate(args):
        if arg == "--e2e-bisect":
            from pytest_e2e_accuracy.result import Status

            if _following(args, index) not in list(Status):
                args[index] = f"{arg}={Status.FAIL_ACCURACY}"


@contextmanager
def unjudged_on_error(args: list[str]) -> Iterator[None]:
    """A conftest that does not import gives exit code 4, which git would take for a bad commit."""
    try:
        yield
    except Exception as error:
        if not any(_is(arg, "--e2e-bisect") for arg in args):
            raise
        print(f"This commit cannot be judged: {error}", file=sys.stderr)
        raise SystemExit(UNJUDGED) from error


def _is(arg: str, flag: str) -> bool:
    return str(arg).partition("=")[0] == flag


def _following(args: list[str], index: int) -> str:
    return args[index + 1] if index + 1 < len(args) else ""
