"""Goes from a wrong buffer to the kernel, the operators and the modules behind it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from torch import fx

from pytest_e2e_accuracy.torch_compat import dynamo
from pytest_e2e_accuracy.torch_compat.inductor_ir import Buffers
from pytest_e2e_accuracy.triage.kernels.recording import Launch
from pytest_e2e_accuracy.triage.kernels.replay import BufferValue
from pytest_e2e_accuracy.triage.model_map import ModelMap

BLATANT = 10.0
_REDUCTIONS = ("sum", "mean", "var", "max", "min", "prod", "any", "pool", "index", "scatter")


@dataclass
class Fault:
    """Plain data, for the journal."""

    symptom: str
    """`wrong`, `overran` or `stopped`."""
    direction: str
    buffer: str = ""
    excess: float = math.inf
    kernel: str | None = None
    """None unless exactly one kernel can be at fault."""
    candidates: list[str] = field(default_factory=list)
    language: str = ""
    source: str = ""
    operators: list[str] = field(default_factory=list)
    """All that are fused into the kernel."""
    suspect_operators: list[str] = field(default_factory=list)
    """Those between right values and the wrong one, likeliest first, as are the modules."""
    modules: list[str] = field(default_factory=list)
    script: str | None = None

    @property
    def is_blatant(self) -> bool:
        return self.excess >= BLATANT


@dataclass
class Blame:
    buffers: Buffers
    model: ModelMap
    direction: str

    def faults(
        self, graph: fx.GraphModule, calls: Sequence[Launch], observations: Sequence[BufferValue]
    ) -> Iterator[tuple[Fault, Launch | None, BufferValue | None]]:
        """The first of each call, in the order of running, with what a script would need."""
        order = {node: number for number, node in enumerate(graph.graph.nodes)}
        found: dict[int, tuple[Fault, Launch | None, BufferValue | None]] = {}
        for number, call in enumerate(calls):
            if call.overran:
                found[number] = self.of_call(call, "overran"), call, None
        writers = defaultdict(set)
        for number, call in enumerate(calls):
            for position in call.after:
                writers[call.buffers[position]].add(number)
        judged = [observed for observed in observations if observed.excess is not None]
        wrong = [observed for observed in judged if (observed.excess or 0) > 1]
        # A blatant fault must not hide behind a close call in the same kernel.
        wrong.sort(key=lambda s: ((s.excess or 0) < BLATANT, order[s.content.after]))
        for observed in wrong:
            numbers = self._writers_behind(observed, judged, writers)
            if (place := max(numbers, default=len(calls))) in found:
                continue
            fault = Fault("wrong", self.direction)
            if len(numbers) == 1:
                fault = self.of_call(calls[place], "wrong")
            fault.buffer, fault.excess = observed.buffer, observed.excess or 0.0
            fault.candidates = [calls[number].kernel.name for number in sorted(numbers)]
            self._suspect(
                fault, _cone(observed.content.after, {s.content.after for s in observations})
            )
            is_direct = numbers == {observed.call}
            found[place] = fault, calls[place] if is_direct else None, observed
        return (found[place] for place in sorted(found))

    def of_call(self, call: Launch, symptom: str) -> Fault:
        kernel = call.kernel
        parameters = zip(call.buffers, kernel.parameters, strict=False)
        outputs = [name for name, parameter in parameters if parameter.is_written]
        fault = Fault(symptom, self.direction, buffer=next(iter(call.overran), ""))
        fault.kernel, fault.language, fault.source = kernel.name, kernel.language, kernel.source
        nodes = self._origins(outputs, set(call.buffers))
        fault.operators = sorted({dynamo.source_operator(node) for node in nodes})
        self._suspect(fault, self._origins(call.overran, set(call.buffers)) or nodes)
        return fault

    def _origins(self, names: Collection[str], arguments: set[str]) -> list[fx.Node]:
        """Also of the buffers that never leave the kernel, but not of what it is given."""
        inside, pending = set(names), list(names)
        while pending:
            for name in self.buffers.reads.get(pending.pop(), set()) - inside - arguments:
                if name not in self.buffers.external:
                    inside.add(name)
                    pending.append(name)
        nodes = {node for name in inside for node in self.buffers.origins.get(name, ())}
        return sorted((node for node in nodes if node.op == "call_function"), reverse=True)

    def _writers_behind(
        self, wrong: BufferValue, judged: Sequence[BufferValue], writers: dict[str, set[int]]
    ) -> set[int]:
        """The calls between the wrong value and the nearest values that were judged."""
        settled = {observed.buffer for observed in judged}
        cleared = {s.call for s in judged if s.buffer == wrong.buffer and s is not wrong}
        last = math.inf if wrong.call is None else wrong.call
        numbers = {n for n in writers[wrong.buffer] if n <= last and n not in cleared}
        visited, pending = set(settled), [wrong.buffer]
        while pending:
            for name in self.buffers.reads.get(pending.pop(), set()) - visited:
                visited.add(name)
                pending.append(name)
                numbers |= {number for number in writers[name] if number <= last}
        return numbers

    def _suspect(self, fault: Fault, nodes: Sequence[fx.Node]) -> None:
        """Reductions and indexing, with their masks and tails, go wrong far more than the rest."""
        weights: Counter[str] = Counter()
        for node in nodes:
            if (path := self.model.path(node)) is not None:
                weights[path] += 10 if _is_delicate(node) else 1
        fault.modules = [path for path, _ in weights.most_common()]
        ranked = sorted(nodes, key=lambda node: not _is_delicate(node))
        fault.suspect_operators = list(dict.fromkeys(str(node.target) for node in ranked))


def _is_delicate(node: fx.Node) -> bool:
    return any(word in str(node.target) for word in _REDUCTIONS)


def _cone(wrong: fx.Node, known: Collection[fx.Node]) -> list[fx.Node]:
    """The nodes that lead to a wrong one from values that were seen, nearest first."""
    cone = [wrong]
    for node in cone:
        cone += [
            used
            for used in node.all_input_nodes
            if used.op == "call_function" and used not in known and used not in cone
        ]
    return cone
