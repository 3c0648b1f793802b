"""What the compiled run computed, drew and compiled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from pytest_e2e_accuracy.checker.compile.compilation import Tally
from pytest_e2e_accuracy.checker.model.instance import Observation
from pytest_e2e_accuracy.checker.model.quantised import is_quantised
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.randomness.tape import Tape
from pytest_e2e_accuracy.checker.randomness.usage import target_name
from pytest_e2e_accuracy.result import NO_PROOF, Finding, Proof
from pytest_e2e_accuracy.torch_compat import dynamo
from pytest_e2e_accuracy.torch_compat.recompiles import CompileId, current_compile_id


@dataclass(frozen=True, eq=False)
class Graph:
    """What a variant or a proof needs to know of a graph that Dynamo captured."""

    operators: Counter[str]
    inputs: list[tuple[tuple[int, ...], tuple[int, ...]]]
    """The shape and strides of each plain tensor."""
    is_dynamic: bool
    is_bucket: bool
    quantised: int
    """Operators on quantised weights, or that quantise to float8 as they train."""
    compile_id: CompileId | None

    @classmethod
    def of(cls, graph: fx.GraphModule, example_inputs: list[Any]) -> Graph:
        return cls(
            Counter(target_name(node) for node in graph.graph.nodes if node.op.startswith("call")),
            [
                (tuple(value.shape), value.stride())
                for value in example_inputs
                if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
            ],
            dynamo.has_symbolic_input(graph.graph),
            dynamo.is_ddp_piece(graph),
            _quantised_operators(graph.graph, example_inputs),
            current_compile_id(),
        )


def _quantised_operators(graph: fx.Graph, example_inputs: list[Any]) -> int:
    inputs = zip(graph.find_nodes(op="placeholder"), example_inputs, strict=False)
    weights = (node for node, value in inputs if isinstance(value, Tensor) and is_quantised(value))
    training = (node for node in graph.nodes if "float8" in str(node.target).lower())
    return len({*training, *(user for node in weights for user in node.users)})


@dataclass(frozen=True)
class CompiledRun:
    plan: Plan
    """As it ran: the seeds may have moved on, and dropout may have vanished."""
    observations: list[Observation]
    """One for each call, on the host."""
    tapes: list[Tape]
    counts: dict[str, int]
    graphs_by_call: list[set[Graph]]
    code: list[str]
    """What Inductor generated."""
    tally: Tally
    attention: set[str]
    """The fused attention kernels that it used."""
    refusals: tuple[str, ...] = ()
    """Dynamo's own reasons for what it left uncompiled, the gravest first."""
    faults: tuple[Finding, ...] = ()
    """What the plan's challenges found."""
    overwritten: Mapping[str, int] = field(default_factory=dict)
    """The outputs and inputs that changed after their call, with its number."""
    proof: Proof = NO_PROOF
    ranks: tuple[CompiledRun, ...] = ()
    """Each rank's own run. The fields above are then the first's, but for the observations."""

    @property
    def graphs(self) -> set[Graph]:
        return set().union(*self.graphs_by_call)
