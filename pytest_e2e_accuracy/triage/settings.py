"""Finds the pass, pattern, decomposition, lowering or option that makes the difference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from pytest_e2e_accuracy.torch_compat.lookup import MovedApiError
from pytest_e2e_accuracy.triage import switches
from pytest_e2e_accuracy.triage.bisection import single_cures
from pytest_e2e_accuracy.triage.experiment import Trial
from pytest_e2e_accuracy.triage.journal import Journal
from pytest_e2e_accuracy.triage.lab import Effect, Lab
from pytest_e2e_accuracy.triage.stages import Stage, may_have_used_inductor
from pytest_e2e_accuracy.triage.switches import Switches

_DECOMPOSING_BACKEND = "aot_eager_decomp_partition"


@dataclass(frozen=True)
class Setting:
    name: str
    trial: Trial
    """Seen to cure the case itself. Its prelude is the workaround."""


@dataclass
class SettingSearch:
    lab: Lab
    stage: Stage
    survey: Journal
    graph_is_wrong: bool
    operators: Sequence[str]
    """Those behind a kernel's wrong output, likeliest first."""
    notes: list[str] = field(default_factory=list)

    def find(self) -> Setting | None:
        for search in self._searches():
            try:
                if setting := next(search, None):
                    return setting
            except MovedApiError as error:
                self.notes.append(f"Some settings were not tried: {error}.")
        return None

    def _searches(self) -> Iterator[Iterator[Setting]]:
        lab = self.lab
        yield self._search(switches.users_options(lab.case.options))
        if self.stage.name in ("dynamo", "aot_autograd"):
            yield self._search(switches.early_options(self.stage.name), self.stage.backend)
            return
        for kind, message in dict(self.survey.all("unwatched")).items():
            if kind != "graph":
                self.notes.append(f"Not every {kind} was tried: {message}.")
        is_transformed = self.survey.all("decomposition") or self.survey.all("pass")
        if not is_transformed and not may_have_used_inductor(self.survey):
            return  # The user's backend has no part of Inductor in it.
        if not self.operators:
            if lab.test(Trial(backend=_DECOMPOSING_BACKEND)).effect is Effect.FAILS:
                yield self._search(self._used("decomposition"), _DECOMPOSING_BACKEND)
            yield self._patterns()
            yield self._search(self._used("pass"))
        if not self.graph_is_wrong:
            yield self._search(switches.code_generation(lab.case.device))
            lowered = self.survey.all("lowering")
            suspects = [operator for operator in self.operators if operator in lowered]
            yield self._search(switches.transformations("lowering", suspects or lowered))

    def _used(self, kind: str) -> Switches:
        return switches.transformations(kind, self.survey.all(kind))

    def _search(self, group: Switches, quicker_backend: str = "") -> Iterator[Setting]:
        def effect(names: Sequence[str]) -> Effect:
            return self.lab.test(replace(group.turn_off(names), backend=quicker_backend)).effect

        for name in single_cures(group.names, effect):
            trial = group.turn_off([name])
            if self.lab.test(trial).effect is Effect.CURED:
                yield Setting(f"{group.kind} {name}", trial)

    def _patterns(self) -> Iterator[Setting]:
        """Where one is off, a twin with the same fault often matches, and must be off too."""
        group, twins = self._used("pattern"), list[str]()

        def turn_off(names: Sequence[str]) -> Trial:
            return replace(group.turn_off([*names, *twins]), watch="uses")

        while group.names:
            run = self.lab.test(turn_off(group.names))
            new = [
                name for name in run.journal.all("pattern") if name not in (*group.names, *twins)
            ]
            if run.effect is not Effect.FAILS or not new:
                break
            twins += new
        for name in single_cures(group.names, lambda names: self.lab.test(turn_off(names)).effect):
            yield Setting(f"pattern {name}", turn_off([name]))
