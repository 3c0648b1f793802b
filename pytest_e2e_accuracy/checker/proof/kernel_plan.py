"""Which piece of its graph each step of Inductor's wrapper has to compute."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from torch import Tensor, fx

from pytest_e2e_accuracy.checker.proof.draws import is_random
from pytest_e2e_accuracy.checker.proof.final_graph import (
    HALVES,
    FinalGraph,
    Piece,
    dtype_of,
    name_of,
)
from pytest_e2e_accuracy.torch_compat.inductor_ir import Buffers, Content
from pytest_e2e_accuracy.torch_compat.wrapper import Step


@dataclass(frozen=True, eq=False)
class Task:
    steps: list[Step]
    """The last writes the results. The others made what no node stands for, as half of a sum."""
    results: dict[str, Content]
    piece: Piece
    sources: dict[fx.Node, str]
    """The buffer of each given node, but for the graph's own inputs."""
    unrounded: set[fx.Node]
    """Given nodes that may also have been used as they were before they were stored."""
    recomputing: Piece
    """The piece, with what leads to those nodes."""
    signature: Hashable
    """Equal for the calls of one kernel in alike layers."""

    @property
    def given(self) -> set[fx.Node]:
        return self.piece.given | self.recomputing.given


class KernelPlan:
    def __init__(self, graph: FinalGraph, buffers: Buffers, steps: list[Step]) -> None:
        self._graph, self._buffers = graph, buffers
        whole = {name: c for name, c in buffers.contents.items() if not c.partial_sums}
        self._contents = {
            name: content
            for name, content in (whole | buffers.finals).items()
            if isinstance(content.node.meta.get("val"), Tensor)
            and content.node not in graph.within_draws
            and "empty" not in name_of(content.after)
        }
        self._writers: dict[str, list[Step]] = {}
        last = {name: step for step in steps for name in step.writes}
        self._ready: dict[str, Content] = {}
        self._of_libraries: dict[fx.Node, str] = {}
        self.tasks: dict[Step, Task] = {}
        self.steps = []
        """All but those that only draw, or prepare a draw's buffer."""
        for step in steps:
            final = {n: self._contents[n] for n in step.writes if n in self._contents}
            final = {name: content for name, content in final.items() if last[name] is step}
            results = {name: c for name, c in final.items() if not _is_drawn(c.after)}
            if results:
                self.tasks[step] = self._task(step, results)
            if results or not (final or "randint" in step.name or self._is_overwritten(step)):
                self.steps.append(step)
            self._ready |= final
            self._of_libraries |= {c.node: n for n, c in final.items() if not step.source}
            for name in step.writes:
                self._writers.setdefault(name, []).append(step)

    def _is_overwritten(self, step: Step) -> bool:
        """By draws in place, which read nothing of what was there."""
        contents = [self._contents.get(name) for name in step.writes]
        return bool(contents) and all(
            c and c.node is c.after and _is_drawn(c.node) for c in contents
        )

    def _task(self, step: Step, results: dict[str, Content]) -> Task:
        read, steps, seen = self._reads(results)
        order = self._graph.order
        start = max(order[content.after] for content in results.values())
        # A kernel may compute a value anew, unrounded, though it is stored. But not a library's.
        usable = {**self._of_libraries, **{self._ready[name].node: name for name in read}}
        changed = ((node, self._ready[name].after) for node, name in usable.items())
        known = {node: after for node, after in changed if order[after] <= start}
        for content in results.values():
            is_copy = (
                content.node in self._of_libraries and known.get(content.node) is content.after
            )
            if not is_copy:  # A library's result in another layout is held against that result.
                known.pop(content.node, None)
        piece = self._graph.piece(results.values(), known)
        sources = {node: usable[node] for node in piece.given if node in known}
        steps = [*dict.fromkeys(steps), step]
        code = tuple((each.source or each.name, each.arguments) for each in steps)
        unrounded = {node for node, name in sources.items() if self._is_at_hand(name, steps, seen)}
        recomputing, earlier = self._recomputing(results, sources, unrounded)
        signature = code, *_outline(piece)
        return Task(steps, results, piece, earlier | sources, unrounded, recomputing, signature)

    def _recomputing(
        self, results: dict[str, Content], sources: dict[fx.Node, str], unrounded: set[fx.Node]
    ) -> tuple[Piece, dict[fx.Node, str]]:
        """Joins the piece with those of the kernels that stored its unrounded half values."""
        halves = (node for node in sources if node in unrounded and dtype_of(node) in HALVES)
        writers = {node: self.tasks.get(self._writers[sources[node]][-1]) for node in halves}
        joined = dict(sources)
        for writer in filter(None, writers.values()):
            joined |= {n: name for n, name in writer.sources.items() if n in writer.piece.given}
        known = {n: self._ready[name].after for n, name in joined.items() if not writers.get(n)}
        piece = self._graph.piece(results.values(), known)
        return piece, {node: joined[node] for node in piece.given if node in known}

    def _is_at_hand(self, name: str, steps: list[Step], seen: set[str]) -> bool:
        """One of these kernels computed the buffer, or has all that it takes to do so again."""
        writer = self._writers[name][-1]
        return bool(writer.source) and (writer in steps or self._buffers.reads[name] <= seen)

    def _reads(self, results: dict[str, Content]) -> tuple[list[str], list[Step], set[str]]:
        """The nearest buffers that hold a node, the writers of those on the way, and all names."""
        read, steps, pending, seen = [], list[Step](), list(results), set(results)
        while pending:
            name = pending.pop()
            if name in self._ready:
                read.append(name)
                continue
            steps += self._writers.get(name, [])
            sources = sorted(self._buffers.reads.get(name, set()) - seen)
            seen.update(sources)
            pending += sources
        return read, steps, seen


def _is_drawn(node: fx.Node) -> bool:
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return is_random(source.target) or name_of(source) == "inductor_seeds"


def _outline(piece: Piece) -> Iterator[str]:
    """A kernel that is right for one piece is wrong for another."""
    numbers = {node: number for number, node in enumerate(piece.nodes)}
    for node in piece.nodes:
        example = node.meta.get("val")
        layout = (example.shape, example.dtype) if isinstance(example, Tensor) else None
        if node in piece.given or node.op == "get_attr":
            yield str(layout)
        else:
            arguments = fx.map_arg((node.args, node.kwargs), lambda n: numbers.get(n, -1))
            yield f"{node.target}{arguments}"
