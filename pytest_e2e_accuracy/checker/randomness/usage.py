"""Which nodes of a captured graph reach a result. A compiler may leave out the others."""

from __future__ import annotations

import re

from torch import fx

_IN_PLACE = re.compile(r".*[a-z\d]_|i(add|sub|mul|truediv|floordiv|pow|mod|and|or|xor)|setitem")


def used_nodes(graph: fx.Graph) -> set[fx.Node]:
    """A value that is written to another tensor counts as used."""
    used: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        is_written = any(_writes_elsewhere(user, node) for user in node.users)
        if node.op == "output" or is_written or not used.isdisjoint(node.users):
            used.add(node)
    return used


def is_in_place(node: fx.Node) -> bool:
    return bool(_IN_PLACE.fullmatch(target_name(node)))


def target_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _writes_elsewhere(user: fx.Node, source: fx.Node) -> bool:
    return "out" in user.kwargs or (is_in_place(user) and user.args[:1] != (source,))
