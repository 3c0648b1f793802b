"""Changes weights and buffers between calls, as an optimizer would, and alike in every run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pytest_e2e_accuracy.attribution import runs_their_code
from pytest_e2e_accuracy.checker.model import quantised, shards
from pytest_e2e_accuracy.checker.reference.widened import Widened
from pytest_e2e_accuracy.torch_compat import operators

_CHANGE = 1 / 8
"""Far more than bfloat16 rounds, and exact in it."""


@runs_their_code
def take_steps(weights: Iterable[Tensor], steps: range, narrow: torch.dtype) -> None:
    """In place. Factors keep signs and zeros, and go both ways so that a deep model keeps scale."""
    with operators.unobserved(), torch.no_grad():
        for weight in weights if steps else ():
            if quantised.is_packed(weight):
                for scale in quantised.scales(weight):
                    take_steps([scale], steps, scale.dtype)
            elif _may_change(weight):
                for step in steps:
                    _scale(weight, _factors(weight.shape, step), narrow)


def factors_of(weights: Iterable[tuple[str, Tensor]], step: int) -> dict[str, Tensor]:
    """What one step multiplies each by."""
    return {name: _factors(weight.shape, step) for name, weight in weights if _may_change(weight)}


def _may_change(weight: Tensor) -> bool:
    if weight.layout != torch.strided or weight.is_nested or not weight.numel():
        return False
    if quantised.is_quantised(weight):
        return False
    if weight.is_complex() or isinstance(weight, torch.nn.Parameter):
        return weight.is_complex() or weight.is_floating_point()
    return weight.is_floating_point() and not _is_a_mask(weight)


def _is_a_mask(buffer: Tensor) -> bool:
    """Or a table of positions: zeros among whole numbers."""
    return bool((buffer == buffer.round()).all() & (buffer == 0).any())


def _factors(shape: torch.Size, step: int) -> Tensor:
    """Along the longest axis, since a norm would undo one factor for all."""
    length = max(shape, default=1)
    order = torch.randperm(length, generator=torch.Generator().manual_seed(step), device="cpu")
    axis = shape.index(length) if shape else 0
    factors = (order % 2 * 2 - 1).to(torch.float32) * _CHANGE + 1
    return factors.view([length if n == axis else 1 for n in range(len(shape))])


def _scale(weight: Any, factors: Tensor, narrow: torch.dtype) -> None:
    if shards.is_sharded(weight):
        if not (own := shards.own_parts(weight, factors)):
            return
        weight, factors = own
    weight = weight.stored if isinstance(weight, Widened) else weight
    narrow = torch.complex64 if weight.is_complex() else narrow
    factors = factors.to(weight.device, narrow)
    if weight.dtype == narrow:
        weight.mul_(factors)
    else:  # The float64 run must get the rounded values. What it has computed itself stays wide.
        rounded = weight.to(narrow)
        weight.copy_(torch.where(rounded == weight, rounded * factors, weight * factors))
