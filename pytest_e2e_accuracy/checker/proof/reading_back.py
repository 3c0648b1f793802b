"""Samples of a kernel that stores half values, and reads them back for some of their uses.

Noise averages out in a long sum. Real rounding need not: values that were rounded before, and then
shifted alike, are all rounded the same way again.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from pytest_e2e_accuracy.checker.proof.draws import Draws
from pytest_e2e_accuracy.checker.proof.evaluation import WithNoise
from pytest_e2e_accuracy.checker.proof.final_graph import HALVES, Piece, dtype_of, is_view, name_of
from pytest_e2e_accuracy.checker.proof.small_terms import is_rounded
from pytest_e2e_accuracy.checker.proof.wide import Wide


class ReadingBack(WithNoise):
    def __init__(self, draws: Draws, wide: Wide, seed: int) -> None:
        super().__init__(draws, wide, seed)
        self._coin = random.Random(seed)
        self._is_read_back: dict[fx.Node, bool] = {}

    def run(self, piece: Piece, given: Mapping[fx.Node, Any]) -> dict[fx.Node, Any]:
        self._is_read_back = dict.fromkeys(_leading_to_comparisons(piece), self._toss())
        return super().run(piece, given)

    def _toss(self) -> bool:
        return self._coin.random() < 0.5

    def _evaluate(self, node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
        def as_read(source: fx.Node) -> Any:
            value, dtype = value_of(source), dtype_of(source)
            if dtype not in HALVES or is_view(node) or self._graph.is_changed(source):
                return value
            is_read_back = self._is_read_back.get(source, self._toss())
            return value.to(dtype).double() if is_read_back else value

        return super()._evaluate(node, as_read)

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if name_of(node) != "convolution" or args[2] is None or dtype_of(node) not in HALVES:
            return super()._call(node, args, kwargs)
        # On a card, the library stores the product alone. The next kernel adds the bias.
        product = super()._call(node, (*args[:2], None, *args[3:]), kwargs).to(dtype_of(node))
        return product + args[2].reshape(-1, *[1] * (product.dim() - 2))

    def _round(self, value: Tensor, dtype: torch.dtype, is_exact: Tensor) -> None:
        if dtype not in HALVES:
            super()._round(value, dtype, is_exact)


def _leading_to_comparisons(piece: Piece) -> set[fx.Node]:
    """These get one value for all uses. A maximum that equals none of its values is a real bug."""
    found = set[fx.Node]()
    for node in reversed(piece.computed):
        floats = [source for source in node.all_input_nodes if is_rounded(source.meta.get("val"))]
        if node in found or (dtype_of(node) == torch.bool and len(floats) > 1):
            found.update(floats)
    return found
