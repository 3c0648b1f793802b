"""What a suite hands to the check.

A suite is a module, named by `Case.builder`, with these functions:

    def build(case: Case) -> Workload
    def footprint(case: Case) -> Footprint    # optional
    def validate(case: Case) -> None          # optional
    def warm_up() -> None                     # optional

`validate` raises `InputError` for settings that cannot work, before any case runs. `warm_up`
imports what all cases share, and must touch no device. The others get a case whose `size` and
`device` are not `auto`, with torch already seeded. `build` returns float32 tensors on any device;
the check casts and moves them, and sets the mode.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_e2e_accuracy.errors import InputError

Inputs = tuple[Any, ...] | dict[str, Any]


def as_inputs(value: object) -> Inputs:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return tuple(value)
    if hasattr(value, "requires_grad"):  # A tensor. pytest's own processes must not import torch.
        return (value,)
    raise InputError(f"the inputs must be a tuple or a dict, not {type(value).__name__}")


@dataclass(frozen=True)
class Workload:
    module: Any
    """A `torch.nn.Module`. `check` also takes a function here."""
    inputs: Inputs
    second_inputs: Inputs | None = None
    """Other values in the same shapes, for the second call; derived from `inputs` if None."""
    resized_inputs: Callable[[], Inputs] | None = None
    """Draws another batch size and length, for the variant `dynamic`; guessed if None."""
    between_calls: Callable[[Any, int], object] | None = None
    """Gets each run's own copy of the module, and the number of the call that is next, from 2."""
    python_state: Callable[[Any], Mapping[str, Any]] | None = None
    """Names numbers and tensors that a call changes. What each call adds to them is compared."""


def other_length(length: int) -> int:
    """Shorter, to stay within a model's positions. Kernels are specialised on the rest by 8."""
    if length >= 16:
        return length - 8 * round(length / 20)
    return max(length - 1, 2) if length > 1 else length


@dataclass(frozen=True)
class Footprint:
    """A model's size in elements, estimated without allocating it."""

    parameters: int
    activations: int
    """Alive at the peak of one step in the case's mode, with attention scores written out."""
    largest_weight: int = 0


class UnknownModelError(Exception):
    """No model answers to the name."""


class UnavailableModelError(Exception):
    """The name is right, but the installed libraries lack the model. The case is skipped."""
