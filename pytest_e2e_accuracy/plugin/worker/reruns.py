"""Tells pytest-rerunfailures which failures of a case to rerun."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pytest

from pytest_e2e_accuracy.plugin.worker.item import CaseFailure, FinalFailure
from pytest_e2e_accuracy.result import Outcome, Result, Status
from pytest_e2e_accuracy.selection.expectations import Expectation

_OPTIONS = ("reruns", "reruns_delay", "reruns_mode", "force_reruns", "max_suite_reruns")
_FILTERS = ("only_rerun", "rerun_except")


@dataclass(frozen=True)
class Reruns:
    """How many a case may have."""

    of_any_failure: int = 0
    of_accuracy_failure: int = 0
    """The most, whatever size runs."""
    expectation: Expectation = field(default_factory=Expectation)
    only: tuple[str, ...] = ()
    but: tuple[str, ...] = ()

    def follow(self, result: Result, message: str) -> bool:
        """Whether another attempt comes after this result."""
        limit = self.of_any_failure
        if result.status is Status.FAIL_ACCURACY:
            by_rule = self.expectation.after(result.decisive).reruns
            limit = min(self.of_accuracy_failure, max(limit, by_rule))
        text = f"{CaseFailure.__name__}: {message}"
        return (
            result.outcome is Outcome.FAILED
            and len(result.attempts) <= limit
            and (not self.only or any(re.search(pattern, text) for pattern in self.only))
            and not any(re.search(pattern, text) for pattern in self.but)
        )


def spare_final_failures(config: pytest.Config) -> None:
    if _installed(config):
        final = f"^{FinalFailure.__name__}: "
        config.option.rerun_except = [*_patterns(config, "rerun_except"), final]


def allow_reruns(item: pytest.Item, expectation: Expectation) -> Reruns:
    """Call this before pytest-rerunfailures' protocol, which reads the mark at its start."""
    config = item.config
    if not _installed(config) or config.getoption("usepdb", False):
        return Reruns()

    import pytest_rerunfailures

    asked = pytest_rerunfailures.get_reruns_count(item) or 0
    if expectation.reruns > asked:
        delay = pytest_rerunfailures.get_reruns_delay(item)
        item.add_marker(pytest.mark.flaky(expectation.reruns, reruns_delay=delay), append=False)
    return Reruns(
        of_any_failure=asked,
        of_accuracy_failure=pytest_rerunfailures.get_reruns_count(item) or 0,
        expectation=expectation,
        only=_patterns(config, "only_rerun"),
        but=_patterns(config, "rerun_except"),
    )


def options_for_workers(config: pytest.Config) -> dict[str, Any]:
    """With the ini file's settings filled in, since a remote worker lacks that file."""
    if not _installed(config):
        return {}
    options = {name: config.getoption(name, None) for name in _OPTIONS}
    for name, parse in (("reruns", int), ("reruns_delay", float)):
        if options[name] is None:
            with suppress(TypeError, ValueError):  # It is not set.
                options[name] = parse(config.getini(name))
    return {**options, **{name: list(_patterns(config, name)) for name in _FILTERS}}


def keep_counts_on_this_machine(config: pytest.Config) -> None:
    """pytest-rerunfailures' workers connect to 127.0.0.1, to share their counts.

    Only tests that crash a worker need that, and `--max-suite-reruns`. A remote worker or a
    sandbox has no controller there.
    """
    if _installed(config):
        import pytest_rerunfailures

        pytest_rerunfailures.HAS_PYTEST_HANDLECRASHITEM = False


def _installed(config: pytest.Config) -> bool:
    return hasattr(config.option, "reruns")


def _patterns(config: pytest.Config, name: str) -> tuple[str, ...]:
    try:
        return tuple(config.getoption(name) or config.getini(name))
    except ValueError:  # Older versions have no such ini setting.
        return ()
