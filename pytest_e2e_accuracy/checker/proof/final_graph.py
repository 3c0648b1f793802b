"""A compiler's last graph before it writes kernels, and the pieces that can be cut from it."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from pytest_e2e_accuracy.checker.randomness.inductor_draws import Recipe, follow_draw
from pytest_e2e_accuracy.torch_compat import dynamo, inductor
from pytest_e2e_accuracy.torch_compat.inductor_ir import Content
from pytest_e2e_accuracy.torch_compat.operators import (
    computes,
    is_mutating,
    is_operator,
    operator_name,
)

HALVES = (torch.float16, torch.bfloat16)
_MOST_OPERATORS = 8


@dataclass(frozen=True)
class Piece:
    nodes: list[fx.Node]
    """In the graph's order."""
    given: set[fx.Node]
    """Those whose values come from outside."""
    done: set[fx.Node]
    """Changes in place that a given value has had already."""
    wanted: list[fx.Node]

    @property
    def computed(self) -> list[fx.Node]:
        return [node for node in self.nodes if node not in self.given and node not in self.done]

    def rounded_to(self, node: fx.Node) -> torch.dtype:
        """A cast to a wider dtype keeps the rounding that this piece has done before it."""
        own: torch.dtype = node.meta["val"].dtype
        while own == torch.float32 and node not in self.given:
            if not is_view(node):
                dtype: torch.dtype = node.meta["val"].dtype
                if dtype in HALVES:
                    return dtype
                if name_of(node) != "convert_element_type":
                    break
            node = node.all_input_nodes[0]
        return own


class FinalGraph:
    def __init__(self, module: fx.GraphModule, is_backward: bool, paths: Mapping[int, str]) -> None:
        """`paths` names the model's submodules, by their `id`."""
        self.module, self._paths = module, paths
        self.direction = "backward" if is_backward else "forward"
        self.order = {node: number for number, node in enumerate(module.graph.nodes)}
        self.inputs = list(module.graph.find_nodes(op="placeholder"))
        self.outputs: list[Any] = list(module.graph.output_node().args[0])  # type: ignore[arg-type]
        self.sizes_in = dynamo.size_reader(module.graph, "val")
        self.changes: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        """By the node that owns the memory, those that write to it."""
        self.recipes: dict[fx.Node, Recipe] = {}
        """By the last node of each of Inductor's draws."""
        self.within_draws: set[fx.Node] = set()
        self._owners: dict[fx.Node, fx.Node] = {}
        for node in self.order:
            self._read(node)

    def _read(self, node: fx.Node) -> None:
        target, sources = node.target, node.all_input_nodes
        writes = is_operator(target) and is_mutating(target)
        is_part = target is operator.getitem and self._owners[sources[0]] is not sources[0]
        shares = writes or is_part or is_view(node)
        self._owners[node] = self._owners[sources[0]] if shares and sources else node
        for written in _first_argument(node) if writes else ():
            self.changes[self._owners[written]].append(node)
        if inductor.is_inductor_draw(node) and sources[-1].op != "placeholder":
            recipe, chain = follow_draw(node)
            self.recipes[chain[-1]] = recipe
            self.within_draws.update(chain[:-1])

    @property
    def changes_to_inputs(self) -> list[fx.Node]:
        return [change for node in self.inputs for change in self.changes.get(node, ())]

    def is_changed(self, node: fx.Node) -> bool:
        return self._owners[node] in self.changes

    def piece(self, wanted: Iterable[Content], known: Mapping[fx.Node, fx.Node]) -> Piece:
        """`known` has the nodes to stop at, each with the last change that its value has had."""
        wanted, order = list(wanted), self.order
        pending = [(content.node, order[content.after] + 1) for content in wanted]
        seen, given, done = set[fx.Node](), set[fx.Node](), set[fx.Node]()
        while pending:
            node, position = pending.pop()
            owner = self._owners[node]
            changes, until = self.changes.get(owner, ()), order[known.get(owner, owner)]
            pending += [(c, order[c]) for c in changes if until < order[c] < position]
            if node in seen:
                continue
            seen.add(node)
            sources = node.all_input_nodes
            if node in known or node.op == "placeholder":
                given.add(node)
            elif node in changes and order[node] <= until:
                done.add(node)
                pending.append((sources[0], order[node]))
            elif node not in self.recipes:
                pending += [(source, order[node]) for source in sources]
        nodes = sorted(seen, key=order.__getitem__)
        return Piece(nodes, given, done, [content.node for content in wanted])

    def module_of(self, nodes: Iterable[fx.Node]) -> str:
        """The one that most of them come from."""
        stacks = ([self._paths[k] for k in dynamo.module_ids(n) if k in self._paths] for n in nodes)
        paths = Counter(stack[-1] for stack in stacks if stack)
        return max(paths, key=paths.__getitem__, default="")


def operators_of(nodes: Iterable[fx.Node]) -> tuple[str, ...]:
    """As the model called them, and without those that only look at memory in another way."""
    calls = [node for node in nodes if is_operator(node.target)]
    calls = [node for node in calls if not is_view(node)] or calls
    return tuple(dict.fromkeys(map(dynamo.source_operator, calls)))[:_MOST_OPERATORS]


def is_float(node: fx.Node) -> bool:
    return isinstance(example := node.meta.get("val"), torch.Tensor) and example.is_floating_point()


def only_moves(node: fx.Node) -> bool:
    return not (name_of(node) and computes(node.target))


def name_of(node: fx.Node) -> str:
    return operator_name(node.target) if is_operator(node.target) else ""


def dtype_of(node: fx.Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def _first_argument(node: fx.Node) -> list[fx.Node]:
    """A list, for an operator that changes many tensors at once."""
    found: list[fx.Node] = []
    fx.map_arg(node.args[:1], found.append)
    return found
