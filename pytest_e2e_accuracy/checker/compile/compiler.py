"""Makes the compiled run: every call, with a record of what was compiled and what was drawn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.compile.backends import Backend
from pytest_e2e_accuracy.checker.compile.compilation import Compilation, Entry, Tally
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun, Graph
from pytest_e2e_accuracy.checker.compile.parking import Parking
from pytest_e2e_accuracy.checker.compile.watched_backend import WatchedBackend
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.model.held import Held
from pytest_e2e_accuracy.checker.model.instance import Instance, Observation, on_host
from pytest_e2e_accuracy.checker.model.tensors import named_tensors
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.proof.prover import Prover
from pytest_e2e_accuracy.checker.proof.runnable import Handovers
from pytest_e2e_accuracy.checker.randomness.recorder import Recorder
from pytest_e2e_accuracy.checker.randomness.replaying import (
    REPLAYABLE,
    read_tapes,
    require_replay,
)
from pytest_e2e_accuracy.checker.randomness.tape import ReplayError
from pytest_e2e_accuracy.supervision import Supervision
from pytest_e2e_accuracy.torch_compat import configs, dynamo, inductor

# Inductor writes other C++ for one thread than for several. A fixed count gives the parallel
# kernels that users get, and the same ones however busy the machine is.
_USUAL_SETTINGS = {configs.of_inductor("cpp.threads"): 2}
_EAGER_DRAWS = {configs.of_inductor("fallback_random"): True}
_NO_CUDA_GRAPHS = {configs.of_inductor("triton.cudagraphs"): False}
_MAX_REDRAWS = 8


class Compiler:
    def __init__(
        self,
        compilation: Compilation,
        supervision: Supervision,
        turns: Turns,
        on_any_rank: Callable[[bool], bool] = bool,
    ) -> None:
        """Processes that communicate must all start again if one does: `on_any_rank` tells."""
        self.tally = Tally()
        """Starts anew when the calls do."""
        self.while_compiling = Counter[str]()
        """Lasts as long as the compiled code does."""
        self.wrap_backend: Callable[[Backend], Backend] = lambda backend: backend
        self.wrap_entry: Callable[[Entry], Entry] = lambda entry: entry
        """This and `wrap_backend` are for a watcher that must come first."""
        self._compilation, self._supervision, self._turns = compilation, supervision, turns
        self._on_any_rank = on_any_rank
        self._backend = WatchedBackend(compilation, supervision.evidence, turns)
        self._configs: dict[str, object] = {}
        self._settings: dict[str, Any] = {}
        self._handovers = Handovers()

    @cached_property
    def backend(self) -> Backend:
        """Always the same object, since Dynamo would compile anew for another."""
        return self.wrap_backend(self._backend)

    @runs_their_code
    def compile(
        self, what: Callable[..., Any], backend: Backend | None = None
    ) -> Callable[..., Any]:
        """`torch.compile`, as the plan asks. `backend` must lead to this compiler's own."""
        if not self._compilation.uses_dynamo:
            return what
        arguments = {**self._compilation.arguments, "backend": backend or self.backend}
        if "options" in arguments:  # torch takes its own out of the dict.
            arguments["options"] = dict(arguments["options"])
        compiled: Callable[..., Any] = torch.compile(what, **arguments)
        return compiled

    def run(self, plan: Plan) -> CompiledRun:
        with ExitStack() as stack:
            stack.enter_context(dynamo.fresh_compiler())
            for watcher in self._compilation.watchers:
                stack.enter_context(watcher(plan, self))
            return self.run_and_prove(plan)

    def run_and_prove(self, plan: Plan) -> CompiledRun:
        """With what is already compiled."""
        compiled = self._run_replayable(plan)
        if not self._compilation.proves:
            return compiled
        instance = partial(self._another_instance, compiled.plan)
        prover = Prover(compiled, self._handovers, instance, self._turns)
        with configs.patch(self._settings):
            proof = prover.prove()
        for name, lines in prover.evidence.items():
            if lines:
                self._backend.save(name, "\n".join([*lines, ""]))
        return replace(compiled, proof=proof, plan=compiled.plan.with_notes(prover.note))

    def _run_replayable(self, plan: Plan) -> CompiledRun:
        """Keeps as much of the user's own compilation as still lets the other runs draw alike."""
        eager_draws = not plan.random_operators <= REPLAYABLE
        while isinstance(outcome := self._try(plan, eager_draws), ReplayError):
            if plan.live_dropout:
                plan = replace(plan, live_dropout=False)
            elif not eager_draws:
                eager_draws = True
            else:
                raise outcome
            dynamo.reset_compiler()
            self._backend.code.clear()
            self.while_compiling.clear()
        ran = outcome.plan.with_notes(
            "" if plan.live_dropout else "Dropout has a vanishing rate: its masks were not found.",
            "Compiled with fallback_random, to replay its draws." if eager_draws else "",
        )
        return replace(outcome, plan=ran)

    def _try(self, plan: Plan, eager_draws: bool) -> CompiledRun | ReplayError:
        for _ in range(_MAX_REDRAWS):
            try:
                compiled = self.run_once(plan, eager_draws)
                is_spoilt = any(tape.spoilt for tape in compiled.tapes)
                if plan.random_operators and not is_spoilt:
                    require_replay(compiled.plan, compiled.tapes, self._turns)
            except ReplayError as error:
                self._on_any_rank(True)
                return error
            if self._on_any_rank(False):
                return ReplayError("another rank's draws could not be replayed")
            if not self._on_any_rank(is_spoilt):
                return compiled
            calls = (replace(call, seed=call.seed + len(plan.calls)) for call in plan.calls)
            plan = replace(plan, calls=tuple(calls))
        return ReplayError("dropout at a vanishing rate keeps dropping elements")

    def run_once(self, plan: Plan, eager_draws: bool = False) -> CompiledRun:
        """With what is already compiled, and no check that the draws can be replayed."""
        if self._repeats_draws(plan):
            plan = plan.with_all_calls(seed=plan.calls[0].seed)
        settings = {**_USUAL_SETTINGS, **self._compilation.settings}
        settings |= _EAGER_DRAWS if eager_draws else {}

        def run(plan: Plan, pins_draws: bool = False) -> tuple[CompiledRun, list[Recorder]]:
            self._settings = {**self._compilation.variant_settings, **settings}
            listening = self._handovers.listen() if self._compilation.proves else nullcontext()
            with configs.patch(self._settings), listening:
                return self._turns.run(partial(self._calls, plan, pins_draws))

        def pinned(seed: int) -> Observation:
            first = replace(plan.calls[0], seed=plan.calls[0].seed + seed)
            return run(replace(plan, calls=(first,)), pins_draws=True)[0].observations[0]

        compiled, recorders = run(plan)
        # Masks are drawn again by small functions, which Inductor compiles as it did the model.
        with configs.patch(settings | _NO_CUDA_GRAPHS):
            tapes = read_tapes(plan, recorders, compiled.observations[0], pinned, self._turns)
        return replace(compiled, tapes=tapes)

    def _repeats_draws(self, plan: Plan) -> bool:
        """A CUDA graph hides its draws, so a call gets the tape of the first in its shapes."""
        return self._compilation.uses_cuda_graphs and plan.device.type == "cuda"

    def _calls(self, plan: Plan, pins_draws: bool) -> tuple[CompiledRun, list[Recorder]]:
        backend, observations, recorders, graphs = self._backend, [], list[Recorder](), []
        backend.live_dropout, self.tally = plan.live_dropout, Tally()
        first_of_shape: dict[tuple[torch.Size, ...], Recorder] = {}
        with inductor.watch_generated_code(backend.save_code), self._instance(plan) as instance:
            held = Held()
            instance.held = None if self._compilation.reuses_memory(plan.device) else held
            for number, call in enumerate(plan.calls):
                backend.recorder, backend.graphs_run = Recorder(pins_draws), set()
                self.tally.by_call += Tally().by_call if number else []
                recorder = backend.recorder
                if self._repeats_draws(plan):
                    torch.compiler.cudagraph_mark_step_begin()
                    shapes = tuple(tensor.shape for _, tensor in named_tensors(call.inputs))
                    recorder = first_of_shape.setdefault(shapes, recorder)
                recorders.append(recorder)
                watching: AbstractContextManager[Any] = (
                    recorder if recorder is backend.recorder and plan.bears_modes else nullcontext()
                )
                if backend.parking:
                    backend.parking.step_to(call.step)
                    watching = backend.parking.around_forward(watching)
                with _naming(call.edge):
                    run = partial(instance.run, accumulates=plan.accumulates_in(number))
                    observations.append(on_host(plan.judged_part(run(call, watching), number)))
                held.remember({key: seen.value for key, seen in observations[-1].items()})
                graphs.append(backend.graphs_run)
            overwritten, instance.held = held.overwritten(), None
            backend.recorder, backend.graphs_run = Recorder(), set()
            faults = tuple(filter(None, (each.judge(each, instance) for each in plan.challenges)))
        self.tally.by_call[0].update(self.while_compiling)
        counts = {"graphs": len(set().union(*graphs)), **dynamo.compilation_counts()}
        counts = {name: count + self.tally.total(name) for name, count in counts.items()}
        if plan.arithmetic and self._compilation.uses_dynamo and len(recorders) > 1:
            share = 1 - recorders[1].arithmetic_outside / plan.arithmetic
            counts["compiled_percent"] = max(0, round(100 * share))
        attention = set().union(*(recorder.attention_kernels for recorder in recorders))
        code = list(backend.code)
        compiled = CompiledRun(plan, observations, [], counts, graphs, code, self.tally, attention)
        refusals = dynamo.refusals()
        return replace(
            compiled, refusals=refusals, faults=faults, overwritten=overwritten
        ), recorders

    @contextmanager
    def _instance(self, plan: Plan) -> Iterator[Instance]:
        with ExitStack() as stack:
            if plan.bears_modes and not plan.python_state and self._parks():
                self._supervision.offer("unparked")
                parking = stack.enter_context(closing(Parking(plan, self._turns)))
                stack.callback(setattr, self._backend, "parking", None)
                stack.enter_context(configs.patch(configs.BACKWARD_WITH_FORWARD))
                self._backend.parking, instance = parking, parking.instance
            else:
                self._turns.begin("compiled")
                instance = plan.instance(given={})
            yield self._with_entry(instance)

    def _another_instance(self, plan: Plan, step: int, graphs_run: set[Graph]) -> Instance:
        """For the code that is compiled already. What it does is not counted."""
        self._backend.graphs_run, self.tally = graphs_run, Tally()
        return self._with_entry(plan.instance(step=step))

    def _with_entry(self, instance: Instance) -> Instance:
        self._share_configs(instance.module)
        for edit in self._compilation.edits:
            edit(instance.module)
        self._handovers.learn(instance.module)
        instance.forward = self.wrap_entry(self._compilation.entry)(instance.module, self)
        return instance

    def _parks(self) -> bool:
        compilation = self._compilation
        is_plain = compilation.uses_dynamo and not compilation.watchers  # One may read weights.
        may_park = self._supervision.may_park and is_plain
        return may_park and configs.needs_only_shapes(compilation.backend)

    def _share_configs(self, module: nn.Module) -> None:
        """Dynamo guards some models on their config's identity, and would compile a copy anew."""
        for name, submodule in module.named_modules():
            if type(config := vars(submodule).get("config")).__module__.startswith("transformers"):
                vars(submodule)["config"] = self._configs.setdefault(name, config)


@contextmanager
def _naming(edge: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if edge:
            vars(error).setdefault("__notes__", []).append(f"The call had {edge}.")
        raise
