"""The data files beside this module: everything that differs between models."""

from __future__ import annotations

import copy
import functools
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any


@functools.cache
def table(name: str) -> Mapping[str, Mapping[str, Any]]:
    text = resources.files(__package__).joinpath(f"{name}.toml").read_text(encoding="utf-8")
    return tomllib.loads(text)


def row(table_name: str, name: str) -> dict[str, Any]:
    """A copy, since configs keep and change what they are given."""
    return copy.deepcopy(dict(table(table_name).get(name, {})))


def sizes_of(role: str, values: Mapping[str, Any]) -> dict[str, int]:
    """The keys among a config's values that have this role and hold a size."""
    keys = table("roles")[role]["keys"]
    return {key: values[key] for key in keys if type(values.get(key)) is int and values[key] > 0}


def size_of(role: str, values: Mapping[str, Any], default: int = 0) -> int:
    return next(iter(sizes_of(role, values).values()), default)
