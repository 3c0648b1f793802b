"""Runs a piece of a graph node by node: in float64, with rounding noise, or as it is written."""

from __future__ import annotations

import math
import operator
import random
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from pytest_e2e_accuracy.checker.hardware.troubles import is_trouble
from pytest_e2e_accuracy.checker.model.tensors import is_strided, private_copy, with_same_strides
from pytest_e2e_accuracy.checker.proof.draws import Draws, dropped, is_random
from pytest_e2e_accuracy.checker.proof.final_graph import (
    HALVES,
    Piece,
    dtype_of,
    name_of,
    only_moves,
)
from pytest_e2e_accuracy.checker.proof.scatters import scatter_error
from pytest_e2e_accuracy.checker.proof.wide import OutOfReachError, Wide
from pytest_e2e_accuracy.checker.reference.summation import with_summation_noise
from pytest_e2e_accuracy.torch_compat.operators import as_list, is_mutating

_REACH_IN_HALF = 0.75
"""In eps, so 1.5 times true rounding. That is enough, since a kernel rounds at few of its nodes."""
_REACH = 3.0
"""A card's quotients, roots and powers are off by a few of the last bits."""


class AsWritten:
    def __init__(self, draws: Draws) -> None:
        self._draws, self._graph = draws, draws.graph
        self.on_value: Callable[[fx.Node, Any], None] = lambda node, value: None

    def run(self, piece: Piece, given: Mapping[fx.Node, Any]) -> dict[fx.Node, Any]:
        """Looks each given value up once, as late as it can."""
        last_users = {used: node for node in piece.nodes for used in node.all_input_nodes}
        done_with = defaultdict(list)
        for used in set(piece.nodes) - set(piece.wanted):
            done_with[last_users.get(used, used)].append(used)
        values: dict[fx.Node, Any] = {}

        def value_of(node: fx.Node) -> Any:
            if node not in values:
                values[node] = self._take(given[node], self._graph.is_changed(node))
            return values[node]

        for node in piece.nodes:
            if node in piece.done:
                values[node] = value_of(node.all_input_nodes[0])
            elif node not in piece.given:
                values[node] = self._evaluate(node, value_of)
                self.on_value(node, values[node])
            for used in done_with[node]:
                values.pop(used, None)
        return {node: value_of(node) for node in piece.wanted}

    def _evaluate(self, node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
        if node.op == "get_attr":
            return self._take(operator.attrgetter(str(node.target))(self._graph.module), True)
        if node in self._graph.recipes:
            return self._take(self._draws.of_kernel(node), False)
        args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
        if is_random(node.target):
            drawn = self._take(self._draws.of_library(node), True)
            if name_of(node) == "native_dropout":
                return dropped(args[0], drawn, *args[1:])  # type: ignore[arg-type]
            return args[0].copy_(drawn) if is_mutating(node.target) else drawn  # type: ignore[union-attr]
        if node.target is operator.getitem or _is_about_sizes(node):
            return node.target(*args, **kwargs)  # type: ignore[operator]
        if name_of(node) in ("view", "_unsafe_view") and isinstance(args[1], list | tuple):
            return args[0].reshape(args[1])  # type: ignore[union-attr, arg-type]
        if name_of(node) == "iota":  # `eye` counts in uint16, for which eager has no `arange`.
            return self._call(node, args, {**kwargs, "dtype": torch.int64}).to(kwargs["dtype"])
        if name_of(node).startswith("as_strided"):
            args = (self._as_traced(args[0], node.all_input_nodes[0]), *args[1:])
        return self._call(node, args, kwargs)

    def _as_traced(self, value: Any, node: fx.Node) -> Any:
        """Values keep whatever strides they come with, until a node counts on the graph's."""
        example = node.meta["val"]
        *strides, offset = self._draws.size_of((*example.stride(), example.storage_offset()))
        if (list(value.stride()), value.storage_offset()) == (strides, offset):
            return value
        if offset or 0 in strides or self._graph.is_changed(node):
            raise OutOfReachError("as_strided reads memory that was laid out in another way")
        return value.new_empty_strided(value.shape, strides).copy_(value)

    def _take(self, value: Any, is_changed: bool) -> Any:
        return private_copy(value) if is_changed else value

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        try:
            return node.target(*args, **kwargs)  # type: ignore[operator]
        except Exception as error:
            if is_trouble(error):
                raise
            raise OutOfReachError(f"{node.target} cannot be run alone") from error


class InFloat64(AsWritten):
    def __init__(self, draws: Draws, wide: Wide) -> None:
        super().__init__(draws)
        self._wide = wide

    def _take(self, value: Any, is_changed: bool) -> Any:
        if is_strided(value) and self._wide.of(value.dtype) != value.dtype:
            return with_same_strides(value, self._wide.of)
        return super()._take(self._wide.of(value) if is_strided(value) else value, is_changed)

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        return self._wide.call(node.target, args, kwargs)


class WithRoundedConstants(InFloat64):
    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        return super()._call(node, _with_rounded_constants(node, args), kwargs)


class WithNoise(InFloat64):
    """Each node may round to its dtype, and each sum may add up in any order."""

    def __init__(self, draws: Draws, wide: Wide, seed: int) -> None:
        super().__init__(draws, wide)
        self._generator = torch.Generator(wide.device).manual_seed(seed)
        self._seed = seed

    def before_rounding(self, stored: Tensor) -> Tensor:
        """What the value may have been. A mask is exact, but a value that looks round is not."""
        value: Tensor = self._take(stored, True)
        if stored.dtype in HALVES:
            self._add_noise(value, stored.dtype, (value == value.round()).all())
        return value

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        examples = as_list(node.meta.get("val"))
        if only_moves(node):
            return super()._call(node, args, kwargs)
        sizes = [math.prod(self._draws.size_of(e.shape)) for e in examples if is_strided(e)]
        args = _with_rounded_constants(node, args) if self._seed % 2 else args
        args = with_summation_noise(node.target, args, sizes, self._generator, in_products=True)
        result = self._call_adding_in_half(node, args, kwargs)
        for value, example in zip(as_list(result), examples, strict=False):
            if is_strided(value) and value.dtype == torch.float64 and is_strided(example):
                # Masks and maxima need no rounding, and stay exact. A card's quotient may not.
                is_exact = (value.to(example.dtype) == value) & (name_of(node) != "div")
                self._round(value, example.dtype, is_exact)
        return result

    def _call_adding_in_half(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if (dtype := dtype_of(node)) not in HALVES:
            return super()._call(node, args, kwargs)
        # First, since the operator may change its argument.
        error = scatter_error(node.target, args, kwargs, dtype, self._seed)
        result = super()._call(node, args, kwargs)
        if error is not None:
            result.add_(error.to(result.device), alpha=2 * _REACH_IN_HALF)
        return result

    def _round(self, value: Tensor, dtype: torch.dtype, is_exact: Tensor) -> None:
        self._add_noise(value, dtype, is_exact)

    def _add_noise(self, value: Tensor, dtype: torch.dtype, is_exact: Tensor) -> None:
        if value.device.type != self._generator.device.type or 0 in value.stride():
            return
        reach = torch.finfo(dtype).eps * (_REACH_IN_HALF if dtype in HALVES else _REACH)
        noise = torch.empty_like(value).uniform_(-reach, reach, generator=self._generator)
        value.add_(noise.mul_(value).masked_fill_(is_exact | value.isinf(), 0))


class WithSomeRounding(WithNoise):
    """Half nodes really round, or do not. Unlike noise, that can lose a small term everywhere."""

    def __init__(self, draws: Draws, wide: Wide, seed: int) -> None:
        super().__init__(draws, wide, seed)
        self._coin = random.Random(seed)

    def _round(self, value: Tensor, dtype: torch.dtype, is_exact: Tensor) -> None:
        if dtype not in HALVES:
            self._add_noise(value, dtype, is_exact)
        elif self._coin.random() < 0.5 and 0 not in value.stride():
            value.copy_(value.to(dtype))


def _with_rounded_constants(node: fx.Node, args: Any) -> Any:
    dtypes = [getattr(example, "dtype", None) for example in as_list(node.meta.get("val"))]
    if only_moves(node) or not dtypes or dtypes[0] not in HALVES:
        return args
    return tuple(_rounded(each, dtypes[0]) if isinstance(each, float) else each for each in args)


def _rounded(number: float, dtype: Any) -> float:
    return float(torch.tensor(number, dtype=torch.float64).to(dtype))


def _is_about_sizes(node: fx.Node) -> bool:
    home = getattr(node.target, "__module__", "")
    return home in ("_operator", "math", "builtins") or "sym_" in str(node.target)
