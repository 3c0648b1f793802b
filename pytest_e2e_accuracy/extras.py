"""The libraries that only some suites and variants need. Each is an extra of the same name."""

from __future__ import annotations

from importlib.util import find_spec


def lack_of(extra: str) -> str | None:
    """The end of a sentence that begins with what needs it."""
    if not extra or find_spec(extra):
        return None
    return f"needs {extra}: pip install 'pytest-e2e-accuracy[{extra}]'"
