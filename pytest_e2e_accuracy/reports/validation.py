"""Checks data read from a file against the annotations of the dataclass that holds it."""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Callable
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints


def check_fields(record: Any) -> bool:
    """Raise TypeError for a field of the wrong type, at any depth."""
    values = vars(record)
    for name, fits in _field_tests(record.__class__):
        if not fits(values[name]):
            raise TypeError(f'"{name}" cannot be {reprlib.repr(values[name])}')
    return True


@cache
def _field_tests(cls: Any) -> list[tuple[str, Callable[[Any], bool]]]:
    return [(name, _test_for(hint)) for name, hint in get_type_hints(cls).items()]


def _test_for(hint: Any) -> Callable[[Any], bool]:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return lambda value: True
    if origin is UnionType:
        present = _test_for(arguments[0])  # The only unions are `X | None`.
        return lambda value: value is None or present(value)
    if origin is dict:
        entry = _test_for(arguments[1])
        return lambda value: isinstance(value, dict) and all(map(entry, value.values()))
    if origin in (tuple, list):
        item = _test_for(arguments[0])
        return lambda value: isinstance(value, tuple | list) and all(map(item, value))
    if dataclasses.is_dataclass(hint):
        return check_fields
    types = (int, float) if hint is float else hint
    return lambda value: isinstance(value, types)
