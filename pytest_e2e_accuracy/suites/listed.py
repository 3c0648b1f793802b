"""Tells a name that we ship from a mistyped one, where the installed library has neither."""

from __future__ import annotations

from pytest_e2e_accuracy.shipped import SHIPPED


def shipped_names(suite: str) -> set[str]:
    text = (SHIPPED / f"{suite}.txt").read_text(encoding="utf-8")
    return {line for line in text.splitlines() if not line.startswith("#")}
