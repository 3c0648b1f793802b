"""The compiled run: both calls, with a record of what was compiled and what was drawn."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from pytest_e2e_accuracy.check import torch_internals
from pytest_e2e_accuracy.check.backends import Backend
from pytest_e2e_accuracy.check.devices import CPU
from pytest_e2e_accuracy.check.dropout_sites import make_rates_vanish, plan_dropout
from pytest_e2e_accuracy.check.inductor_draws import Recipe, read_recipes
from pytest_e2e_accuracy.check.recorder import Recorder
from pytest_e2e_accuracy.check.step import Observation, Observed
from pytest_e2e_accuracy.check.subject import Subject
from pytest_e2e_accuracy.check.tape import MissingMaskError, Reading, ReplayError, Tape

# Inductor writes other C++ for one thread than for several. A fixed count gives the parallel
# kernels that users get, and the same ones however busy the machine is.
_CPP_THREADS = 2
_REPLAYABLE = {
    "native_dropout",
    "bernoulli",
    "bernoulli_",
    "rand",
    "rand_like",
    "randn",
    "randn_like",
}
_MAX_REDRAWS = 8


@dataclass(frozen=True)
class CompiledRun:
    observations: list[Observation]
    """One for each call, on the host."""
    tapes: list[Tape]
    counts: dict[str, int]


@dataclass
class Compiler:
    """Inside `fresh()`, runs of like subjects share one compilation."""

    backend: Backend
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Inductor's."""
    evidence: Path | None = None
    _live_dropout: bool = True
    _eager_draws: bool = False
    _graphs_run: set[int] = field(default_factory=set)
    _graphs_compiled: int = 0
    _files_written: int = 0
    _recorder: Recorder = field(default_factory=Recorder)

    def __post_init__(self) -> None:
        # Dynamo tells backends apart by identity, and each `self._capture` is a new object.
        self._dynamo_backend = self._capture

    @contextmanager
    def fresh(self) -> Iterator[Compiler]:
        with torch_internals.fresh_compiler():
            yield self

    def compile(self, module: nn.Module) -> Callable[..., Any]:
        """Gets a private copy of the model, so an override may change it."""
        return torch.compile(module, backend=self._dynamo_backend)

    def run(self, subject: Subject) -> CompiledRun:
        """Keeps as much of the user's own compilation as still lets the other runs draw alike."""
        self._eager_draws |= not subject.random_operators <= _REPLAYABLE
        while True:
            if not self._live_dropout:
                make_rates_vanish(subject.module)
            try:
                compiled = self._run_unspoilt(subject)
                for call in range(len(subject.steps)) if subject.random_operators else ():
                    subject.observe(call, compiled.tapes, "eager", subject.instance())
            except ReplayError:
                if self._live_dropout:
                    self._live_dropout = False
                elif not self._eager_draws:
                    self._eager_draws = True
                else:
                    raise
                torch_internals.reset_compiler()
                self._graphs_run.clear()
            else:
                if not self._live_dropout:
                    subject.notes.append("Dropout has a vanishing rate: its masks were not found.")
                if self._eager_draws:
                    subject.notes.append("Compiled with fallback_random, to replay its draws.")
                return compiled

    def _run_unspoilt(self, subject: Subject) -> CompiledRun:
        for _ in range(_MAX_REDRAWS):
            compiled = self.run_calls(subject)
            if not any(tape.spoilt for tape in compiled.tapes):
                return compiled
            for step in subject.steps:
                step.seed += len(subject.steps)
        raise ReplayError("dropout at a vanishing rate keeps dropping elements")

    def run_calls(self, subject: Subject) -> CompiledRun:
        """Both calls, with no check that their draws can be replayed."""
        settings = {"cpp.threads": _CPP_THREADS, **self.settings}
        if self._eager_draws:
            settings["fallback_random"] = True
        instance = subject.instance()
        observations, recorders = [], []
        with (
            torch_internals.patch_inductor(settings),
            torch_internals.watch_generated_code(self._save_code),
        ):
            instance.forward = self.compile(instance.module)
            for step in subject.steps:
                self._recorder = Recorder()
                recorders.append(self._recorder)
                observations.append(_on_host(instance.run(step, self._recorder)))
            counts = {"graphs": len(self._graphs_run), **torch_internals.compilation_counts()}
            tapes = self._tapes(subject, recorders, observations[0])
        subject.attention["compiled"] = set().union(*(r.attention_kernels for r in recorders))
        return CompiledRun(observations, tapes, counts)

    def _tapes(self, subject: Subject, recorders: list[Recorder], first: Observation) -> list[Tape]:
        def read(reading: Reading) -> list[Tape]:
            return [r.tape(live=self._live_dropout, reading=reading) for r in recorders]

        def mismatch(tapes: list[Tape]) -> float:
            return _gap(first, subject.observe(0, tapes, "eager", subject.instance()))

        if not subject.random_operators:
            return [Tape() for _ in recorders]
        try:
            tapes = read("keeps high")
        except MissingMaskError:
            # A backend may draw where no operator shows it. If no seed matters, it draws nothing.
            if recorders[0].operators or _gap(first, self._reseeded(subject)):
                raise
            return read("draws nothing")
        is_ambiguous = any(tape.ambiguous for tape in tapes)
        return min(tapes, read("keeps low"), key=mismatch) if is_ambiguous else tapes

    def _reseeded(self, subject: Subject) -> Observation:
        instance, self._recorder = subject.instance(), Recorder()
        instance.forward = self.compile(instance.module)
        return instance.run(replace(subject.steps[0], seed=subject.steps[0].seed + 500))

    def _capture(self, graph: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        number = self._graphs_compiled = self._graphs_compiled + 1
        sites = plan_dropout(graph, live=self._live_dropout)
        self._save(f"graph_{number}.py", graph.print_readable(print_output=False))
        recipes: list[Recipe] = []
        with torch_internals.watch_inductor_draws(lambda g: recipes.extend(read_recipes(g))):
            compiled = self.backend(graph, example_inputs)

        def run_graph(*args: Any) -> Any:
            self._graphs_run.add(number)
            with self._recorder.inside_graph(sites, recipes):
                return compiled(*args)

        return run_graph

    def _save_code(self, code: str) -> None:
        self._files_written += 1
        self._save(f"output_code_{self._files_written}.py", code)

    def _save(self, name: str, text: str) -> None:
        if self.evidence is not None:
            self.evidence.mkdir(parents=True, exist_ok=True)
            (self.evidence / name).write_text(text, encoding="utf-8")


def _gap(one: Observation, other: Observation) -> float:
    pairs = ((a.value, other[k].value) for k, a in one.items() if a.kind == "output" and k in other)
    differences = (a.double() - b.cpu().double() for a, b in pairs if a.shape == b.shape)
    return sum(float(difference.nan_to_num().abs().sum()) for difference in differences)


def _on_host(observation: Observation) -> Observation:
    return {
        key: Observed(kind, value.to(CPU, copy=True)) for key, (kind, value) in observation.items()
    }
