"""Finds the smallest submodule whose exclusion from compilation cures the case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_e2e_accuracy.triage.bisection import single_cures
from pytest_e2e_accuracy.triage.experiment import Trial
from pytest_e2e_accuracy.triage.lab import Effect, Lab
from pytest_e2e_accuracy.triage.model_map import is_within


@dataclass
class ModuleSearch:
    """Holds the best answer so far, which stands if time runs out."""

    lab: Lab
    paths: Sequence[str]
    """Every module that can be called, in the model's order."""
    base: Trial
    found: str | None = None
    notes: list[str] = field(default_factory=list)

    def run(self, suspects: Sequence[str]) -> None:
        """`suspects` are where a wrong kernel points. They are tried first, then their parents."""
        if suspects:
            inner = suspects[-1] if is_within(suspects[0], suspects[-1]) else suspects[0]
            around = [path for path in reversed(self.paths) if is_within(inner, path)]
            known = (path for path in [*suspects, *around] if path and path in self.paths)
            self.found = next((p for p in known if self._exclude([p]) is Effect.CURED), None)
        if self.found not in suspects:
            self._bisect(self.found or "")

    def _bisect(self, current: str) -> None:
        while (child := self._guilty_child(current)) is not None:
            self.found = current = child
        # That the model itself is guilty is only a finding if its parts could be tried.
        children = self._children("")
        if not current and (not children or self._exclude(children) is not Effect.UNKNOWN):
            self.found = ""

    def _guilty_child(self, parent: str) -> str | None:
        """One that still fails when compiled apart. Others cure only by breaking a fusion."""
        bystanders = []
        for child in single_cures(self._children(parent), self._exclude, suspected=True):
            if self._exclude([child], apart=True) is not Effect.CURED:
                return child
            bystanders.append(child)
        if bystanders:
            self.notes.append(
                f"Cutting the graph around {' or '.join(bystanders)} also cures the case, even "
                "with both sides compiled: the fault needs operators on both sides of that cut."
            )
        return bystanders[0] if len(bystanders) == 1 and not parent else None

    def _children(self, parent: str) -> list[str]:
        children: list[str] = []
        for path in self.paths:
            is_inside = path != parent and is_within(path, parent)
            if is_inside and not (children and is_within(path, children[-1])):
                children.append(path)
        return children

    def _exclude(self, paths: Sequence[str], *, apart: bool = False) -> Effect:
        trial = replace(self.base, excluded=tuple(paths), apart=apart)
        effect = self.lab.test(trial).effect
        if effect is Effect.UNKNOWN and not trial.in_source:  # Not every graph can be cut.
            return self.lab.test(replace(trial, in_source=True)).effect
        return effect
