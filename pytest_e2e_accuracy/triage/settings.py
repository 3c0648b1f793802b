"""Finds the pass, pattern, decomposition, lowering or option that makes the difference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pytest_e2e_accuracy.triage import switches
from pytest_e2e_accuracy.triage.journal import Journal
from pytest_e2e_accuracy.triage.lab import Effect, Lab, single_cures
from pytest_e2e_accuracy.triage.probe import Trial
from pytest_e2e_accuracy.triage.stages import DECOMPOSING_BACKEND, Stage
from pytest_e2e_accuracy.triage.switches import Switches


@dataclass(frozen=True)
class Setting:
    name: str
    trial: Trial
    """Seen to cure the case itself. Its prelude is the workaround."""


def find_setting(
    lab: Lab, stage: Stage, survey: Journal, graph_is_wrong: bool, operators: Sequence[str]
) -> Setting | None:
    """`operators` are those behind a kernel's wrong output, likeliest first."""
    for group, backend in _candidates(lab, stage, survey, graph_is_wrong, operators):
        for name in single_cures(group.names, partial(_effect, lab, group, backend)):
            trial = group.turn_off([name])
            if lab.test(trial).effect is Effect.CURED:
                return Setting(f"{group.kind} {name}", trial)
    return None


def _effect(lab: Lab, group: Switches, backend: str, names: Sequence[str]) -> Effect:
    return lab.test(replace(group.turn_off(names), backend=backend)).effect


def _candidates(
    lab: Lab, stage: Stage, survey: Journal, graph_is_wrong: bool, operators: Sequence[str]
) -> Iterator[tuple[Switches, str]]:
    """Each group, with a quicker backend to search it on, if any."""

    def used(kind: str) -> Switches:
        return switches.transformations(kind, survey.all(kind))

    if stage.name in ("dynamo", "aot_autograd"):
        yield switches.early_options(stage.name), stage.backend
        return
    if not any(survey.all(kind) for kind in ("decomposition", "pass", "lowering")):
        return  # The user's backend has no part of Inductor in it.
    yield switches.users_options(lab.case.options), ""
    if not operators:
        if lab.test(Trial(backend=DECOMPOSING_BACKEND)).effect is Effect.FAILS:
            yield used("decomposition"), DECOMPOSING_BACKEND
        yield used("pattern"), ""
        yield used("pass"), ""
        # Where one pattern is off, another with the same fault may match.
        yield switches.inductor_options(["pattern_matcher=False"]), ""
    if not graph_is_wrong:
        yield switches.code_generation(lab.case.device), ""
        lowered = survey.all("lowering")
        suspects = [operator for operator in operators if operator in lowered]
        yield switches.transformations("lowering", suspects or lowered), ""
