"""Makes both checks with the code that is already compiled, and sums them up."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun, Graph
from pytest_e2e_accuracy.checker.hardware.troubles import is_out_of_memory, is_the_cards
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.model.instance import Instance, Observation
from pytest_e2e_accuracy.checker.proof.graph_check import GraphCheck
from pytest_e2e_accuracy.checker.proof.kernel_check import KernelCheck
from pytest_e2e_accuracy.checker.proof.runnable import Handovers, StandIn
from pytest_e2e_accuracy.checker.proof.wide import OutOfReachError
from pytest_e2e_accuracy.result import Finding, Proof, Verdict

CompiledInstance = Callable[[int, set[Graph]], Instance]
"""A new copy of the model after so many steps, compiled, which adds the graphs that it runs."""


class Prover:
    def __init__(
        self, compiled: CompiledRun, handovers: Handovers, instance: CompiledInstance, turns: Turns
    ) -> None:
        self._compiled, self._plan = compiled, compiled.plan
        self._handovers, self._instance, self._turns = handovers, instance, turns

    def prove(self) -> Proof:
        if obstacle := self._obstacle():
            return Proof(gap=obstacle)
        try:
            return self._turns.run(self._both_checks)
        except Exception as error:
            if is_the_cards(error):
                raise
            # They lean on torch's internals. The end-to-end verdict stands without them.
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            cause = "too little memory" if is_out_of_memory(error) else cause
        self._turns.clear()
        return Proof(gap=f"the checks of graphs and kernels stopped with {cause}")

    def _obstacle(self) -> str:
        plan = self._plan
        if plan.calls_by_rank:
            return "the graphs run on several ranks"
        if not self._handovers.count:
            return self._handovers.lack or "the backend hands over no graphs"
        if plan.compilation.reuses_memory(plan.device):
            return "the kernels are inside CUDA graphs"
        return "" if plan.bears_modes else "the model's results change when it is watched"

    def _both_checks(self) -> Proof:
        plan, gaps = self._plan, []
        kernels, graphs = KernelCheck(plan), GraphCheck(plan, self._compiled.tapes, self._call)
        self._turns.begin("proof")
        with plan.weights.on_card():
            for call in self._calls_with_new_graphs():
                try:
                    self._call(call, lambda instance: nullcontext(), kernels)
                    if plan.compilation.freezes_weights and not plan.calls[call].training:
                        raise OutOfReachError("frozen weights are folded in their own dtype")
                    graphs.judge(call)
                except OutOfReachError as error:
                    gaps.append(str(error))
        unchecked = sum(finding.verdict is Verdict.UNCHECKED for finding in graphs.findings)
        if 2 * unchecked >= len(graphs.findings):
            gaps.append("most keys of the graphs could not be judged")
        return Proof(
            None if gaps else _median_resolution(graphs.findings),
            _median_resolution(kernels.findings),
            kernels.calls,
            kernels.judged,
            (*graphs.places, *kernels.places),
            next(iter((*gaps, *kernels.gaps)), ""),
        )

    def _calls_with_new_graphs(self) -> Iterator[int]:
        seen: set[Graph] = set()
        for number, graphs in enumerate(self._compiled.graphs_by_call):
            if graphs - seen and not self._plan.calls[number].edge:
                seen |= graphs
                yield number

    def _call(
        self,
        number: int,
        around: Callable[[Instance], AbstractContextManager[Any]],
        stand_in: StandIn,
    ) -> Observation:
        plan, ran = self._plan, set[Graph]()
        instance = self._instance(plan.first_step(number), ran)
        self._handovers.stand_in = stand_in
        try:
            with torch.compiler.set_stance("eager_on_recompile"), around(instance):
                for call in plan.calls[0 if plan.keeps_state else number : number + 1]:
                    observation: Observation = {}
                    observation = instance.run(call)
        finally:
            self._handovers.stand_in = None
        if not ran >= self._compiled.graphs_by_call[number]:
            raise OutOfReachError("a second copy of the model would be compiled anew")
        return observation


def _median_resolution(findings: Iterable[Finding]) -> float | None:
    resolutions = [finding.resolution for finding in findings if finding.resolution]
    return statistics.median(resolutions) if resolutions else None
