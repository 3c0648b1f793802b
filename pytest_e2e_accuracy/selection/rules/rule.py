"""A rule: which cases it is about, and what it expects of them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import combinations

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from pytest_e2e_accuracy.backports import StrEnum
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.result import Attempt, Status
from pytest_e2e_accuracy.variants import NO_VARIANT, backend_of, parts

SELECTORS = ("suite", "model", "dtype", "mode", "device", "backend", "size", "variant")
DEFAULT_RERUNS = 2
MAX_RULES_BYTES = 2**20

_RANK = re.compile(r"^rank[0-9]+:")


class Expect(StrEnum):
    PASS = "pass"
    FLAKY = "flaky"
    FAILURE = "failure"
    SKIP = "skip"


@dataclass(frozen=True)
class Rule:
    expect: Expect = Expect.PASS
    reason: str = ""
    where: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Patterns for some of `SELECTORS`. A case must match one pattern of each."""
    versions: Mapping[str, SpecifierSet] = field(default_factory=dict)
    statuses: tuple[Status, ...] = ()
    keys: tuple[str, ...] = ()
    message: re.Pattern[str] | None = None
    reruns: int = DEFAULT_RERUNS
    place: str = ""
    """Where it is written, for messages."""

    def applies_to(self, case: Case, versions: Mapping[str, str]) -> bool:
        """`versions` has each library under its canonical name."""
        return all(self.selects(name, _values(case, name)) for name in self.where) and all(
            _in_range(versions.get(name, ""), wanted) for name, wanted in self.versions.items()
        )

    def selects(self, selector: str, values: Iterable[str]) -> bool:
        patterns = self.where.get(selector, ("*",))
        return any(matches(p.casefold(), value.casefold()) for value in values for p in patterns)

    def covers(self, attempt: Attempt) -> bool:
        """Whether the attempt failed in just the way that this rule expects."""
        if attempt.status not in self.statuses or attempt.is_our_error:
            return False
        if self.message and not self.message.search(attempt.message):
            return False
        if not self.keys:
            return True
        # The fault behind these keys has places too. A place with no key is another fault.
        failing = attempt.failing_keys
        return bool(failing) and all(map(self._allows, failing))

    def _allows(self, key: str) -> bool:
        """A pattern that names no rank speaks of every rank."""
        return any(matches(p, name) for name in (key, _RANK.sub("", key)) for p in self.keys)

    def describe_failure(self) -> str:
        text = " or ".join(self.statuses)
        if self.keys:
            text += f" on no key but {', '.join(self.keys)}"
        if self.message:
            text += f" with a message that matches {self.message.pattern!r}"
        return text


def parse_version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def _values(case: Case, selector: str) -> tuple[str, ...]:
    if selector == "device":
        return case.device, case.device.partition(":")[0]
    if selector == "backend":
        return (backend_of(case),)
    if selector == "variant":
        # A rule about a variant, or a combination, speaks of each combination that has it.
        own = parts(case.variant)
        some = (names for size in range(len(own)) for names in combinations(own, size + 1))
        return tuple(map("+".join, some)) or (NO_VARIANT,)
    return (getattr(case, selector),)


def matches(pattern: str, text: str) -> bool:
    """Only `*` is a wildcard, since keys hold brackets."""
    if "*" not in pattern:
        return pattern == text
    return fnmatchcase(text, re.sub(r"[\[?]", r"[\g<0>]", pattern))


def _in_range(installed: str, wanted: SpecifierSet) -> bool:
    version = parse_version(installed)
    if version is None:
        return False
    # A source build, 2.13.0a0+git1234, counts as 2.13.0 unless the range is as exact as that.
    release = Version(version.base_version)
    return all(
        part.contains(release if re.fullmatch(r"[\d.*]+", part.version) else version, True)
        for part in wanted
    )
