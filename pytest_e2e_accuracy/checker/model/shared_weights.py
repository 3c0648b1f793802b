"""One copy of a model's large weights on a card, for all of its uncompiled runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.checker.hardware.devices import CPU
from pytest_e2e_accuracy.checker.model.copying import convert
from pytest_e2e_accuracy.checker.model.tensors import fingerprints, is_large
from pytest_e2e_accuracy.checker.model.weight_steps import take_steps
from pytest_e2e_accuracy.checker.reference.widened import Widened


class SharedWeights:
    """The runs must follow each other: one that changes the weights keeps them for itself."""

    def __init__(self) -> None:
        self._is_open = False
        self._loaded: dict[int, Tensor] = {}
        self._step = 0
        self._fingerprints: dict[int, int] = {}

    @contextmanager
    def on_card(self) -> Iterator[None]:
        self._is_open = True
        try:
            yield
        finally:
            self._is_open, self._loaded = False, {}

    def unload(self) -> None:
        self._loaded = {}

    def narrow(self, module: nn.Module, device: torch.device, step: int) -> dict[int, Tensor]:
        """By the `id` of the module's own weight. Empty where each run makes its own copy."""
        if device == CPU or not self._is_open:
            return {}
        is_usable = self._loaded and step == self._step
        if not is_usable or fingerprints(self._loaded) != self._fingerprints:
            self._loaded = {}
            self._loaded, self._step = _large_weights(module, device, step), step
            self._fingerprints = fingerprints(self._loaded)
        return self._loaded

    def wide(self, module: nn.Module, device: torch.device, step: int) -> dict[int, Tensor]:
        narrow = self.narrow(module, device, step) or _large_weights(module, device, step)
        return {key: Widened(weight) for key, weight in narrow.items()}


def _large_weights(module: nn.Module, device: torch.device, step: int) -> dict[int, Tensor]:
    weights = {id(w): convert(w, device, None) for w in filter(is_large, module.parameters())}
    for weight in weights.values():
        take_steps([nn.Parameter(weight)], range(step), weight.dtype)
    return weights
