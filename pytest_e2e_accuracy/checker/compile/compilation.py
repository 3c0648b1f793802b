"""How a plan's model is compiled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from pytest_e2e_accuracy.checker.compile.backends import Backend
from pytest_e2e_accuracy.torch_compat import configs

if TYPE_CHECKING:
    from pytest_e2e_accuracy.checker.compile.compiler import Compiler
    from pytest_e2e_accuracy.checker.plan import Plan


class Tally:
    """What a variant counts during the compiled run, as evidence of its effect."""

    def __init__(self) -> None:
        self.by_call = [Counter[str]()]

    def add(self, name: str, count: int = 1) -> None:
        self.by_call[-1][name] += count

    def total(self, name: str) -> int:
        return sum(counts[name] for counts in self.by_call)


Entry = Callable[[nn.Module, "Compiler"], Callable[..., Any]]
"""From the compiled run's own copy of the model, which it may change, to what is called."""
Watcher = Callable[["Plan", "Compiler"], AbstractContextManager[Any]]


def whole_model(module: nn.Module, compiler: Compiler) -> Callable[..., Any]:
    return compiler.compile(module)


@dataclass(frozen=True)
class Compilation:
    backend: str | Backend = "inductor"
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """For `torch.compile` itself, such as `fullgraph`."""
    backend_arguments: Mapping[str, Any] = field(default_factory=dict)
    """The `mode` and `options` of a backend other than Inductor."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The user's, by their full names. They win over `variant_settings`."""
    variant_settings: Mapping[str, Any] = field(default_factory=dict)
    edits: tuple[Callable[[nn.Module], None], ...] = ()
    """Made to the compiled run's copy alone, before `entry` gets it."""
    entry: Entry = whole_model
    watchers: tuple[Watcher, ...] = ()
    """Entered around the whole compiled run."""
    uses_dynamo: bool = True
    in_second_process: bool = False
    proves: bool = False
    """Whether the final graphs and each kernel are checked too."""

    @property
    def uses_cuda_graphs(self) -> bool:
        return self._is_on("triton.cudagraphs")

    @property
    def freezes_weights(self) -> bool:
        return self._is_on("freezing")

    def reuses_memory(self, device: torch.device) -> bool:
        """By its own contract, a CUDA graph writes each call's results over the last one's."""
        return device.type != "cpu" and (self.uses_cuda_graphs or self.backend == "cudagraphs")

    def _is_on(self, key: str) -> bool:
        settings = {**self.variant_settings, **self.settings}
        return bool(settings.get(configs.of_inductor(key), configs.inductor_has_on(key)))
