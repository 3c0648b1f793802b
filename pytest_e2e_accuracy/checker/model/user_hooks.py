"""What a model's file does between calls, and the Python state that it names."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.errors import InputError
from pytest_e2e_accuracy.torch_compat import operators


@runs_their_code
def change_between_calls(
    hook: Callable[[Any, int], object],
    narrow: torch.dtype,
    module: nn.Module,
    number: int,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Layers that it makes get the same values in each run, and then that run's dtype."""
    known, default = {id(t): t for t in _weights(module)}, torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with operators.unobserved(), torch.no_grad():
            hook(module, number)
            for new in (tensor for tensor in _weights(module) if id(tensor) not in known):
                data = new.to(narrow).to(dtype) if new.is_floating_point() else new
                new.data = data.to(device)
    finally:
        torch.set_default_dtype(default)


@runs_their_code
def read_state(hook: Callable[[Any], Mapping[str, Any]], module: nn.Module) -> dict[str, Tensor]:
    if not isinstance(state := hook(module), Mapping):
        raise InputError(f"python_state must return a dict, not {type(state).__name__}")
    for name, value in state.items():
        if not isinstance(value, Tensor | int | float):
            kind = type(value).__name__
            raise InputError(f"python_state gives a {kind} for {name!r}: give a number or a tensor")
    return {
        f"state.{name}": value.detach().clone()
        if isinstance(value, Tensor)
        else torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        for name, value in state.items()
    }


def changes(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Runs may share the state, as they do a global, so only what a call adds is its own."""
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
