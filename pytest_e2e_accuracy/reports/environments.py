"""Environments as flat lists of facts, and how they differ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pytest_e2e_accuracy.reports import phrases
from pytest_e2e_accuracy.reports.document import Section, table
from pytest_e2e_accuracy.result import RunResults

_LONG_LISTS = ("packages.", "variables.")


def flatten(environment: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Such as `{"torch.version": "2.13.0"}`, with the long lists last."""
    facts: dict[str, str] = {}
    for name, value in environment.items():
        if isinstance(value, dict):
            facts |= flatten(value, f"{prefix}{name}.")
        elif value is not None:
            text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
            facts[f"{prefix}{name}"] = text
    return dict(sorted(facts.items(), key=lambda fact: fact[0].startswith(_LONG_LISTS)))


def differences(environments: Sequence[Mapping[str, Any]]) -> list[tuple[str, ...]]:
    """A row for each fact that is not the same in all: its name, then its value in each."""
    facts = [flatten(environment) for environment in environments]
    names = dict.fromkeys(name for fact in facts for name in fact)
    return [
        (name, *(fact.get(name, "(none)") for fact in facts))
        for name in sorted(names, key=lambda name: name.startswith(_LONG_LISTS))
        if len({fact.get(name) for fact in facts}) > 1
    ]


def machines(run: RunResults) -> list[tuple[dict[str, Any], list[str]]]:
    """Each distinct environment of a run with the ids of its cases, the main one first."""
    found: list[tuple[dict[str, Any], list[str]]] = [(run.environment, [])]
    for result in run.results:
        environment = run.environment_of(result.case.id)
        entry = next((entry for entry in found if entry[0] == environment), None)
        if entry is None:
            found.append(entry := (environment, []))
        entry[1].append(result.case.id)
    return found


def sections(run: RunResults) -> list[Section]:
    facts = [fact for fact in flatten(run.environment).items() if "packages." not in fact[0]]
    return [*table("Environment", ("name", "value"), facts), *machine_sections(run)]


def machine_sections(run: RunResults) -> list[Section]:
    """For a merged run: what sets each machine apart from the first."""
    (main, main_ids), *others = machines(run)
    return [
        Section(
            f"Another environment ran {phrases.count(len(ids), 'case')}",
            phrases.by_category(ids),
            ("name", f"main ({phrases.count(len(main_ids), 'case')})", "this one"),
            differences([main, environment]),
        )
        for environment, ids in others
    ]
