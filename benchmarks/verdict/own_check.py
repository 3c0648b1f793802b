"""Gives a planted fault only the part of the verdict that is meant for it, which is much faster.

The rule is the one that ships, and a place alone fails a case. So this overstates nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from unittest import mock

from benchmarks.verdict.inductor_faults import Site
from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun
from pytest_e2e_accuracy.checker.compile.compiler import Compiler
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.proof import prover
from pytest_e2e_accuracy.checker.proof.divergence import Traces
from pytest_e2e_accuracy.checker.proof.graph_check import GraphCheck, Sketches
from pytest_e2e_accuracy.checker.proof.kernel_check import KernelCheck
from pytest_e2e_accuracy.checker.proof.kernel_plan import Task
from pytest_e2e_accuracy.checker.proof.runnable import Runnable
from pytest_e2e_accuracy.checker.proof.shadows import Shadows
from pytest_e2e_accuracy.result import Finding, Place, Proof
from pytest_e2e_accuracy.torch_compat.wrapper import Step, Wrapper

_FLOAT64_NOISE = 1e-12


class OwnCheck:
    def __init__(self, compiler: Compiler, sound: CompiledRun, *, searches_graphs: bool) -> None:
        """It takes only the plan and the random numbers from `sound`, which no fault changes."""
        self._compiler, self._sound = compiler, sound
        self._graph_check = GraphCheck if searches_graphs else _with_one_run_of_the_model()
        self._read: dict[Any, Any] = {}
        self._findings: list[Finding] = []

    @property
    def changed_nothing(self) -> bool:
        """The last fault, if it was in a graph. A softmax divides out a factor on its `exp`."""
        errors = [finding.error for finding in self._findings if finding.resolution]
        return bool(errors) and all(e is not None and e < _FLOAT64_NOISE for e in errors)

    def places(self, site: Site) -> Sequence[Place]:
        """Of the fault that is switched on."""
        other = "_of_kernels" if site.kind == "graph" else "_of_graphs"
        self._findings = []
        graph_check = partial(self._graph_check, findings=self._findings)
        with (
            mock.patch.object(self._compiler, "_run_replayable", return_value=self._sound),
            mock.patch.object(prover.Prover, other, return_value=Proof()),
            mock.patch.object(prover, "GraphCheck", graph_check),
            mock.patch.object(prover, "KernelCheck", lambda p: _AtOneSite(p, site, self._read)),
        ):
            return self._compiler.run_and_prove(self._sound.plan).proof.places


class _AtOneSite(KernelCheck):
    def __init__(self, plan: Plan, site: Site, read: dict[Any, Any]) -> None:
        super().__init__(plan)
        self._site, self._read = site, read

    def _run(
        self, runnable: Runnable, wrapper: Wrapper, tasks: Mapping[Step, Task], inputs: list[Any]
    ) -> Any:
        own = {
            step: task
            for step, task in tasks.items()
            if runnable.graph.direction == self._site.direction
            and any(node.name == self._site.node for node in task.piece.computed)
        }
        return super()._run(runnable, wrapper, own, inputs) if own else runnable.run(inputs)


def _with_one_run_of_the_model() -> type[GraphCheck]:
    """No fault changes the model's own runs. Only the search for a place needs them again."""
    known: dict[object, Any] = {}

    def once(key: object, run: Callable[[], Any]) -> Any:
        if key not in known:
            known[key] = run()
        return known[key]

    class WithoutSearch(GraphCheck):
        def _of_model(
            self, call: int, kind: type[Shadows] = Shadows, traces: Traces | None = None
        ) -> Any:
            return once((call, kind), lambda: GraphCheck._of_model(self, call, kind))

        def _noise(self, call: int, exact: Sketches) -> Any:
            return once(call, lambda: GraphCheck._noise(self, call, exact))

        def _place(self, call: int, direction: str, worst: Finding) -> Place:
            return Place("graph", direction, "", (), "", worst.error, worst.allowed)

    return WithoutSearch
