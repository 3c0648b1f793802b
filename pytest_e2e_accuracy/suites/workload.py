"""What a suite hands to the check.

A suite is a module, named by `Case.builder`, with these functions:

    def build(case: Case) -> Workload
    def footprint(case: Case) -> Footprint    # optional
    def validate(case: Case) -> None          # optional

`validate` raises `InputError` for settings that cannot work, before any case runs. The others get
a case whose `size` and `device` are not `auto`, with torch already seeded. `build` returns float32
tensors on any device; the check casts and moves them, and sets the mode.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from pytest_e2e_accuracy.errors import InputError

Inputs = tuple[Any, ...] | dict[str, Any]


def as_inputs(value: object) -> Inputs:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list | Tensor):
        return (value,) if isinstance(value, Tensor) else tuple(value)
    raise InputError(f"the inputs must be a tuple or a dict, not {type(value).__name__}")


@dataclass(frozen=True)
class Workload:
    module: nn.Module
    inputs: Inputs
    second_inputs: Inputs | None = None
    """Other values in the same shapes, for the second call; derived from `inputs` if None."""


@dataclass(frozen=True)
class Footprint:
    """A model's size in elements, estimated without allocating it."""

    parameters: int
    activations: int
    """Alive at the peak of one step in the case's mode, with attention scores written out."""


class UnknownModelError(Exception):
    """No model answers to the name."""


class UnavailableModelError(Exception):
    """The name is right, but the installed libraries lack the model. The case is skipped."""
