"""The error for anything that the user can put right."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Bad options or a bad file. The message names the cause, and is shown without a traceback."""


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The most similar of the known names in any letter case, if it is similar enough."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.0) -> str:
    """The end of a message about an unknown name; empty where there is nothing to suggest."""
    match = nearest(name, known, cutoff)
    return f"; did you mean {match!r}?" if match else ""


NEEDS_WSL = "a run needs Unix sockets and signals, which Windows lacks: use WSL"
