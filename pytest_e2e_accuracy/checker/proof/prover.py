"""Makes both checks with the code that is already compiled, and sums them up."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace

from pytest_e2e_accuracy.checker.compile.compiled_run import CompiledRun, Graph
from pytest_e2e_accuracy.checker.hardware.troubles import is_out_of_memory, is_the_cards
from pytest_e2e_accuracy.checker.hardware.turns import Turns
from pytest_e2e_accuracy.checker.proof.graph_check import GraphCheck
from pytest_e2e_accuracy.checker.proof.kernel_check import KernelCheck
from pytest_e2e_accuracy.checker.proof.repeated_calls import (
    COMPILED_ANEW,
    CompiledInstance,
    RepeatedCalls,
)
from pytest_e2e_accuracy.checker.proof.runnable import Handovers
from pytest_e2e_accuracy.checker.proof.wide import OutOfReachError
from pytest_e2e_accuracy.result import Finding, Proof, Verdict

_MISSED_A_SIZE = (
    "Some sizes depend on rounding, so the check of the graphs did not reach one that is for a"
    " fixed size. It judged the one for any size, with which Dynamo had replaced it."
)


class Prover:
    def __init__(
        self, compiled: CompiledRun, handovers: Handovers, instance: CompiledInstance, turns: Turns
    ) -> None:
        self._compiled, self._plan = compiled, compiled.plan
        self._handovers, self._instance, self._turns = handovers, instance, turns
        self.evidence: dict[str, list[str]] = {}
        """By a file's name, its lines."""
        self.note = ""
        self._with_rounding: RepeatedCalls | None = None

    def prove(self) -> Proof:
        if obstacle := self._obstacle():
            return Proof(gap=obstacle)
        proof = self._of_both()
        may_need_earlier_calls = not self._plan.keeps_state and any(self._calls_with_new_graphs())
        if proof.gap == COMPILED_ANEW and may_need_earlier_calls:
            # A table that the first call fills changes no result, but leads to other graphs.
            self._plan = replace(self._plan, keeps_state=True)
            return self._of_both()
        return proof

    def _of_both(self) -> Proof:
        kernels = self._in_turn(self._of_kernels, "kernels")
        graphs = self._in_turn(self._of_graphs, "graphs")
        places, gap = graphs.places + kernels.places, graphs.gap or kernels.gap
        return replace(kernels, graph_resolution=graphs.graph_resolution, places=places, gap=gap)

    def _obstacle(self) -> str:
        plan = self._plan
        if plan.calls_by_rank:
            return "the graphs run on several ranks"
        if self._compiled.counts.get("cache_hits"):
            return "compiled code came from a cache"
        if not self._handovers.count:
            return self._handovers.lack or "the backend hands over no graphs"
        if plan.compilation.reuses_memory(plan.device):
            return "the kernels are inside CUDA graphs"
        return "" if plan.bears_modes else "the model's results change when it is watched"

    def _in_turn(self, check: Callable[[], Proof], part: str) -> Proof:
        if not self._turns.may_fit(part):  # To try, it would first send every neighbour away.
            return Proof(gap=f"the check of the {part} needs more memory than the card has")

        def begun() -> Proof:
            self._turns.begin(part)
            with self._plan.weights.on_card():
                return check()

        try:
            return self._turns.run(begun)
        except OutOfReachError as error:
            gap = str(error)
        except Exception as error:
            if is_the_cards(error):
                raise
            # It leans on torch's internals. The other verdicts stand without it.
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            cause = "too little memory" if is_out_of_memory(error) else cause
            gap = f"the check of the {part} stopped with {cause}"
        self._turns.clear()
        return Proof(gap=gap)

    def _of_kernels(self) -> Proof:
        check, repeat = KernelCheck(self._plan), self._repeated_calls()
        for call in self._calls_with_new_graphs():
            try:
                repeat(call, lambda instance: nullcontext(), check)
                repeat.require_all_graphs(call)
            except OutOfReachError as error:
                check.gaps.append(str(error))
        self._with_rounding = repeat
        self.evidence["wrong_kernels.txt"] = check.evidence
        resolution, gap = _median_resolution(check.findings), next(iter(check.gaps), "")
        return Proof(None, resolution, check.calls, check.judged, tuple(check.places), gap)

    def _of_graphs(self) -> Proof:
        plan = self._plan
        if plan.compilation.freezes_weights and not plan.calls[0].training:
            raise OutOfReachError("frozen weights are folded in their own dtype")
        repeat = self._repeated_calls(self._with_rounding)
        check = GraphCheck(plan, self._compiled.tapes, repeat)
        for call in self._calls_with_new_graphs():
            check.judge(call)
            if check.places:
                repeat.require_all_graphs(call)
                self.evidence["wrong_graph.txt"] = check.evidence
                break
        unchecked = sum(finding.verdict is Verdict.UNCHECKED for finding in check.findings)
        if 2 * unchecked >= len(check.findings) and not check.places:
            raise OutOfReachError("most keys of the graphs could not be judged")
        self.note = _MISSED_A_SIZE if repeat.missed - repeat.reached else ""
        return Proof(_median_resolution(check.findings), places=tuple(check.places))

    def _repeated_calls(self, earlier: RepeatedCalls | None = None) -> RepeatedCalls:
        return RepeatedCalls(self._compiled, self._plan, self._handovers, self._instance, earlier)

    def _calls_with_new_graphs(self) -> Iterator[int]:
        seen: set[Graph] = set()
        for number, graphs in enumerate(self._compiled.graphs_by_call):
            if graphs - seen and not self._plan.calls[number].edge:
                seen |= graphs
                yield number


def _median_resolution(findings: Iterable[Finding]) -> float | None:
    resolutions = [finding.resolution for finding in findings if finding.resolution]
    return statistics.median(resolutions) if resolutions else None
