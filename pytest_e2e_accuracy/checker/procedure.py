"""How a case is compiled and what it is held against. A variant overrides what it changes."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.compile.backends import Backend
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.checker.reference.runs import ReferenceRuns
from pytest_e2e_accuracy.suites.workload import Footprint, Workload
from pytest_e2e_accuracy.variants import VARIANTS

if TYPE_CHECKING:
    from pytest_e2e_accuracy.checker.attempt import Check
    from pytest_e2e_accuracy.checker.compile.compiler import CompiledRun, Compiler


class NotApplicableError(Exception):
    """The variant has nothing to act on in this model. The case is skipped."""


class NoEffectError(Exception):
    """The variant should have changed the run, and did not. The case cannot pass."""


class Procedure:
    """Plain `torch.compile`. The methods are in the order in which a check calls them."""

    uses_dynamo: ClassVar[bool] = True
    repeats_draws: ClassVar[bool] = False
    """No draw can be seen after the first call, so all steps have that call's seed."""

    def __init__(self, case: Case) -> None:
        self.case = case

    @contextmanager
    def session(self, check: Check) -> Iterator[None]:
        """Around the whole check, from before it has run any operator."""
        yield

    def adjusted(self, case: Case) -> Case:
        return case

    def footprint(self, plain: Footprint) -> Footprint:
        return plain

    def take_from(self, workload: Workload) -> None:
        """The suite's own copy of the model is dropped after this, since it may fill a card."""

    def rehearse(self, subject: Subject) -> None:
        """The place to change the model or the steps, for all runs alike."""
        subject.rehearse()

    def run(self, compiler: Compiler, subject: Subject) -> CompiledRun:
        return compiler.run(subject)

    def settings(self) -> Mapping[str, Any]:
        """Inductor's. The user's own win over them."""
        return {}

    def compile(self, module: nn.Module, backend: Backend) -> Callable[..., Any]:
        """Gets a private copy of the model, and may change it."""
        return torch.compile(module, backend=backend)

    def on_any_rank(self, happened: bool) -> bool:
        """Processes that communicate must all start again if one does."""
        return happened

    def reference_runs(self, subject: Subject, compiled: CompiledRun) -> list[ReferenceRuns]:
        return [ReferenceRuns(subject, compiled.tapes, call) for call in range(len(subject.steps))]

    def sequel(self, subject: Subject, compiled: CompiledRun) -> tuple[Procedure, Subject] | None:
        """What to check next, once this run has passed."""
        return None

    def effect(self, compiled: CompiledRun) -> str:
        """A sentence on what shows that the variant was at work, or else `NoEffectError`."""
        return ""


def procedure_of(case: Case) -> Procedure:
    if not case.variant:
        return Procedure(case)
    name = f"{__package__}.variants.{VARIANTS[case.variant].procedure}"
    procedure: Procedure = pkgutil.resolve_name(name)(case)
    return procedure
