"""The error for anything that the user can put right."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Bad options or a bad file. The message names the cause, and is shown without a traceback."""


def nearest(name: str, known: Iterable[str]) -> str:
    """The most similar of the known names, of which there must be one."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    return by_folded[difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0)[0]]
