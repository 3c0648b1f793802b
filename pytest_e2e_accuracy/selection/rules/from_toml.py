"""Rules files in TOML: a `[[rule]]` table for each rule."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tomli
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from pytest_e2e_accuracy.case import KNOWN_DTYPES, MODES, SIZES
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.result import Status
from pytest_e2e_accuracy.selection.matrix import choose, parse_variant
from pytest_e2e_accuracy.selection.rules.rule import (
    DEFAULT_RERUNS,
    MAX_RULES_BYTES,
    SELECTORS,
    Expect,
    Rule,
    matches,
)
from pytest_e2e_accuracy.textfile import read_lines, require_text
from pytest_e2e_accuracy.variants import NO_VARIANT, VARIANTS

MAX_RERUNS = 100

_OWNER_OF_KEY = {
    "status": Expect.FAILURE,
    "keys": Expect.FAILURE,
    "message": Expect.FAILURE,
    "reruns": Expect.FLAKY,
}
_KEYS = ("expect", "reason", *SELECTORS, "versions", *_OWNER_OF_KEY)
_CHOICES = {
    "dtype": KNOWN_DTYPES,
    "mode": MODES,
    "size": [size for size in SIZES if size != "auto"],
    "variant": (NO_VARIANT, *VARIANTS),
}
_FAILURES = [status.value for status in Status if status not in (Status.PASS, Status.SKIPPED)]
_HEADER = re.compile(r"""\s*\[\[\s*["']?rule["']?\s*\]\]""", re.IGNORECASE)
_CURLY_QUOTE = re.compile("[\u2018\u2019\u201c\u201d]")
# tomli's time grows with the square of a dotted key's depth.
_DEEP_KEY = re.compile(r"""(?:\.\s*[\w"'-]+\s*){100}""")


def read_toml_rules(path: Path) -> list[Rule]:
    lines = read_lines(path, MAX_RULES_BYTES)
    tables = _parse(path, lines)
    starts = [number for number, line in enumerate(lines, 1) if _HEADER.match(line)]
    rules = []
    for index, table in enumerate(tables):
        line = f":{starts[index]}" if len(starts) == len(tables) else ""
        place = f"{path}{line}: rule {index + 1}"
        try:
            rules.append(_rule(table, place))
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    return rules


def _parse(path: Path, lines: list[str]) -> list[dict[str, Any]]:
    for number, line in enumerate(lines, 1):
        if _DEEP_KEY.search(line):
            raise InputError(f"{path}:{number}: nested too deeply for a rules file")
    # One spelling for the headers, or `[[Rule]]` and `[[rule]]` would lose their order.
    text = "\n".join(line.lower() if _HEADER.match(line) else line for line in lines)
    try:
        tables = _with_known_keys(tomli.loads(text), ["rule"]).get("rule", [])
    except RecursionError:
        raise InputError(f"{path}: nested too deeply for a rules file") from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        number = min(int(place[1]), len(lines)) if place else len(lines)
        is_curly = _CURLY_QUOTE.search(lines[number - 1])
        hint = "; it needs straight quotes, not curly ones" if is_curly else ""
        raise InputError(f"{path}:{number}: not TOML: {error}{hint}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}. Each rule starts with [[rule]]") from None
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{path}: each rule starts with [[rule]], in double brackets")
    return tables


def _rule(raw: dict[str, Any], place: str) -> Rule:
    table = _with_known_keys(raw, _KEYS)
    expect = Expect(choose("expectation", _text(table, "expect"), [e.value for e in Expect]))
    for key, owner in _OWNER_OF_KEY.items():
        if key in table and expect is not owner:
            raise InputError(f'{key!r} goes only with expect = "{owner}"')
    names = _texts(table, "status") if expect is Expect.FAILURE else ()
    statuses = tuple(Status(choose("status", name, _FAILURES)) for name in names)
    if "message" in table and Status.FAIL_ACCURACY in statuses:
        raise InputError("fail_accuracy has no message to match: narrow it with 'keys'")
    if "keys" in table and not set(statuses) <= {
        Status.FAIL_ACCURACY,
        Status.EAGER_TWO_RUNS_DIFFER,
    }:
        raise InputError("only fail_accuracy and eager_two_runs_differ have 'keys'")
    return Rule(
        expect,
        reason=" ".join(_text(table, "reason").split()),
        where={key: _patterns(table, key) for key in SELECTORS if key in table},
        versions=_versions(table.get("versions", {})),
        statuses=statuses,
        keys=tuple(map(require_text, _texts(table, "keys"))) if "keys" in table else (),
        message=_message(require_text(_text(table, "message"))) if "message" in table else None,
        reruns=_reruns(table.get("reruns", DEFAULT_RERUNS)),
        place=place,
    )


def _with_known_keys(table: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    known: dict[str, Any] = {}
    for text, value in table.items():
        key = choose("key", text, keys)
        if key in known:
            raise InputError(f"{key!r} is given twice")
        known[key] = value
    return known


def _text(table: dict[str, Any], key: str) -> str:
    if isinstance(table.get(key), list):
        raise InputError(f"{key!r} takes one string, not a list")
    return _texts(table, key)[0]


def _texts(table: dict[str, Any], key: str) -> tuple[str, ...]:
    if key not in table:
        raise InputError(f"{key!r} is missing")
    values = table[key] if isinstance(table[key], list) else [table[key]]
    if not values or not all(isinstance(value, str) and value.strip() for value in values):
        raise InputError(f"{key!r} must be text in quotes, and not empty")
    return tuple(value.strip() for value in values)


def _patterns(table: dict[str, Any], key: str) -> tuple[str, ...]:
    texts = tuple(map(require_text, _texts(table, key)))
    if any("," in text for text in texts):
        raise InputError(f'several values of {key!r} go in a list: ["one", "two"]')
    if key == "variant":
        texts = tuple(parse_variant(t) if "+" in t and "*" not in t else t for t in texts)
    if key in _CHOICES:
        for text in "+".join(texts).split("+"):
            if not any(matches(text.casefold(), name) for name in _CHOICES[key]):
                choose(key, text, _CHOICES[key])  # For its error, with the nearest name.
    return texts


def _versions(table: object) -> dict[str, SpecifierSet]:
    if not isinstance(table, dict):
        raise InputError("""'versions' must be a table, such as { torch = "<2.13" }""")
    ranges = {}
    for library in table:
        text = _text(table, library)
        try:
            ranges[str(canonicalize_name(library))] = SpecifierSet(text)
        except InvalidSpecifier:
            raise InputError(
                f'{text!r} is not a range of {library} versions, such as ">=2.11,<2.13" or '
                '"==2.12.*"'
            ) from None
    return ranges


def _message(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"'message' is not a regular expression: {error}") from None


def _reruns(value: object) -> int:
    if type(value) is not int or not 1 <= value <= MAX_RERUNS:
        raise InputError(f"'reruns' must be a whole number from 1 to {MAX_RERUNS}")
    return value
