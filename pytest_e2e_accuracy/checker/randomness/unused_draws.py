"""Finds the draws of a captured graph that reach no result, which a compiler may leave out."""

from __future__ import annotations

import re
from dataclasses import dataclass

from torch import Tensor, fx

from pytest_e2e_accuracy.checker.randomness.usage import is_in_place, target_name, used_nodes

_DRAWS = re.compile(r"bernoulli_?|uniform_|normal_?|randn?(_like)?|randint(_like)?")


@dataclass(frozen=True)
class DrawSite:
    """Of a draw that is no dropout."""

    shape: tuple[int, ...]
    """Symbolic where the graph is dynamic, until a call gives the sizes."""
    is_used: bool


def draw_sites(graph: fx.Graph) -> list[DrawSite]:
    draws = [node for node in graph.nodes if node.op.startswith("call") and _is_a_draw(node)]
    used = used_nodes(graph).union(filter(_fills_a_shared_tensor, draws))
    return [DrawSite(tuple(node.meta["example_value"].shape), node in used) for node in draws]


def _is_a_draw(node: fx.Node) -> bool:
    return bool(_DRAWS.fullmatch(target_name(node))) and isinstance(
        node.meta.get("example_value"), Tensor
    )


def _fills_a_shared_tensor(draw: fx.Node) -> bool:
    if not is_in_place(draw):
        return False
    target = draw.all_input_nodes[0]
    return "empty" not in target_name(target) or len(target.users) > 1
