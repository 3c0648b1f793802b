"""What a model's file does between calls, and the Python state that it names."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.model.mixed import named_weights
from pytest_e2e_accuracy.checker.model.quantised import is_quantised
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.torch_compat import operators

Hook = Callable[[Any], Mapping[str, Any]]


@runs_their_code
def change_between_calls(
    hook: Callable[[Any, int], object],
    narrow: Callable[[str], torch.dtype],
    module: nn.Module,
    number: int,
    dtype: torch.dtype | None,
    device: torch.device,
) -> None:
    """It sees the weights in the case's dtype in every run, so that it draws the same numbers."""

    def cast(tensors: Iterable[Tensor], to: torch.dtype | None) -> None:
        names = {id(weight): name for name, weight in named_weights(module)}
        for tensor in (tensor for tensor in tensors if not is_quantised(tensor)):
            own, data = narrow(names.get(id(tensor), "")), tensor.data
            data = data.to(own).to(to or own) if tensor.is_floating_point() else data
            tensor.data = data.to(device)

    buffers, default = (
        {id(buffer): buffer for buffer in module.buffers()},
        torch.get_default_dtype(),
    )
    torch.set_default_dtype(torch.float32)
    try:
        with operators.unobserved(), torch.no_grad():
            cast(module.parameters(), None)
            hook(module, number)
            cast((tensor for tensor in _weights(module) if id(tensor) not in buffers), dtype)
    finally:
        torch.set_default_dtype(default)


class PythonState:
    def __init__(self, hook: Hook, module: nn.Module, twin: nn.Module) -> None:
        """A dict that a model and its copy have in common is set back before each run."""
        self._hook, state = hook, _ask(hook, module)
        is_shared = state is _ask(hook, twin) and isinstance(state, dict)
        self._shared = (state, copy.deepcopy(state)) if is_shared else ({}, {})

    def set_back(self) -> None:
        state, initial = self._shared
        state.clear()
        state.update(copy.deepcopy(initial))

    def read(self, module: nn.Module) -> dict[str, Tensor]:
        return {f"state.{name}": _wide(value) for name, value in _ask(self._hook, module).items()}


@runs_their_code
def _ask(hook: Hook, module: nn.Module) -> Any:
    if not isinstance(state := hook(module), Mapping):
        raise InputError(f"python_state must return a dict, not {type(state).__name__}")
    for name, value in state.items():
        if not isinstance(value, Tensor | int | float):
            kind = type(value).__name__
            raise InputError(f"python_state gives a {kind} for {name!r}: give a number or a tensor")
    return state


def _wide(value: Tensor | float) -> Tensor:
    """A global's dtype depends on which run touched it last."""
    is_float = value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, float)
    return torch.as_tensor(value, dtype=torch.float64 if is_float else None).detach().clone()


def changes(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """State may outlast a run, so only what a call adds is its own."""
    added = dict(after)
    for key, new in after.items():
        if (old := before.get(key)) is not None and old.shape == new.shape:
            added[key] = new ^ old if new.dtype == torch.bool else new - old.to(new)
    return added


def _weights(module: nn.Module) -> Iterator[Tensor]:
    """Also those of a module that is held as a plain attribute."""
    parts = list(module.modules())
    for part in parts:
        yield from (*part.parameters(recurse=False), *part.buffers(recurse=False))
        for hidden in (value for value in vars(part).values() if isinstance(value, nn.Module)):
            parts += [each for each in hidden.modules() if each not in parts]
