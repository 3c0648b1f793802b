"""The random numbers of one real run of a graph, for a run of its nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.proof.final_graph import FinalGraph, name_of
from pytest_e2e_accuracy.checker.proof.wide import OutOfReachError
from pytest_e2e_accuracy.checker.randomness.dropout_sites import VANISHING_RATE
from pytest_e2e_accuracy.checker.randomness.inductor_draws import is_seed_request
from pytest_e2e_accuracy.checker.randomness.tape import undo_stray_drops
from pytest_e2e_accuracy.torch_compat.draw_order import Origin, graph_order, origin_of_draw
from pytest_e2e_accuracy.torch_compat.operators import OperatorMode, named_arguments, operator_name


def is_random(operator: Any) -> bool:
    """Attention can be too, but runs at a vanishing rate."""
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
    return is_seeded and "attention" not in operator_name(operator)


def dropped(value: Tensor, mask: Tensor, rate: float, train: bool | None) -> list[Tensor]:
    """What `native_dropout` gives with this mask."""
    mask = mask.to(value.device)
    return [value * mask / (1 - rate or 1) if train is not False else value.clone(), mask]


class Draws(OperatorMode):
    """Enter it around the real run."""

    def __init__(self, graph: FinalGraph, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.graph, self.size_of = graph, graph.sizes_in(inputs)
        self._seeds: dict[str, Tensor] = {}
        self._drawn: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        self._origins: dict[tuple[int, ...], list[Origin | None]] = defaultdict(list)

    @runs_their_code
    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if is_random(operator) or operator_name(operator) == "inductor_seeds":
            name = operator_name(operator)
            undo_stray_drops(name, arguments := named_arguments(operator, args, kwargs), result)
            drawn = result[1] if name == "native_dropout" else result
            if is_seed_request(name, arguments):
                self._seeds[drawn.device.type] = drawn.clone()
            elif isinstance(drawn, Tensor):
                self._drawn[tuple(drawn.shape)].append(drawn.clone())
                self._origins[tuple(drawn.shape)].append(origin_of_draw())
        return result

    def of_kernel(self, node: fx.Node) -> Tensor:
        recipe, example = self.graph.recipes[node], node.meta["val"]
        if recipe.threshold == VANISHING_RATE:
            return torch.ones(self.size_of(example.shape), dtype=torch.bool, device=example.device)
        if (seeds := self._seeds.get(recipe.device_type)) is None:
            raise OutOfReachError("the seeds of a graph were not seen")
        sized = replace(recipe, size=self.size_of(recipe.size))
        return sized.regenerate(seeds, seeds.device).to(example.dtype)

    def of_library(self, node: fx.Node) -> Tensor:
        if name_of(node).startswith("inductor_"):
            raise OutOfReachError("backward draws again from the seeds of forward")
        shape = self._shape(node)
        draws = (n for n in self.graph.order if is_random(n.target) and self._shape(n) == shape)
        alike = [n for n in draws if not name_of(n).startswith("inductor")]
        number, order = alike.index(node), graph_order(self._origins[shape])
        # In the midst of a run, one that is still to come may belong before those that were seen.
        if number >= len(order) or (len(order) < len(alike) and order != sorted(order)):
            raise OutOfReachError(f"the numbers that {name_of(node)} drew were not seen")
        return self._drawn[shape][order[number]]

    def _shape(self, node: fx.Node) -> tuple[int, ...]:
        example = node.meta["val"]
        return self.size_of((example if isinstance(example, Tensor) else example[-1]).shape)
