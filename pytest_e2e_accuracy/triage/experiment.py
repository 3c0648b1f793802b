"""One run of the check with something changed or watched. It has a process of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import fx, nn

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.attempt import Check, Inspection
from pytest_e2e_accuracy.checker.compile import backends
from pytest_e2e_accuracy.checker.compile.compiler import CompiledRun, Compiler
from pytest_e2e_accuracy.checker.hardware import environment
from pytest_e2e_accuracy.checker.hardware.devices import card_memories
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.torch_compat import dynamo, inductor
from pytest_e2e_accuracy.torch_compat.lookup import MovedApiError
from pytest_e2e_accuracy.triage import exclusion
from pytest_e2e_accuracy.triage.journal import Journal
from pytest_e2e_accuracy.triage.kernels.audit import Audit
from pytest_e2e_accuracy.triage.kernels.interpreter import interpret_instead
from pytest_e2e_accuracy.triage.model_map import ModelMap, place_error
from pytest_e2e_accuracy.triage.repro.capture import Capture
from pytest_e2e_accuracy.variants import VARIANTS


@dataclass(frozen=True)
class Trial:
    """How an experiment differs from the case."""

    variant: str | None = None
    backend: str = ""
    options: tuple[str, ...] = ()
    prelude: str = ""
    """Python that runs before compilation, with the model as `model`."""
    excluded: tuple[str, ...] = ()
    """Submodules that run eagerly."""
    in_source: bool = False
    """Hide them from Dynamo too, where otherwise they are cut out of its graphs."""
    apart: bool = False
    """Cut them out, but compile them on their own: the control for an exclusion."""
    watch: str = ""
    """`uses` lists the patterns and passes that apply, and `survey` also saves the graphs.
    `kernels` audits generated kernels, and `launches` also saves each one's inputs first.
    `graphs` runs Inductor's final graphs eagerly in place of the code made from them."""


def run_experiment(
    supervision: Supervision, case: dict[str, Any], trial: dict[str, Any], folder: str, call: int
) -> dict[str, Any]:
    """`call` is the one, from 1, on which the case failed."""
    changes, journal, original = Trial(**trial), Journal(Path(folder)), Case.from_json(case)
    changed = replace(
        original,
        variant=original.variant if changes.variant is None else changes.variant,
        backend=changes.backend or original.backend,
        options=(*original.options, *changes.options),
    )
    inspection = Inspection()
    attempt = _Probe(
        changed, supervision, inspection, trial=changes, journal=journal, call=call
    ).attempt()
    if isinstance(inspection.error, MovedApiError):
        journal.add("moved", str(inspection.error))
    elif inspection.error is not None and attempt.phase == "eager":
        journal.add("eager_error", place_error(inspection.error))
    return attempt.to_json()


@dataclass(kw_only=True)
class _Probe(Check):
    trial: Trial
    journal: Journal
    call: int

    def compiler(self) -> Compiler:
        return _ProbeCompiler(
            backends.resolve_backend(self.case.backend),
            backends.parse_options(self.case.options),
            procedure=self.procedure,
            turns=self._turns,
            trial=self.trial,
            journal=self.journal,
            failing_call=self.call,
        )

    def effect(self, compiled: CompiledRun) -> str:
        return ""  # A trial may well switch the variant off: that is what it is for.

    def _admit(self, host_bytes: int, card_bytes: int) -> None:
        self.journal.add("memory", [host_bytes, card_bytes])
        super()._admit(host_bytes, card_bytes)


@dataclass(kw_only=True)
class _ProbeCompiler(Compiler):
    trial: Trial
    journal: Journal
    failing_call: int
    _call: int = 0
    _model: ModelMap = field(default_factory=ModelMap)
    _capturing: Capture | None = None

    def run(self, subject: Subject) -> CompiledRun:
        with ExitStack() as stack:
            if self.trial.watch == "survey":
                stack.enter_context(self._survey(subject))
            elif self.trial.watch in ("kernels", "launches"):
                careful = self.trial.watch == "launches"
                audit = Audit(subject, self._model, self.journal, self._in_failing_call, careful)
                stack.enter_context(audit.watching())
            elif self.trial.watch == "uses":
                stack.enter_context(self._listing_uses())
            elif self.trial.watch == "graphs":
                stack.enter_context(interpret_instead())
            compiled = super().run(subject)
        self._turn(None)
        return compiled

    def compile(self, module: nn.Module) -> Callable[..., Any]:
        trial, self._call = self.trial, 0
        self._model.learn(module)
        try:
            exec(trial.prelude, {"model": module})
        except (ImportError, AttributeError) as error:
            raise MovedApiError(f"torch {torch.__version__} lacks a switch: {error}") from error
        backend = self._dynamo_backend
        if trial.excluded and not trial.in_source:
            cutting = exclusion.cutting(self._model, trial.excluded, backend, apart=trial.apart)
            compiled = self.procedure.compile(module, cutting)
        else:
            exclusion.hide_from_dynamo(module, trial.excluded, backend if trial.apart else None)
            compiled = super().compile(module)

        def call(*args: Any, **kwargs: Any) -> Any:
            self._call += 1
            self._turn("forward")
            result = compiled(*args, **kwargs)
            self._turn("backward" if torch.is_grad_enabled() else None)
            return result

        return call

    def _capture(self, graph: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        dynamo.label_with_own_frame(graph)
        save_call = self._capturing.add_graph(graph, example_inputs) if self._capturing else None
        compiled_at = self._call
        try:
            compiled = super()._capture(graph, example_inputs)
        finally:
            self.journal.add("aot_autograd", dynamo.used_aot_autograd())
        if save_call is None:
            return compiled

        def run_graph(*args: Any) -> Any:
            if compiled_at < self._call == self.failing_call:
                save_call(args)
            return compiled(*args)

        return run_graph

    def _turn(self, direction: str | None) -> None:
        """Where one rank stops, the others go on to wait for it in backward."""
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        self.journal.add(f"direction of rank {rank}", direction)

    def _listing_uses(self) -> AbstractContextManager[None]:
        add = cache(self.journal.add)
        return inductor.watch_transformations(
            add, lambda kind, error: add("unwatched", (kind, str(error)))
        )

    def _in_failing_call(self) -> bool:
        return self._call == self.failing_call

    @contextmanager
    def _survey(self, subject: Subject) -> Iterator[None]:
        journal = self.journal
        journal.add("modules", ModelMap.describe(subject.module))
        journal.add(
            "environment", environment.describe(subject.device, card_memories(subject.device))
        )
        variant = self.procedure.case.variant
        if not variant or VARIANTS[variant].triage in ("kernel", "module"):  # Others get no repro.
            try:
                self._capturing = Capture(subject, self._model, journal, self.failing_call)
                self._capturing.add_model()
            except MovedApiError as error:
                journal.add("unwatched", ("graph", str(error)))
        with self._listing_uses():
            yield
