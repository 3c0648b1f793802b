"""Turns the text of an option into its value. Each raises ValueError with what was expected."""

from __future__ import annotations

import math
import re


def count(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise ValueError("a whole number above 0")
    return int(text)


def seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**32):
        raise ValueError(f"a whole number from 0 to {2**32 - 1}")
    return int(text)


def positive(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError("a number above 0")
    return value


def share(text: str) -> float:
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise ValueError("a share from 0 to 1, or from 0% to 100%")
    return value


def memory(text: str) -> int:
    """Bytes. Units are binary, as cards are sold, and a bare number is gigabytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([mg])(?:i?b)?)?", text.lower())
    if not match or not float(match[1]):
        raise ValueError("a size such as 16GB or 512MB")
    return int(float(match[1]) * (1 << 20 if match[2] == "m" else 1 << 30))


def pair(text: str) -> str:
    key, equals, _ = text.partition("=")
    if not (key.strip() and equals):
        raise ValueError("KEY=VALUE")
    return text
