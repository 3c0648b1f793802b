"""From a name and a size to a diffusers class, its config and the size of its input."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import resources
from typing import Any

import tomli

from pytest_e2e_accuracy.errors import did_you_mean
from pytest_e2e_accuracy.suites.workload import UnavailableModelError, UnknownModelError

_LARGEST_FIRST = ("full", "shallow", "tiny")


@dataclass(frozen=True)
class Architecture:
    model_class: Any
    config: dict[str, Any]
    grid: tuple[int, ...]
    """Frames if it is a video, then height and width."""
    tokens: int
    """In the prompt; 0 if it takes none."""
    fixed: str
    """`grid` or `tokens`, if the model is made for only one size of that."""
    amplify: dict[str, float]
    """Factors for the random weights whose names end so."""


def rows() -> dict[str, Any]:
    text = resources.files(__package__).joinpath("models.toml").read_text(encoding="utf-8")
    return tomli.loads(text)


def find(name: str, size: str) -> Architecture:
    import diffusers

    if name not in (table := rows()):
        hint = did_you_mean(name, table)
        raise UnknownModelError(f"the suite diffusers has no model called {name!r}{hint}")
    row = table[name]
    if not hasattr(diffusers, row["class"]):
        raise UnavailableModelError(f"diffusers {diffusers.__version__} has no {row['class']}")
    config: dict[str, Any] = {}
    for layer in _LARGEST_FIRST[: _LARGEST_FIRST.index(size) + 1]:
        config |= row[layer]
    grid, tokens = tuple(config.pop("grid")), config.pop("tokens", 0)
    model_class = getattr(diffusers, row["class"])
    return Architecture(
        model_class, config, grid, tokens, row.get("fixed", ""), row.get("amplify", {})
    )
