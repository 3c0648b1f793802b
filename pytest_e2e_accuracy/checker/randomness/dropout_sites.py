"""Finds the dropout in a captured graph, and gives a vanishing rate to what cannot be replayed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional as F

from pytest_e2e_accuracy.checker.randomness.usage import target_name, used_nodes

# Not zero, which would take the dropout, and so the user's kernels, out of the graph. Nor so small
# that the scale is exactly 1, which Inductor removes before its attention patterns look for it.
VANISHING_RATE = 2.0**-50


@dataclass(frozen=True)
class Argument:
    position: int
    name: str
    default: Any

    def get(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return (
            args[self.position]
            if self.position < len(args)
            else kwargs.get(self.name, self.default)
        )

    def replaced(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], value: Any
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.position < len(args):
            return (*args[: self.position], value, *args[self.position + 1 :]), dict(kwargs)
        return tuple(args), {**kwargs, self.name: value}


INPUT = Argument(0, "input", None)
RATE = Argument(1, "p", 0.5)
INPLACE = Argument(3, "inplace", False)
DROPOUT_TRAINING: dict[Any, Argument] = {
    F.dropout: Argument(2, "training", True),
    torch.dropout: Argument(2, "train", True),
}
ATTENTION_RATE: dict[Any, Argument] = {
    F.scaled_dot_product_attention: Argument(4, "dropout_p", 0.0),
    F.multi_head_attention_forward: Argument(10, "dropout_p", 0.0),
}
_VALUE_PRESERVING = {"to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone"}


@dataclass(frozen=True)
class Site:
    shape: tuple[int, ...]
    """Symbolic where the graph is dynamic, until a call gives the sizes."""
    rate: float
    live: bool


def is_active_dropout(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if function not in DROPOUT_TRAINING:
        return False
    return bool(DROPOUT_TRAINING[function].get(args, kwargs)) and RATE.get(args, kwargs) not in (
        0,
        1,
    )


def plan_dropout(module: fx.GraphModule, *, live: bool) -> list[Site]:
    """List the graph's dropouts in order, and rewrite the rates of those that are not to be live.

    Dropout on attention weights may end inside a fused kernel, whose mask cannot be recovered.
    A dropout that nothing uses may get no mask at all.
    """
    return list(_plan(module, live))


def _plan(module: fx.GraphModule, live: bool) -> Iterator[Site]:
    used = used_nodes(module.graph)
    rewritten = False
    for node in module.graph.nodes:
        rate = None
        if node.op == "get_attr":
            body = getattr(module, node.target, None)
            if isinstance(body, fx.GraphModule):
                yield from _plan(body, live)
        elif node.target in ATTENTION_RATE:
            if ATTENTION_RATE[node.target].get(node.args, node.kwargs):
                rate = ATTENTION_RATE[node.target]
        elif is_active_dropout(node.target, node.args, node.kwargs):
            source = INPUT.get(node.args, node.kwargs)
            is_needed = node in used or INPLACE.get(node.args, node.kwargs)
            real_rate = RATE.get(node.args, node.kwargs)
            is_fixed = isinstance(real_rate, float) and real_rate != VANISHING_RATE
            site_is_live = live and is_needed and is_fixed and not _is_softmax(source)
            shape = tuple(source.meta["example_value"].shape)
            yield Site(shape, real_rate if is_fixed else VANISHING_RATE, site_is_live)
            rate = None if site_is_live else RATE
        if rate is not None:
            node.args, node.kwargs = rate.replaced(node.args, node.kwargs, VANISHING_RATE)
            rewritten = True
    if rewritten:
        module.recompile()


def _is_softmax(node: fx.Node) -> bool:
    name = target_name(node)
    if name in _VALUE_PRESERVING and node.all_input_nodes:
        return _is_softmax(node.all_input_nodes[0])
    return name == "softmax"


def make_rates_vanish(module: nn.Module) -> None:
    """Reaches the dropout that runs outside any graph, where the rate is a module's attribute."""
    for submodule in module.modules():
        for name, value in list(vars(submodule).items()):
            is_rate = "dropout" in name or (name == "p" and isinstance(submodule, nn.Dropout))
            if is_rate and isinstance(value, float) and 0 < value < 1:
                setattr(submodule, name, VANISHING_RATE)
