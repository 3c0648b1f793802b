"""Finds the draws of a captured graph that reach no result, which a compiler may leave out."""

from __future__ import annotations

import re
from dataclasses import dataclass

from torch import Tensor, fx

from pytest_e2e_accuracy.checker.randomness.dropout_sites import target_name

_DRAWS = re.compile(r"bernoulli_?|uniform_|normal_?|randn?(_like)?|randint(_like)?")
_IN_PLACE = re.compile(r".*[a-z\d]_|i(add|sub|mul|truediv|floordiv|pow|mod|and|or|xor)|setitem")


@dataclass(frozen=True)
class DrawSite:
    """Of a draw that is no dropout."""

    shape: tuple[int, ...]
    """Symbolic where the graph is dynamic, until a call gives the sizes."""
    is_used: bool


def draw_sites(graph: fx.Graph) -> list[DrawSite]:
    draws = (node for node in graph.nodes if node.op.startswith("call") and _is_a_draw(node))
    return [DrawSite(tuple(node.meta["example_value"].shape), _is_used(node)) for node in draws]


def _is_a_draw(node: fx.Node) -> bool:
    return bool(_DRAWS.fullmatch(target_name(node))) and isinstance(
        node.meta.get("example_value"), Tensor
    )


def _is_used(draw: fx.Node) -> bool:
    """Writing to a tensor that the draw did not make counts as a use."""
    reached, pending = {draw}, [draw]
    if _IN_PLACE.fullmatch(target_name(draw)):
        target = draw.all_input_nodes[0]
        if "empty" not in target_name(target) or len(target.users) > 1:
            return True
    while pending:
        source = pending.pop()
        for user in source.users:
            writes_elsewhere = _IN_PLACE.fullmatch(target_name(user)) and user.args[:1] != (source,)
            if user.op == "output" or "out" in user.kwargs or writes_elsewhere:
                return True
            pending += [] if user in reached else [user]
            reached.add(user)
    return False
