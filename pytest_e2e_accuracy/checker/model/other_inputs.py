"""Inputs for the second call, derived from the first where a suite gives none."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_e2e_accuracy.checker.model.copying import convert, with_values
from pytest_e2e_accuracy.checker.model.instance import unchanged
from pytest_e2e_accuracy.checker.model.tensors import named_tensors
from pytest_e2e_accuracy.suites.workload import Inputs


def fresh_inputs(inputs: Inputs) -> Inputs:
    """New values that stay where the old ones were valid: signs, ranges, masks and indices."""
    fresh = with_values(_varied, inputs)
    pairs = zip(named_tensors(fresh), named_tensors(inputs), strict=True)
    if all(unchanged(new, old) for (_, new), (_, old) in pairs):
        return other_samples(inputs)
    return fresh


def other_samples(inputs: Inputs) -> Inputs:
    """More than the same samples in another order, at the risk that the model refuses them."""
    return with_values(_resampled, inputs)


def _varied(tensor: Tensor) -> Tensor:
    """Whole numbers may be masks, offsets or lengths, so they only move to another sample."""
    if tensor.layout != torch.strided:
        return tensor
    if tensor.is_floating_point() and not torch.equal(tensor, tensor.round()):
        return _resampled(tensor)
    other = convert(tensor, tensor.device, None)
    return other.copy_(other.roll(1, dims=0)) if other.ndim >= 2 else other


def _resampled(tensor: Tensor) -> Tensor:
    other = convert(tensor, tensor.device, None)
    if other.layout != torch.strided or not other.numel():
        return other
    generator = torch.Generator().manual_seed(other.numel())
    if other.is_floating_point() or other.is_complex():
        # A factor for each element, since a norm would undo a common one.
        return other.mul_(1 - torch.rand(other.shape, generator=generator).to(other.device) / 2)
    picks = torch.randint(other.numel(), other.shape, generator=generator)
    return other.copy_(other.flatten()[picks])
