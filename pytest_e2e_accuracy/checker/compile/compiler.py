"""The compiled run: every call, with a record of what was compiled and what was drawn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from pytest_e2e_accuracy.case import Case
from pytest_e2e_accuracy.checker.compile.backends import Backend
from pytest_e2e_accuracy.checker.compile.parking import BeforeEachOperator, Parking
from pytest_e2e_accuracy.checker.compile.speedups import collector_paused
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.model.copying import copy_module
from pytest_e2e_accuracy.checker.model.step import Instance, Observation, on_host
from pytest_e2e_accuracy.checker.model.subject import Subject
from pytest_e2e_accuracy.checker.procedure import Procedure
from pytest_e2e_accuracy.checker.randomness.dropout_sites import make_rates_vanish, plan_dropout
from pytest_e2e_accuracy.checker.randomness.inductor_draws import Recipe, read_recipes
from pytest_e2e_accuracy.checker.randomness.recorder import Recorder
from pytest_e2e_accuracy.checker.randomness.tape import MissingMaskError, Reading, ReplayError, Tape
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.torch_compat import configs, dynamo, inductor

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


@dataclass(frozen=True, eq=False)
class Graph:
    """What a variant needs to know of a graph that Dynamo captured."""

    operators: Counter[str]
    inputs: list[tuple[tuple[int, ...], tuple[int, ...]]]
    """The shape and strides of each plain tensor."""
    is_dynamic: bool
    is_bucket: bool


@dataclass(frozen=True)
class CompiledRun:
    observations: list[Observation]
    """One for each call, on the host."""
    tapes: list[Tape]
    counts: dict[str, int]
    graphs_by_call: list[set[Graph]]
    code: list[str]
    """What Inductor generated."""

    @property
    def graphs(self) -> set[Graph]:
        return set().union(*self.graphs_by_call)


@dataclass
class Compiler:
    """Inside `fresh()`, runs of like subjects share one compilation."""

    backend: Backend
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Inductor's."""
    evidence: Path | None = None
    procedure: Procedure = field(default_factory=lambda: Procedure(Case("", "")))
    supervision: Supervision = field(default_factory=Supervision)
    turns: Turns = field(default_factory=Turns)
    _parking: Parking | None = None
    _configs: dict[str, object] = field(default_factory=dict)
    _live_dropout: bool = True
    _eager_draws: bool = False
    _graphs_run: set[Graph] = field(default_factory=set)
    """In the current call."""
    _code: list[str] = field(default_factory=list)
    _graphs_compiled: int = 0
    _files_written: int = 0
    _recorder: Recorder = field(default_factory=Recorder)

    def __post_init__(self) -> None:
        # Dynamo tells backends apart by identity, and each `self._capture` is a new object.
        self._dynamo_backend = self._capture

    @contextmanager
    def fresh(self) -> Iterator[Compiler]:
        with dynamo.fresh_compiler():
            yield self

    def compile(self, module: nn.Module) -> Callable[..., Any]:
        """Gets a private copy of the model, so an override may change it."""
        return self.procedure.compile(module, self._dynamo_backend)

    def run(self, subject: Subject) -> CompiledRun:
        """Keeps as much of the user's own compilation as still lets the other runs draw alike."""
        self._eager_draws |= not subject.random_operators <= _REPLAYABLE
        while True:
            if not self._live_dropout:
                make_rates_vanish(subject.module)
            outcome = self._run_replayable(subject)
            if isinstance(outcome, CompiledRun):
                break
            if self._live_dropout:
                self._live_dropout = False
            elif not self._eager_draws:
                self._eager_draws = True
            else:
                raise outcome
            dynamo.reset_compiler()
            self._code.clear()
        if not self._live_dropout:
            subject.notes.append("Dropout has a vanishing rate: its masks were not found.")
        if self._eager_draws:
            subject.notes.append("Compiled with fallback_random, to replay its draws.")
        return outcome

    def _run_replayable(self, subject: Subject) -> CompiledRun | ReplayError:
        on_any_rank = self.procedure.on_any_rank
        for _ in range(_MAX_REDRAWS):
            try:
                compiled = self.run_calls(subject)
                if subject.random_operators and not any(tape.spoilt for tape in compiled.tapes):
                    self.turns.run(partial(self._replay, subject, compiled.tapes))
            except ReplayError as error:
                on_any_rank(True)
                return error
            if on_any_rank(False):
                return ReplayError("another rank's draws could not be replayed")
            if not on_any_rank(any(tape.spoilt for tape in compiled.tapes)):
                return compiled
            for step in subject.steps:
                step.seed += len(subject.steps)
        return ReplayError("dropout at a vanishing rate keeps dropping elements")

    def _replay(self, subject: Subject, tapes: list[Tape]) -> None:
        self.turns.begin("replay")
        with subject.weights.on_card():
            for call in range(len(subject.steps)):
                subject.observe(call, tapes, "eager", subject.instance())

    def run_calls(self, subject: Subject) -> CompiledRun:
        """Every call, with no check that their draws can be replayed."""
        settings = {"cpp.threads": _CPP_THREADS, **self.settings}
        if self._eager_draws:
            settings["fallback_random"] = True
        variant = {k: v for k, v in self.procedure.settings().items() if k not in self.settings}
        with configs.patch_inductor(settings):
            with (
                configs.patch_inductor(variant),
                inductor.watch_generated_code(self._save_code),
            ):
                observations, recorders, graphs = self.turns.run(partial(self._calls, subject))
            counts = {"graphs": len(set().union(*graphs)), **dynamo.compilation_counts()}
            tapes = self.turns.run(partial(self._tapes, subject, recorders, observations[0]))
        subject.attention["compiled"] = set().union(*(r.attention_kernels for r in recorders))
        return CompiledRun(observations, tapes, counts, graphs, list(self._code))

    def _calls(
        self, subject: Subject
    ) -> tuple[list[Observation], list[Recorder], list[set[Graph]]]:
        observations, recorders, graphs = [], list[Recorder](), []
        with self._compiled_instance(subject) as instance:
            for step in subject.steps:
                self._recorder, self._graphs_run = Recorder(), set()
                is_repeat = self.procedure.repeats_draws and bool(recorders)
                step.seed = subject.steps[0].seed if is_repeat else step.seed
                recorders.append(recorders[0] if is_repeat else self._recorder)
                watching = self._watching(instance, nullcontext() if is_repeat else self._recorder)
                observations.append(on_host(instance.run(step, watching)))
                graphs.append(self._graphs_run)
        return observations, recorders, graphs

    @contextmanager
    def _compiled_instance(self, subject: Subject) -> Iterator[Instance]:
        with ExitStack() as stack:
            if self._parks():
                self.supervision.offer("unparked")
                parking = self._parking = Parking(subject.module, subject.device, self.turns)
                stack.callback(setattr, self, "_parking", None)
                stack.callback(parking.discard)
                stack.enter_context(configs.backward_with_forward())
                storage = subject.precision.storage
                module = copy_module(subject.module, subject.device, storage, parking.weights)
                stack.callback(module.zero_grad)
                instance = Instance(module, subject.device, subject.precision)
            else:
                self.turns.begin("compiled")
                instance = subject.instance(given={})
            self._share_configs(instance.module)
            instance.forward = self.compile(instance.module)
            yield instance

    def _parks(self) -> bool:
        may_park = self.supervision.may_park and self.procedure.uses_dynamo
        return may_park and configs.needs_only_shapes(self.backend)

    def _share_configs(self, module: nn.Module) -> None:
        """Dynamo guards some models on their config's identity, and would compile a copy anew."""
        for name, submodule in module.named_modules():
            if type(config := vars(submodule).get("config")).__module__.startswith("transformers"):
                vars(submodule)["config"] = self._configs.setdefault(name, config)

    @contextmanager
    def _watching(
        self, instance: Instance, recorder: AbstractContextManager[Any]
    ) -> Iterator[None]:
        with ExitStack() as stack:
            if parking := self._parking:
                parking.on_loaded = instance.note_weights
                stack.enter_context(BeforeEachOperator(parking.resume))
            with recorder:
                yield
        if parking:
            parking.resume()

    def _tapes(self, subject: Subject, recorders: list[Recorder], first: Observation) -> list[Tape]:
        def read(reading: Reading) -> list[Tape]:
            return [r.tape(live=self._live_dropout, reading=reading) for r in recorders]

        def mismatch(tapes: list[Tape]) -> float:
            self.turns.begin("replay")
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
        self._recorder, self._graphs_run = Recorder(), set()
        step = replace(subject.steps[0], seed=subject.steps[0].seed + 500)
        with self._compiled_instance(subject) as instance:
            return on_host(instance.run(step, self._watching(instance, nullcontext())))

    def _capture(self, graph: fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        number = self._graphs_compiled = self._graphs_compiled + 1
        sites = plan_dropout(graph, live=self._live_dropout)
        self._save(f"graph_{number}.py", graph.print_readable(print_output=False))
        sizes_in = dynamo.size_reader(graph.graph)
        described = _describe(graph, example_inputs)
        recipes: list[Recipe] = []

        def after_joint_passes(joint: fx.Graph) -> None:
            recipes.extend(read_recipes(joint))
            self.turns.trim()  # Those passes time some matrix products.

        if self._parking:
            self._parking.park(example_inputs, described.operators.total())
        with (
            inductor.watch_inductor_draws(after_joint_passes),
            collector_paused(for_good=bool(self._parking)),
        ):
            compiled = self.backend(graph, example_inputs)

        def run_graph(*args: Any) -> Any:
            if dynamo.is_tracing():
                return compiled(*args)
            if self._parking:
                self._parking.resume()
            self._graphs_run.add(described)
            size_of = sizes_in(args)
            with self._recorder.inside_graph(
                [replace(site, shape=size_of(site.shape)) for site in sites],
                [replace(recipe, size=size_of(recipe.size)) for recipe in recipes],
            ):
                return compiled(*args)

        return run_graph

    def _save_code(self, code: str) -> None:
        self._code.append(code)
        self._files_written += 1
        self._save(f"output_code_{self._files_written}.py", code)

    def _save(self, name: str, text: str) -> None:
        if self.evidence is not None:
            self.evidence.mkdir(parents=True, exist_ok=True)
            (self.evidence / name).write_text(text, encoding="utf-8")


def _describe(graph: fx.GraphModule, example_inputs: list[Any]) -> Graph:
    targets = (node.target for node in graph.graph.nodes if node.op.startswith("call"))
    return Graph(
        Counter(getattr(target, "__name__", str(target)) for target in targets),
        [
            (tuple(value.shape), value.stride())
            for value in example_inputs
            if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
        ],
        dynamo.has_symbolic_input(graph.graph),
        dynamo.is_ddp_piece(graph),
    )


def _gap(one: Observation, other: Observation) -> float:
    pairs = ((a.value, other[k].value) for k, a in one.items() if a.kind == "output" and k in other)
    differences = (a.double() - b.cpu().double() for a, b in pairs if a.shape == b.shape)
    return sum(float(difference.nan_to_num().abs().sum()) for difference in differences)
