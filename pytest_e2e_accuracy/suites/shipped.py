"""Tells a name that we ship from a mistyped one, where the installed library has neither."""

from __future__ import annotations

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent


def shipped_names(suite: str) -> set[str]:
    # The lists are inside the package in a wheel, and beside it in a checkout.
    paths = (folder / "model_lists" / f"{suite}.txt" for folder in (_PACKAGE, _PACKAGE.parent))
    text = next(path for path in paths if path.is_file()).read_text(encoding="utf-8")
    return {line for line in text.splitlines() if not line.startswith("#")}
