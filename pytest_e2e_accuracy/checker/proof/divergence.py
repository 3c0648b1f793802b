"""Finds where a wrong graph leaves the model: the last of its values that the model also has."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from pytest_e2e_accuracy.checker.proof.final_graph import (
    FinalGraph,
    is_float,
    name_of,
    only_moves,
    operators_of,
)
from pytest_e2e_accuracy.torch_compat import inductor

_MASKED = 1e30
_ALIKE = 1e-10
"""Any looser, and one of thousands of values would match by chance."""


def in_range(value: Tensor) -> Tensor:
    """Without a mask's fill, which would swamp the rest."""
    return value.where(value.abs() < _MASKED, 0)


class Traces:
    """Knows a value by the sum of its magnitudes, which no change of layout alters."""

    def __init__(self) -> None:
        self._of_model: list[float] = []
        self._of_graphs: list[tuple[FinalGraph, dict[fx.Node, float]]] = []

    def add_of_model(self, value: Any) -> None:
        if mark := _mark(value):
            bisect.insort(self._of_model, mark)

    def recorder(self, graph: FinalGraph) -> Callable[[fx.Node, Any], None]:
        marks: dict[fx.Node, float] = {}
        self._of_graphs.append((graph, marks))
        return lambda node, value: marks.update({node: _mark(value)})

    def divergence(self, direction: str) -> tuple[str, tuple[str, ...]]:
        """The module and the operators."""
        suspects = [
            (graph, node)
            for graph, marks in self._of_graphs
            if graph.direction == direction
            for node in self._unsound(graph, marks)
        ]
        if not suspects:
            return "", ()
        # The model's views are not traced, so a right slice among the results looks unsound too.
        graph, node = next((pair for pair in suspects if _computes(pair[1])), suspects[0])
        return graph.module_of([node]), operators_of([node])

    def _is_the_models(self, mark: float) -> bool:
        nearest = bisect.bisect(self._of_model, mark * (1 - _ALIKE))
        return any(each <= mark * (1 + _ALIKE) for each in self._of_model[nearest : nearest + 1])

    def _unsound(self, graph: FinalGraph, marks: dict[fx.Node, float]) -> list[fx.Node]:
        """The one that spoils most comes first.

        Many right values, such as a norm's parts, only lead to one of the model's.
        """
        varying = {node for node in graph.inputs if is_float(node)}
        for node in marks:
            if not varying.isdisjoint(node.all_input_nodes):
                varying.add(node)
        known = {node for node, mark in marks.items() if mark and self._is_the_models(mark)}
        sound = set(filter(is_float, known))  # An index may be right though its source is not.
        results = {*inductor.visible_outputs(graph.module), *graph.changes_to_inputs} - known
        spoilt: dict[fx.Node, int] = {}
        """A bit for each unsound node that it leads to."""
        for node in reversed(marks):
            if node in sound or node not in varying or not sound.isdisjoint(node.users):
                sound.update([node] if node in varying else [])
            elif node in results or any(user in spoilt for user in node.users):
                spoilt[node] = 1 << graph.order[node]
                for user in node.users:
                    spoilt[node] |= spoilt.get(user, 0)
        return sorted(spoilt, key=lambda node: -spoilt[node].bit_count())


def _computes(node: fx.Node) -> bool:
    return not only_moves(node) or "attention" in name_of(node)


def _mark(value: Any) -> float:
    if not isinstance(value, Tensor) or value.is_complex():
        return 0.0
    if not value.is_floating_point():  # Their sums alone would often match by chance.
        return float(value.double().abs().sum()) + value.numel() / math.pi
    return float(in_range(value).abs().sum()) if value.dtype == torch.float64 else 0.0
