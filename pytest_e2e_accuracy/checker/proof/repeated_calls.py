"""Makes a call again, with a new copy of the model and the graphs that the real call ran."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun, Graph
from pytest_e2e_accuracy.checker.model.instance import Instance, Observation
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.proof.runnable import Handovers, StandIn
from pytest_e2e_accuracy.checker.proof.wide import OutOfReachError
from pytest_e2e_accuracy.torch_compat.recompiles import CompileId, Preference

CompiledInstance = Callable[[int, set[Graph]], Instance]
"""A new copy of the model after so many steps, compiled, which adds the graphs that it runs."""
COMPILED_ANEW = "a second copy of the model would be compiled anew"


@dataclass
class RepeatedCalls:
    compiled: CompiledRun
    plan: Plan
    handovers: Handovers
    instance: CompiledInstance
    with_rounding: RepeatedCalls | None = None
    """In float64 a router sends an expert other tokens, so a graph for one count may not run."""
    reached: set[Graph] = field(default_factory=set)
    missed: set[Graph] = field(default_factory=set)
    """For each of them, the graph that Dynamo replaced it with ran."""
    _replacements: dict[CompileId | None, set[CompileId]] = field(default_factory=dict)
    _last_run: set[Graph] = field(default_factory=set)

    def __call__(
        self,
        number: int,
        around: Callable[[Instance], AbstractContextManager[Any]],
        stand_in: StandIn,
    ) -> Observation:
        plan, ran, due = self.plan, set[Graph](), set[Graph]()
        instance = self.instance(plan.first_step(number), ran)
        preference = Preference(lambda id_: any(graph.compile_id == id_ for graph in due - ran))
        self.handovers.stand_in, self.handovers.ran = stand_in, set()
        try:
            with torch.compiler.set_stance("eager_on_recompile"), preference, around(instance):
                for each in range(0 if plan.keeps_state else number, number + 1):
                    observation: Observation = {}
                    due = self.compiled.graphs_by_call[each]
                    ran.clear()
                    observation = instance.run(plan.calls[each])
        finally:
            self.handovers.stand_in = None
        for graph in due - ran:
            if not (earlier := self.with_rounding) or graph not in earlier.reached:
                raise OutOfReachError(COMPILED_ANEW)
            replacements = earlier._replacements.get(graph.compile_id, ())
            if not any(other.compile_id in replacements for other in ran):
                raise OutOfReachError("rounding decides which graphs run")
        self._replacements |= preference.replacements
        self._last_run = ran
        self.reached |= ran
        self.missed |= due - ran
        return observation

    def require_all_graphs(self, number: int) -> None:
        """Of the call just made.

        Other code has no kernels to judge. It may leave no shadows, which looks like a fault.
        """
        if self.plan.compilation.backend == "inductor":
            return  # It gets every graph, and keeps back only those that compute nothing.
        ran, seen = self.handovers.ran, self.compiled.observations[number].values()
        forward = sum(not runnable.is_backward for runnable in ran)
        lacks_backward = forward == len(ran) and any(each.kind == "gradient" for each in seen)
        if forward < len(self._last_run) or lacks_backward:
            raise OutOfReachError("the backend hands over only some of its graphs")
