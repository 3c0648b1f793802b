"""Recovers the random numbers that Inductor's kernels draw from their seeds and never store."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from pytest_e2e_accuracy.torch_compat import inductor, operators

aten = torch.ops.aten
_COMPARISONS = (aten.gt.Scalar, aten.lt.Scalar)
_MASK_MAKERS = ("native_dropout", "bernoulli", "bernoulli_")
_LAYOUT_KEEPERS = (*_MASK_MAKERS, "rand_like", "randn_like")


@dataclass(frozen=True)
class Recipe:
    """How one of a graph's seeds becomes numbers, or with a comparison a mask."""

    seed_index: int
    device_type: str
    size: tuple[int, ...]
    """Symbolic where the graph is dynamic, until a call gives the sizes."""
    distribution: str
    permutation: tuple[int, ...]
    """Numbers are drawn in memory order."""
    dtype: torch.dtype = torch.float32
    comparison: Any = None
    threshold: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.size[axis] for axis in self.permutation)

    def regenerate(self, seeds: Tensor, device: torch.device) -> Tensor:
        draw = _compiled(replace(self, seed_index=0, permutation=()), device)
        drawn: Tensor = draw(seeds[self.seed_index].to(device, copy=True))[0]
        return drawn.permute(self.permutation)


def read_recipes(graph: fx.Graph) -> list[Recipe]:
    return [follow_draw(node)[0] for node in graph.nodes if inductor.is_inductor_draw(node)]


def is_seed_request(name: str, arguments: dict[str, Any]) -> bool:
    return name == "inductor_seeds" or (name == "randint" and arguments.get("low") == -(2**63))


def follow_draw(node: Any) -> tuple[Recipe, list[fx.Node]]:
    """Through the nodes that came from the same operator of the model, which it also returns."""
    example, (_, seed, distribution, *_) = node.meta["val"], node.args
    size = tuple(example.shape)
    recipe = Recipe(seed.args[1], example.device.type, size, distribution, tuple(range(len(size))))
    chain = [node]
    while len(node.users) == 1 and not recipe.comparison:
        node = next(iter(node.users))
        if node.target is torch.ops.prims.convert_element_type.default:
            recipe = (
                replace(recipe, dtype=node.args[1]) if node.args[1].is_floating_point else recipe
            )
        elif node.target is aten.permute.default and _origin(node) in _LAYOUT_KEEPERS:
            recipe = replace(recipe, permutation=tuple(node.args[1]))
        elif node.target in _COMPARISONS and _origin(node) in _MASK_MAKERS:
            recipe = replace(recipe, comparison=node.target, threshold=node.args[1])
        elif node.target is not aten.clone.default:
            break
        chain.append(node)
    return recipe, chain


def _origin(node: fx.Node) -> str:
    operator = node.meta.get("original_aten")
    return operators.operator_name(operator) if operator else ""


@functools.cache
def _compiled(recipe: Recipe, device: torch.device) -> Any:
    # The cast and the comparison are compiled too: Inductor decides whether the cast rounds.
    def draw(seed: Tensor) -> tuple[Tensor]:
        numbers = inductor.inductor_random(recipe.size, seed, recipe.distribution)
        numbers = numbers.to(recipe.dtype)
        return (recipe.comparison(numbers, recipe.threshold) if recipe.comparison else numbers,)

    seed = torch.zeros((), dtype=torch.int64, device=device)
    return inductor.compile_with_inductor(draw, seed)
