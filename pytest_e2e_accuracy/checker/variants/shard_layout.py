"""Decides how tensor parallelism splits each linear layer, from what the model does in eager mode.

A *group* is some layers split by their outputs, and one split by its input that alone reads them:
an MLP, or attention. What runs between them sees only a rank's share, such as its own heads.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pytest_e2e_accuracy.attribution import is_ours, runs_their_code
from pytest_e2e_accuracy.checker.hardware.troubles import is_trouble
from pytest_e2e_accuracy.checker.model.instance import Instance
from pytest_e2e_accuracy.checker.model.precision import PRECISIONS
from pytest_e2e_accuracy.checker.plan import Plan
from pytest_e2e_accuracy.checker.randomness.dropout_sites import ATTENTION_RATE
from pytest_e2e_accuracy.checker.variants.data_flow import WHOLE, DataFlow

_OUTPUT = "output:"
_SAME = 1e-3
"""Far above float32's rounding. A share that has met the wrong heads is wrong throughout."""


class Group(NamedTuple):
    columns: tuple[str, ...]
    row: str

    @property
    def paths(self) -> tuple[str, ...]:
        return (*self.columns, self.row)

    @property
    def kind(self) -> str:
        """The same in each block of a model."""
        return re.sub(r"(?<=\.)\d+(?=\.)", "", self.row)


@dataclass(frozen=True)
class Layout:
    groups: Sequence[Group]
    singles: Sequence[str]
    """The other layers. Each is split by its outputs, which are gathered at once."""
    split_outputs: Mapping[str, int]
    """The model's outputs of which a rank has only its share, such as a cache, and the axis."""

    @property
    def paths(self) -> list[str]:
        return [*self.singles, *(path for each in self.groups for path in each.paths)]


class _MisfitError(Exception):
    """These groups compute something else on a share. With none named, any may be at fault."""

    def __init__(self, groups: Iterable[Group]) -> None:
        self.kinds = {group.kind for group in groups}


def find_layout(plan: Plan, ranks: int) -> Layout:
    instance = _instance(plan)
    flow = DataFlow(instance.module, plan.calls[0].training)
    results = _run(plan, instance, flow)
    sources = {key: flow.sources(value) for key, value in results.items()}
    layers = {path: layer for path, layer in flow.layers().items() if layer.out_features >= ranks}
    groups = _groups(flow.inputs, layers, ranks)
    paths = list(layers)
    del instance, flow, layers, results
    while True:
        try:
            split = _rehearse(plan, groups, ranks, sources) if groups else {}
            break
        except _MisfitError as misfit:
            groups = [group for group in groups if misfit.kinds and group.kind not in misfit.kinds]
    grouped = {path for group in groups for path in group.paths}
    return Layout(groups, [path for path in paths if path not in grouped], split)


def _groups(
    inputs: Mapping[str, set[str]], layers: Mapping[str, nn.Linear], ranks: int
) -> list[Group]:
    readers = defaultdict(set)
    for path, sources in inputs.items():
        for source in sources:
            readers[source].add(path)
    groups, free = [], dict(layers)
    for row, columns in inputs.items():
        if not columns or WHOLE in columns or row in columns or not {row, *columns} <= free.keys():
            continue
        widths = (free[row].in_features, *(free[path].out_features for path in columns))
        if all(readers[path] == {row} for path in columns) and not any(n % ranks for n in widths):
            groups.append(Group(tuple(sorted(columns)), row))
            free = {path: layer for path, layer in free.items() if path not in (row, *columns)}
    return groups


def _rehearse(
    plan: Plan, groups: Sequence[Group], ranks: int, sources: Mapping[str, frozenset[str]]
) -> dict[str, int]:
    """Plays each rank in turn. Code that counts heads, or splits a fused layer, is a misfit.

    Returns the outputs that are split.
    """
    inputs: dict[Group, list[Tensor]] = defaultdict(list)
    instance, split = _instance(plan), {}
    for group in groups:
        instance.module.get_submodule(group.row).register_forward_pre_hook(
            partial(_remember, inputs[group])
        )
    expected = _run(plan, instance)
    for rank in range(ranks):
        instance = _instance(plan)
        player = _OneRank(instance.module, inputs, rank, ranks)
        try:
            results = _run(plan, instance)
        except Exception as error:
            if isinstance(error, _MisfitError) or is_trouble(error) or is_ours(error):
                raise
            raise _MisfitError(player.latest) from error
        for key, whole in expected.items():
            if _is_same(part := results.get(key), whole):
                continue
            axes = (n for n in range(whole.ndim) if _is_same(part, _share(whole, n, rank, ranks)))
            if (axis := next(axes, None)) is None or not key.startswith(_OUTPUT):
                raise _MisfitError(g for g in groups if sources.get(key, set()) & set(g.columns))
            split[key.removeprefix(_OUTPUT)] = axis
    return split


class _OneRank:
    """Hooks by which each group computes one share, and then goes on with the whole."""

    def __init__(
        self, model: nn.Module, inputs: Mapping[Group, list[Tensor]], rank: int, ranks: int
    ) -> None:
        self.latest: list[Group] = []
        self._share = partial(_share, axis=-1, rank=rank, ranks=ranks)
        for group, wholes in inputs.items():
            for path in group.columns:
                model.get_submodule(path).register_forward_hook(partial(self._narrow, group))
            widen = partial(self._widen, group, list(wholes))
            model.get_submodule(group.row).register_forward_pre_hook(widen)

    def _narrow(self, group: Group, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        self.latest = [group]
        return self._share(output).contiguous()

    def _widen(self, group: Group, wholes: list[Tensor], layer: nn.Module, args: Any) -> Tensor:
        if not wholes or not _is_same(args[0], self._share(wholes[0])):
            raise _MisfitError([group])
        return wholes.pop(0)


def _remember(inputs: list[Tensor], layer: nn.Module, args: Any) -> None:
    inputs.append(args[0].clone())


def _share(whole: Tensor, axis: int, rank: int, ranks: int) -> Tensor:
    return whole.tensor_split(ranks, axis)[rank]


def _is_same(one: Tensor | None, other: Tensor) -> bool:
    if one is None or one.shape != other.shape:
        return False
    if not other.is_floating_point():
        return torch.equal(one, other)
    one, other = (tensor.nan_to_num(0, 0, 0) for tensor in (one, other))
    return bool(torch.dist(one, other) <= _SAME * torch.linalg.vector_norm(other))


def _instance(plan: Plan) -> Instance:
    return plan.instance(PRECISIONS["float32"])


def _run(plan: Plan, instance: Instance, flow: DataFlow | None = None) -> dict[str, Tensor]:
    """Forward alone, in the model's own mode."""
    with ExitStack() as modes:
        if plan.random_operators:
            modes.enter_context(_NoAttentionDropout())
        observation = instance.run(replace(plan.calls[0], training=False), flow)
    return {f"{seen.kind}:{key}": seen.value for key, seen in observation.items()}


class _NoAttentionDropout(TorchFunctionMode):
    """No run will have any, so it does not keep attention from being split."""

    @runs_their_code
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if rate := ATTENTION_RATE.get(func):
            args, kwargs = rate.replaced(args, kwargs or {}, 0.0)
        return func(*args, **(kwargs or {}))
