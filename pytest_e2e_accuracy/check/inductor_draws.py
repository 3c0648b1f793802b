"""Recovers the random numbers that Inductor's kernels draw from their seeds and never store."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from pytest_e2e_accuracy.check import torch_internals

aten = torch.ops.aten
_COMPARISONS = {aten.gt.Scalar: torch.gt, aten.lt.Scalar: torch.lt}


@dataclass(frozen=True)
class Recipe:
    """How one of a graph's seeds becomes a tensor."""

    seed_index: int
    device_type: str
    size: tuple[int, ...]
    distribution: str
    permutation: tuple[int, ...]
    """Numbers are drawn in memory order."""
    comparison: Callable[[Tensor, float], Tensor] | None
    threshold: float

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.size[axis] for axis in self.permutation)

    def values(self, seeds: Tensor) -> Tensor:
        draw = _compiled_draw(self.size, self.distribution, seeds.device)
        return draw(seeds[self.seed_index].clone()).permute(self.permutation)

    def mask(self, seeds: Tensor) -> Tensor:
        assert self.comparison is not None
        return self.comparison(self.values(seeds), self.threshold)


def read_recipes(graph: fx.Graph) -> list[Recipe]:
    return [_recipe(node) for node in graph.nodes if torch_internals.is_inductor_draw(node)]


def is_seed_request(name: str, arguments: dict[str, Any]) -> bool:
    return name == "randint" and arguments.get("low") == -(2**63)


def _recipe(node: Any) -> Recipe:
    size = torch_internals.example_size(node.meta["val"].shape)
    seed_index, device_type = node.args[1].args[1], node.meta["val"].device.type
    distribution = node.args[2]
    permutation = tuple(range(len(size)))
    comparison, threshold = None, 0.0
    while len(node.users) == 1:
        node = next(iter(node.users))
        if node.target is aten.permute.default and _is_layout_change(node):
            permutation = tuple(node.args[1])
        elif node.target in _COMPARISONS and isinstance(node.args[1], float):
            comparison, threshold = _COMPARISONS[node.target], node.args[1]
            break
        elif node.target is not aten.clone.default:
            break
    return Recipe(seed_index, device_type, size, distribution, permutation, comparison, threshold)


def _is_layout_change(permute: fx.Node) -> bool:
    """True where `rand_like` has added it, and not the model."""
    return permute.meta.get("original_aten") not in (
        aten.permute.default,
        aten.transpose.int,
        aten.t.default,
    )


@functools.cache
def _compiled_draw(
    size: tuple[int, ...], distribution: str, device: torch.device
) -> Callable[[Tensor], Tensor]:
    seed = torch.zeros((), dtype=torch.int64, device=device)
    return torch_internals.compile_inductor_draw(size, distribution, seed)
