"""The data files beside this module: everything that differs between models."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from importlib import resources
from types import UnionType
from typing import Any

import tomli

Values = dict[str, Any]


@functools.cache
def table(name: str) -> Mapping[str, Mapping[str, Any]]:
    text = resources.files(__package__).joinpath(f"{name}.toml").read_text(encoding="utf-8")
    return tomli.loads(text)


def row(table_name: str, name: str) -> Values:
    """A copy, since configs keep and change what they are given."""
    return copy.deepcopy(dict(table(table_name).get(name, {})))


def values_of(role: str, values: Values, kind: type | UnionType) -> Values:
    """Those of a config's values that have this role and are of this kind."""
    keys = table("roles")[role]["keys"]
    return {key: values[key] for key in keys if isinstance(values.get(key), kind)}


def sizes_of(role: str, values: Values) -> dict[str, int]:
    return {key: size for key, size in values_of(role, values, int).items() if size > 0}


def size_of(role: str, values: Values, default: int = 0) -> int:
    return next(iter(sizes_of(role, values).values()), default)
