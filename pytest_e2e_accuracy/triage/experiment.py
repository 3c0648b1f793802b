"""One run of the check with something changed or watched. It has a process of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import fx, nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.attempt import Given, check_case
from pytest_e2e_accuracy.checker.compile.arguments import is_setting
from pytest_e2e_accuracy.checker.compile.backends import Backend, telling
from pytest_e2e_accuracy.checker.compile.compilation import Entry
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.hardware import environment
from pytest_e2e_accuracy.checker.hardware.devices import card_memories
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.progress import Inspection
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.torch_compat import dynamo, inductor
from pytest_e2e_accuracy.torch_compat.lookup import MovedApiError
from pytest_e2e_accuracy.triage import exclusion
from pytest_e2e_accuracy.triage.journal import Journal
from pytest_e2e_accuracy.triage.kernels.audit import Audit
from pytest_e2e_accuracy.triage.kernels.interpreter import interpret_instead
from pytest_e2e_accuracy.triage.model_map import ModelMap, place_error
from pytest_e2e_accuracy.triage.repro.capture import Capture
from pytest_e2e_accuracy.variants import reach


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
    backend = changes.backend or original.backend
    kept = (each for each in original.options if backend == original.backend or is_setting(each))
    variant = original.variant if changes.variant is None else changes.variant
    changed = replace(original, variant=variant, backend=backend, options=(*kept, *changes.options))
    changed = replace(changed, end_to_end_only=True)  # A watcher would see the proof's calls too.
    watcher = partial(
        _watching, changes, journal, call, reach(variant) in ("kernel", "module", "repro")
    )
    # A trial may well switch a variant off, or leave most of the model uncompiled.
    given = Given(
        transform=lambda plan: replace(plan, effects=(), min_compiled=0).with_watcher(watcher)
    )
    supervision.evidence, admit, inspection = None, supervision.admit, Inspection()

    def admit_and_note(host_bytes: int, card_bytes: int) -> int | None:
        journal.add("memory", [host_bytes, card_bytes])
        return admit(host_bytes, card_bytes)

    vars(supervision)["admit"] = admit_and_note
    attempt = check_case(changed, supervision, given, inspection)
    if isinstance(inspection.error, MovedApiError):
        journal.add("moved", str(inspection.error))
    elif inspection.error is not None and attempt.phase == "eager":
        journal.add("eager_error", place_error(inspection.error))
    return attempt.to_json()


@contextmanager
def _watching(
    trial: Trial, journal: Journal, call: int, wants_repro: bool, plan: Plan, compiler: Compiler
) -> Iterator[None]:
    observer = _Observer(trial, journal, call)
    compiler.wrap_backend, compiler.wrap_entry = observer.backend, observer.entry
    with ExitStack() as stack:
        if trial.watch == "survey":
            observer.survey(plan, wants_repro)
        if trial.watch in ("survey", "uses"):
            add = cache(journal.add)
            uses = inductor.watch_transformations(add, lambda *of: add("unwatched", _texts(of)))
            stack.enter_context(uses)
        elif trial.watch in ("kernels", "launches"):
            careful = trial.watch == "launches"
            audit = Audit(plan, observer.model, journal, lambda: observer.call == call, careful)
            stack.enter_context(audit.watching())
        elif trial.watch == "graphs":
            stack.enter_context(interpret_instead())
        yield
    observer.note_direction(None)


def _texts(values: Sequence[object]) -> tuple[str, ...]:
    return tuple(map(str, values))


class _Observer:
    def __init__(self, trial: Trial, journal: Journal, failing_call: int) -> None:
        self.call = 0
        self.model = ModelMap()
        self._trial, self._journal, self._failing_call = trial, journal, failing_call
        self._capture: Capture | None = None

    def survey(self, plan: Plan, wants_repro: bool) -> None:
        journal = self._journal
        journal.add("modules", ModelMap.describe(plan.module))
        journal.add("environment", environment.describe(plan.device, card_memories(plan.device)))
        try:
            if wants_repro:
                self._capture = Capture(plan, self.model, journal, self._failing_call)
        except MovedApiError as error:
            journal.add("unwatched", ("graph", str(error)))

    def entry(self, inner: Entry) -> Entry:
        return partial(self._enter, inner)

    def backend(self, inner: Backend) -> Backend:
        trial, noting = self._trial, partial(self._compile_graph, inner)
        if trial.excluded and not trial.in_source:
            return exclusion.cutting(self.model, trial.excluded, noting, apart=trial.apart)
        return noting

    def note_direction(self, direction: str | None) -> None:
        """Where one rank stops, the others go on to wait for it in backward."""
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        self._journal.add(f"direction of rank {rank}", direction)

    @runs_their_code
    def _enter(self, inner: Entry, module: nn.Module, compiler: Compiler) -> Callable[..., Any]:
        trial, self.call = self._trial, 0
        self.model.learn(module)
        try:
            exec(trial.prelude, {"model": module})
        except (ImportError, AttributeError) as error:
            raise MovedApiError(f"torch {torch.__version__} lacks a switch: {error}") from error
        if self._capture:
            self._capture.add_settings()
        if trial.in_source:
            apart_with = compiler.backend if trial.apart else None
            exclusion.hide_from_dynamo(module, trial.excluded, apart_with)
        compiled = inner(module, compiler)

        def call(*args: Any, **kwargs: Any) -> Any:
            self.call += 1
            self.note_direction("forward")
            result = compiled(*args, **kwargs)
            self.note_direction("backward" if torch.is_grad_enabled() else None)
            return result

        return call

    def _compile_graph(
        self, backend: Backend, graph: fx.GraphModule, inputs: list[Any]
    ) -> Callable[..., Any]:
        dynamo.label_with_own_frame(graph)
        save_call = self._capture.add_graph(graph, inputs) if self._capture else None
        compiled_at = self.call

        def on_run(args: Sequence[Any]) -> None:
            if save_call and compiled_at < self.call == self._failing_call:
                save_call(args)

        try:
            return telling(backend, on_run)(graph, inputs)
        finally:
            self._journal.add("aot_autograd", dynamo.used_aot_autograd())
