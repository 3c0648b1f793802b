"""Follows one forward pass, to learn which linear layers feed which."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.model.tensors import distinct_tensors
from pytest_e2e_accuracy.checker.model.traits import storage_address
from pytest_e2e_accuracy.torch_compat import operators

WHOLE = "<whole>"
"""A source that no rank may see only a share of: random numbers, or what gets a gradient."""


class DataFlow(operators.OperatorMode):
    """A tensor's *sources* are the nearest linear layers that it was computed from."""

    def __init__(self, model: nn.Module, training: bool) -> None:
        super().__init__()
        self.inputs: dict[str, set[str]] = defaultdict(set)
        """The sources of each linear layer's input, in the order of their first calls."""
        self._sources = WeakKeyDictionary[torch.UntypedStorage, frozenset[str]]()
        self._layers = {path: layer for path, layer in model.named_modules() if _is_linear(layer)}
        self._running = ""
        self._users: dict[int, set[str]] = defaultdict(set)
        """By a weight's address, the layers that compute with it; an empty name for other code."""
        if training:
            self._mark([weight for weight in model.parameters() if weight.requires_grad], {WHOLE})
            model.register_forward_pre_hook(self._mark_inputs, with_kwargs=True)
        for path, layer in self._layers.items():
            layer.register_forward_pre_hook(partial(self._enter, path))
            layer.register_forward_hook(partial(self._leave, path), prepend=True)

    def layers(self) -> dict[str, nn.Linear]:
        """Those that ran, and whose weights nothing else used."""
        return {
            path: layer
            for path, layer in self._layers.items()
            if path in self.inputs
            and all(self._users[storage_address(w)] == {path} for w in layer.parameters())
        }

    def sources(self, value: object) -> frozenset[str]:
        found = (self._sources.get(storage, ()) for storage in _storages(value))
        return frozenset[str]().union(*found)

    @runs_their_code
    def call(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.call_higher_order(operator, args, kwargs)
        if torch.Tag.nondeterministic_seeded in operator.tags and not _is_attention(operator):
            self._mark(result, {WHOLE})
        return result

    @runs_their_code
    def call_higher_order(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        result = operator(*args, **kwargs)
        for tensor in distinct_tensors((args, kwargs)):
            if isinstance(tensor, nn.Parameter):
                self._users[storage_address(tensor)].add(self._running)
        self._mark(result, self.sources((args, kwargs)))
        return result

    def _mark(self, value: object, sources: set[str] | frozenset[str]) -> None:
        for storage in _storages(value):
            self._sources[storage] = self._sources.get(storage, frozenset()) | sources

    def _mark_inputs(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        floats = [each for each in distinct_tensors((args, kwargs)) if each.is_floating_point()]
        self._mark(floats, {WHOLE})

    def _enter(self, path: str, layer: nn.Module, args: Any) -> None:
        # torch's styles take the input only by position.
        self._running = path if args else ""
        self.inputs[path] |= self.sources(args)

    def _leave(self, path: str, layer: nn.Module, args: Any, output: Tensor) -> None:
        self._running = ""
        for storage in _storages(output):
            self._sources[storage] = frozenset([path])


def _is_linear(layer: nn.Module) -> bool:
    """With plain weights, and no code of its own that would meet a DTensor."""
    if type(layer).forward is not nn.Linear.forward or operators.has_forward_hooks(layer):
        return False
    weights = dict(layer.named_parameters())
    return "weight" in weights and all(map(storage_address, weights.values()))


def _is_attention(operator: Any) -> bool:
    """These count as random even without dropout."""
    return "attention" in operators.operator_name(operator)


def _storages(value: object) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in distinct_tensors(value) if storage_address(each)]
